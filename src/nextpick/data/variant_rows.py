"""Merges the rows of a product's variants into one item."""

from collections.abc import Iterator

import msgspec

from nextpick.data.tables import ParsedRow
from nextpick.records.market_overrides import get_overrides
from nextpick.records.metadata import Metadata

_SINGLE_VALUE_FIELDS = {"item_id", "group_id", "title", "text", "lat", "lon", "vector"}
_OFFER_FIELDS = "available", "price", "regular_price"


class VariantMerger:
    """Collects items by id. They are held as JSON, which takes a fraction of the memory of dictionaries."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[int, bytes]] = {}  # the first line number and the metadata
        self._parent_ids: set[str] = set()

    def add_variant(self, line_number: int, variant: Metadata) -> bool:
        """Add `variant`, and return whether it was merged into an earlier row."""
        if stored := self._items.get(variant["item_id"]):
            line_number, variant = stored[0], _merge_variants(msgspec.json.decode(stored[1]), variant)
        self._items[variant["item_id"]] = line_number, msgspec.json.encode(variant)
        return stored is not None

    def update_parent(self, parent_id: str, variant: Metadata) -> None:
        """Count `variant` in the price and availability of `parent_id`. The first call replaces the parent's own."""
        if not (stored := self._items.get(parent_id)):
            return
        parent, offer = msgspec.json.decode(stored[1]), _get_offer(variant)
        if overrides := get_overrides(variant):
            offer["markets"] = {market: _get_offer(fields) for market, fields in overrides.items()}
        parent = _merge_variants(parent, offer) if parent_id in self._parent_ids else parent | offer
        self._parent_ids.add(parent_id)
        self._items[parent_id] = stored[0], msgspec.json.encode({"group_id": parent_id} | parent)

    def iter_items(self) -> Iterator[ParsedRow]:
        return (ParsedRow(line_number, msgspec.json.decode(item)) for line_number, item in self._items.values())


def _merge_variants(item: Metadata, variant: Metadata) -> Metadata:
    """Return `item` with the lowest price among the available variants, and the distinct values of each attribute."""
    merged = variant | item
    for name in item.keys() & variant.keys() - _SINGLE_VALUE_FIELDS - {*_OFFER_FIELDS}:
        if item[name] != variant[name] and not isinstance(item[name], dict):
            values, new_values = (v if isinstance(v, list) else [v] for v in (item[name], variant[name]))
            merged[name] = values + [value for value in new_values if value not in values]
    if offers := [each for each in (item, variant) if "price" in each]:
        best_offer = min(offers, key=lambda offer: (not offer.get("available", True), offer["price"]))
        merged |= {name: best_offer[name] for name in _OFFER_FIELDS if name in best_offer}
    if item.get("available") or variant.get("available"):
        merged["available"] = True
    if markets := get_overrides(item).keys() | get_overrides(variant).keys():
        merged["markets"] = {
            market: _merge_variants(_get_market_fields(item, market), _get_market_fields(variant, market))
            for market in sorted(markets)
        }
    return merged


def _get_offer(item: Metadata) -> Metadata:
    return {name: item[name] for name in _OFFER_FIELDS if name in item}


def _get_market_fields(item: Metadata, market: str) -> Metadata:
    """Return the overrides of `item` in `market`, with its own price and availability where they have none."""
    return {"available": True} | _get_offer(item) | get_overrides(item).get(market, {})
