"""A simulated outdoor and home shop, whose sessions follow transitions that a model can learn."""

import random
from collections.abc import Iterator
from itertools import count, product, starmap
from typing import Any, NamedTuple

BRANDS = "Alpine", "Coastal", "Urban", "Nordic", "Desert", "Forest"
COLOURS = "red", "navy", "olive", "grey", "sand"
# The base price of each product type, by category. Adjacent pairs are complementary until the preferences shift.
BASE_PRICES = {
    "Camping": {"tent": 240, "sleeping bag": 120, "stove": 60, "lantern": 35},
    "Hiking": {"backpack": 95, "hiking boots": 150, "rain jacket": 130, "water bottle": 22},
    "Cycling": {"bicycle": 780, "helmet": 70, "bike lock": 40, "pannier": 65},
    "Fitness": {"running shoes": 110, "sports watch": 210, "yoga mat": 38, "headphones": 90},
    "Kitchen": {"kettle": 55, "teapot": 32, "mug": 14, "coffee grinder": 75},
    "Living": {"armchair": 420, "floor lamp": 115, "rug": 180, "blanket": 58},
}
PRODUCT_TYPES = tuple(product_type for prices in BASE_PRICES.values() for product_type in prices)
ACCESSORY_TYPES = {product_type: PRODUCT_TYPES[index ^ 1] for index, product_type in enumerate(PRODUCT_TYPES)}
VARIANTS = tuple(product(BRANDS, COLOURS))
CONCURRENT_SESSION_COUNT = 100
EXIT_PROBABILITY = 0.17  # after each event
SAME_TYPE_PROBABILITY, RANDOM_TYPE_PROBABILITY = 0.25, 0.1  # otherwise the complementary type comes next


class Item(NamedTuple):
    product_type: str
    brand: str
    colour: str

    @property
    def id(self) -> str:
        return f"{self.brand} {self.product_type}, {self.colour}"

    @property
    def category(self) -> str:
        return next(category for category, prices in BASE_PRICES.items() if self.product_type in prices)

    @property
    def price(self) -> float:
        """Each brand has its own price level."""
        return round(BASE_PRICES[self.category][self.product_type] * (1.25 - 0.1 * BRANDS.index(self.brand))) - 0.05


ITEMS = {item.id: item for item in starmap(Item, product(PRODUCT_TYPES, BRANDS, COLOURS))}


def generate_item_metadata() -> Iterator[dict[str, Any]]:
    """Yield the shop's records for the items topic."""
    for item in ITEMS.values():
        yield {
            "item_id": item.id,
            "title": f"{item.brand} {item.product_type} in {item.colour}",
            "categories": [item.category, item.product_type.capitalize()],
            "brand": item.brand,
            "price": item.price,
        }


class ShopSimulator:
    """The preferences of the shop's visitors, and the page views of those who ignore its recommendations."""

    def __init__(self, seed: int) -> None:
        self._random, self._session_numbers = random.Random(seed), count(1)
        self._complements, self._variant_weights = ACCESSORY_TYPES, self._sample_variant_weights()

    def shift_preferences(self) -> None:
        """Simulate concept drift: other variants become popular, and other product types complementary."""
        shuffled_types = self._random.sample(PRODUCT_TYPES, len(PRODUCT_TYPES))
        self._complements = dict(zip(PRODUCT_TYPES, shuffled_types, strict=True))
        self._variant_weights = self._sample_variant_weights()

    def generate_events(self) -> Iterator[dict[str, Any]]:
        """Yield the events of interleaved sessions, without end."""
        sessions: list[tuple[str, str] | None] = [None] * CONCURRENT_SESSION_COUNT  # id and last product type
        while True:
            index = self._random.randrange(CONCURRENT_SESSION_COUNT)
            session_id, last_type = sessions[index] or (f"visit-{next(self._session_numbers)}", None)
            product_type = self.sample_product_type(self._random, last_type)
            [variant] = self.sample_variants(self._random, 1)
            sessions[index] = (session_id, product_type) if self._random.random() > EXIT_PROBABILITY else None
            yield {"session_id": session_id, "item_id": Item(product_type, *variant).id}

    def sample_product_type(self, rng: random.Random, last_type: str | None) -> str:
        """Return the product type that a visitor looks for after `last_type`, which is None at a session's start."""
        random_type = rng.choice(PRODUCT_TYPES)
        if last_type is None or (draw := rng.random()) <= RANDOM_TYPE_PROBABILITY:
            return random_type
        return last_type if draw < RANDOM_TYPE_PROBABILITY + SAME_TYPE_PROBABILITY else self._complements[last_type]

    def sample_variants(self, rng: random.Random, sample_size: int) -> list[tuple[str, str]]:
        """Return (brand, colour) pairs by their current popularity, with replacement."""
        return rng.choices(VARIANTS, self._variant_weights, k=sample_size)

    def _sample_variant_weights(self) -> list[float]:
        return [1 / rank**1.2 for rank in self._random.sample(range(1, len(VARIANTS) + 1), len(VARIANTS))]
