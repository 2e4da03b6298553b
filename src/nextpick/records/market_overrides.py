"""An item's `markets`: for each market, the fields that differ from the item's own."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from nextpick.records.events import BadEvent, parse_json
from nextpick.records.markets import MAX_MARKET_LENGTH, normalize_market

MAX_MARKETS = 256  # of one item
# These identify or describe the item in every market.
GLOBAL_FIELDS = frozenset(["item_id", "group_id", "item_group_id", "markets", "vector"])

Fields = dict[str, Any]
_NO_OVERRIDES: Mapping[str, Fields] = {}


def get_overrides(item: Mapping[str, Any]) -> Mapping[str, Fields]:
    """Return the overrides of `item` by market. A `markets` that is not an object is an ordinary attribute."""
    markets = item.get("markets")
    return markets if type(markets) is dict else _NO_OVERRIDES


def normalize_overrides(item: Fields, convert_fields: Callable[[Fields], Fields]) -> None:
    """Replace the overrides in `item`, also JSON text and names like `markets.de.price`, with one `markets` object.

    `convert_fields` validates the fields of one market. Raises `BadEvent`.
    """
    overrides = {}
    for market, fields in _pop_overrides(item).items():
        try:
            if fields := convert_fields(fields or {}):
                overrides[market] = fields
        except BadEvent as error:
            raise BadEvent(f"markets.{market}: {error}") from None
    if overrides:
        item["markets"] = overrides


def restore_cleared_overrides(metadata: Fields, fields: Mapping[str, Any]) -> None:
    """Add to `metadata`, the validated form of the merge patch `fields`, a null for each override that it clears."""
    for market, overrides in _pop_overrides(dict(fields)).items():
        cleared = {name: None for name, value in (overrides or {}).items() if value is None or value == ""}
        if overrides is None or cleared:
            if not isinstance(markets := metadata.get("markets"), dict):
                markets = metadata["markets"] = {}
            markets[market] = cleared | markets.get(market, {}) if cleared else None


def _pop_overrides(item: Fields) -> dict[str, Fields | None]:
    """Remove the overrides from `item`, and return them by normalized market. None stands for a null market."""
    entries: list[tuple[object, Any]] = []
    for name in [name for name in item if str(name).lower().partition(".")[0] == "markets"]:
        value, (_, *path) = item[name], name.split(".", 2)
        if len(path) < 2 and isinstance(value, str) and value.lstrip().startswith("{"):
            value = _parse_cell(name, value)
        if path:
            entries.append((path[0], {path[1]: value} if len(path) == 2 else value))
        elif isinstance(value, dict):
            entries += value.items()
        else:
            continue
        del item[name]
    overrides: dict[str, Fields | None] = {}
    for spelling, fields in entries:
        if (market := normalize_market(spelling)) is None:
            raise BadEvent(f"the market {str(spelling)[:40]!r} must have 1 to {MAX_MARKET_LENGTH} characters")
        if fields is None or fields == "":
            overrides.setdefault(market, None)
        elif not isinstance(fields, dict):
            raise BadEvent(f'markets.{market} must be an object such as {{"available": false}}')
        elif names := GLOBAL_FIELDS.intersection(str(name).lower() for name in fields):
            raise BadEvent(f"markets.{market} has {min(names)}, which cannot differ by market")
        else:
            overrides[market] = (overrides.get(market) or {}) | fields
        if len(overrides) > MAX_MARKETS:
            raise BadEvent(f"the item has more than {MAX_MARKETS} markets")
    return overrides


def _parse_cell(name: str, text: str) -> Any:
    try:
        return parse_json(text)
    except msgspec.DecodeError as error:
        raise BadEvent(f"{name} is invalid: {error}") from None
