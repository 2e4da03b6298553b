"""Normalizes attribute names and values, so that a rule matches an item however either of them is spelled."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from email.utils import parsedate_to_datetime
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from nextpick.records.events import BadEvent, parse_timestamp
from nextpick.records.metadata import parse_number
from nextpick.records.values import LIST_SEPARATOR

PATH_SEPARATOR = ">"
MAX_PATH_DEPTH = 16  # of the ancestors that match
VALUE_CACHE_SIZE = 16_384  # of items' values; it holds a whole product taxonomy

_BOOLEAN_KEYS = {"true": "true", "yes": "true", "false": "false", "no": "false"}
# These are booleans only if the rule's value is one: `size = 1` does not match "Y".
_BOOLEAN_ABBREVIATIONS = {"true": ("1", "y", "Y", "t", "T"), "false": ("0", "n", "N", "f", "F")}

# These patterns apply to normalized attribute names.
_ID_NAME = re.compile(r"^((item_|group_)?id|sku)$")  # never split, and compared exactly: "1.10" is not "1.1"
_CATEGORY_NAME = re.compile(r"categor|^product_type$")  # compared in any letter case
_PROPER_NAME = re.compile(r"(^|_)(brand|vendor|manufacturer|publisher|author|name|title|text|description)$")

# A leading zero or an unsigned exponent marks a code, such as "007" or "12E3".
_NUMBER = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][+-][0-9]{1,3})?")
_GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_DECIMAL_COMMA_NUMBER = re.compile(r"-?[0-9.]+,[0-9]+")
_COMPACT_DATE = re.compile(r"(19|20)[0-9]{6}")
_LIST_COMMA = re.compile(r",(?!\s*(?:(?:inc|ltd|llc|llp|plc|gmbh|corp)\b|(?:co|jr|sr|s\.a)\.))", re.IGNORECASE)


def normalize_name(name: str) -> str:
    """Return the form in which attribute names are compared: `Sale Price` is `sale_price`."""
    return "_".join(name.casefold().replace("-", " ").split())


def list_group_keys(name: str, value: Any) -> list[str]:
    """Return one key for each element of an item's `value`. `at_most` counts these, so a path counts as a whole."""
    return [_normalize_item_element(name, element) for element in _split_value(name, value)]


def collect_match_keys(name: str, value: Any) -> frozenset[str]:
    """Return the keys that match an item's `value`: its elements, its unsplit text, and the ancestors of its paths."""
    if isinstance(value, str):
        return _collect_text_keys(name, value)
    return frozenset().union(*[_collect_element_keys(name, element) for element in _list_elements(value)])


def collect_rule_keys(name: str, condition: Any) -> set[str]:
    """Return the keys of a rule's value or values. The text of a rule is never split."""
    keys = {_normalize_element(name, element) for element in _list_elements(condition)}
    return keys if _ID_NAME.search(name) else keys.union(*(_BOOLEAN_ABBREVIATIONS.get(key, ()) for key in keys))


def list_numbers(name: str, value: Any) -> list[float]:
    """Return the numbers among the elements of an item's `value`. "12,5" is ambiguous, so it has none."""
    if (number := parse_number(value)) is not None:
        return [number]
    if value is None or (isinstance(value, str) and _DECIMAL_COMMA_NUMBER.fullmatch(value)):
        return []
    return [number for number in map(parse_number, _split_value(name, value)) if number is not None]


def list_timestamps(name: str, value: Any) -> list[float]:
    """Return an item's `value` in epoch seconds, if it is ISO 8601, RFC 2822 or epoch time. With no zone, it is UTC."""
    if not isinstance(value, str | int | float | date) or isinstance(value, bool):
        return []
    text = str(value).strip().replace("/", "-")
    with suppress(BadEvent):
        return [parse_timestamp(f"{text}T00" if _COMPACT_DATE.fullmatch(text) else text)]
    with suppress(ValueError, OverflowError):
        time: datetime = parsedate_to_datetime(text)
        return [(time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()]
    return []


def list_rule_values(name: str, value: Any) -> tuple[str | float, ...]:
    """Return the elements of an item's `value`, as the values of a rule that matches any of them."""
    return tuple(_split_value(name, value))


def _list_elements(value: Any) -> list[str | float]:
    values = value if isinstance(value, (list, tuple)) else [value]
    return [element for element in values if isinstance(element, (str, int, float))]


def _split_value(name: str, value: Any) -> list[str | float]:
    """Return the elements of a list, or of text that is written as `a|b`, `a, b` or a JSON array."""
    if not isinstance(value, str) or _ID_NAME.search(name):
        return _list_elements(value)
    if value.startswith("["):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return _list_elements(msgspec.json.decode(value))
    if LIST_SEPARATOR in value:
        elements = value.split(LIST_SEPARATOR)
    elif "," in value and not _PROPER_NAME.search(name) and not _GROUPED_NUMBER.fullmatch(value):
        elements = _LIST_COMMA.split(value)
    else:
        elements = [value]
    return [element for element in elements if element.strip()]


@lru_cache(VALUE_CACHE_SIZE)
def _collect_text_keys(name: str, text: str) -> frozenset[str]:
    return _collect_element_keys(name, text) | collect_match_keys(name, _split_value(name, text))


@lru_cache(VALUE_CACHE_SIZE, typed=True)
def _collect_element_keys(name: str, element: str | float) -> frozenset[str]:
    key = _normalize_element(name, element)
    segments = [key] if _ID_NAME.search(name) else key.split(PATH_SEPARATOR, MAX_PATH_DEPTH)
    return frozenset(accumulate(segments, lambda parent, child: parent + PATH_SEPARATOR + child))


def _normalize_element(name: str, element: str | float) -> str:
    if isinstance(element, str) and _ID_NAME.search(name):
        return element
    text = str(element).strip()
    if _NUMBER.fullmatch(text):
        # Decimal keeps every digit, whereas a float has only 15.
        digits = f"{Decimal(text):zf}"
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if boolean_key := _BOOLEAN_KEYS.get(text.lower()):
        return boolean_key
    text = unicodedata.normalize("NFKC", text)  # macOS decomposes accents, and web pages have no-break spaces
    if _CATEGORY_NAME.search(name):
        text = text.casefold()
    return PATH_SEPARATOR.join(map(str.strip, text.split(PATH_SEPARATOR)))


# A rule's values bypass the cache, so that requests cannot fill it.
_normalize_item_element = lru_cache(VALUE_CACHE_SIZE, typed=True)(_normalize_element)
