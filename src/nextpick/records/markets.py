"""The market of an event or a request, in the form in which market names are compared."""

from functools import lru_cache
from typing import Any

import msgspec

MAX_MARKET_LENGTH = 64
MARKET_CACHE_SIZE = 1024


class _MarketContext(msgspec.Struct, gc=False):
    market: Any = None


_decode_context = msgspec.json.Decoder(_MarketContext).decode


def normalize_market(market: object) -> str | None:
    """Return `market` trimmed and in lower case, or None unless it is a string or an integer of a valid length."""
    if type(market) not in (str, int):
        return None
    name = str(market).strip().casefold()
    return name if 0 < len(name) <= MAX_MARKET_LENGTH else None


def read_market(context: str | None) -> str | None:
    """Return the normalized `market` field of an event's serialized `context`, or None."""
    return _parse_market(context) if context and '"market"' in context else None


@lru_cache(MARKET_CACHE_SIZE)
def _parse_market(context: str) -> str | None:
    try:
        return normalize_market(_decode_context(context).market)
    except msgspec.DecodeError, UnicodeError, RecursionError:
        return None
