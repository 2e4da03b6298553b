"""Parses prices, stock statuses and lists as shop systems write them."""

import re
from functools import lru_cache

from nextpick.records.events import BadEvent

LIST_SEPARATOR = "|"
_MAX_VALUE_LENGTH = 64  # of a price or a stock status; this bounds the caches and the backtracking of the patterns

_AVAILABLE_WORDS = (
    "true yes y t instock available availablefororder limitedavailability limitedstock lowstock onlineonly preorder "
    "presale backorder onbackorder madetoorder buildtoorder active published publish enabled"
)
_UNAVAILABLE_WORDS = (
    "false no n f outofstock notinstock nostock soldout unavailable notavailable discontinued instoreonly inactive "
    "draft archived unlisted unpublished private pending hidden disabled"
)
_AVAILABILITY_BY_WORD = dict.fromkeys(_AVAILABLE_WORDS.split(), True) | dict.fromkeys(_UNAVAILABLE_WORDS.split(), False)
_SCHEMA_ORG_PREFIX = re.compile(r"https?://schema\.org/")
_STOCK_QUANTITY = re.compile(r"'?(-?\d{1,18})(\.0+)?")  # WooCommerce escapes a leading minus sign with an apostrophe.

_CURRENCY = (
    r"(?:[A-Z]{0,3}[$¢£¤¥֏؋৳฿\u20a0-\u20c0円元원]|[A-Z]{3}"
    r"|(?i:usd|eur|gbp|kr|zł|kč|ft|fr|lei|лв|\u0440\u0443\u0431|грн|rs|rp|rm|tl)\.?|R)"
)
_MARKED_PRICE = re.compile(
    rf"(?P<prefix>{_CURRENCY})?\s*(?P<amount>-?\d[\d.,'\u2019\s]*?)([.,]-)?\s*(?P<suffix>{_CURRENCY})?"
)
_COMMA_THOUSANDS_CURRENCIES = {"$", "US$", "£", "¥", "円", "₹", "₩", "USD", "GBP", "AUD", "JPY", "CNY", "INR", "KRW"}
_POINT_DECIMAL_CURRENCIES = {"", "USD", "GBP", "£", "BHD", "JOD", "KWD", "OMR", "TND"}
_PLAIN_NUMBER = re.compile(r"\d+(\.\d\d?)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}(?P<sep>[.,'\u2019\s])(\d{2,3}(?P=sep))*\d{3}((?!(?P=sep))[.,]\d+)?")
_UNESCAPED_COMMA = re.compile(r"(?<!\\),")


def parse_availability(value: object) -> bool | None:
    """Return whether a stock status or a stock quantity means that the item can be ordered, or None if unknown."""
    if isinstance(value, str):
        return _parse_stock_status(value) if len(value) <= _MAX_VALUE_LENGTH else None
    return value > 0 if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def normalize_price(text: str, is_point_ambiguous: bool = False) -> str:
    """Return `text` without its currency mark and thousands separators, and with a decimal point.

    Raises `BadEvent` if a separator before three digits could be either kind and the currency does not settle it.
    Without a currency, a point is a decimal point unless `is_point_ambiguous`.
    """
    return text if len(text) > _MAX_VALUE_LENGTH else _normalize_short_price(text, is_point_ambiguous)


@lru_cache(8192)  # A catalogue has far fewer distinct prices than items.
def _normalize_short_price(text: str, is_point_ambiguous: bool) -> str:
    if _PLAIN_NUMBER.fullmatch(text) or not (match := _MARKED_PRICE.fullmatch(text.strip())):
        return text
    amount, currency = match["amount"], match["suffix"] or match["prefix"] or ""
    if not _AMBIGUOUS_NUMBER.fullmatch(amount):
        return normalize_number(amount)
    if "," in amount and currency in _COMMA_THOUSANDS_CURRENCIES:
        return amount.replace(",", "")
    if "." in amount and currency in _POINT_DECIMAL_CURRENCIES and (currency or not is_point_ambiguous):
        return amount
    raise BadEvent(f"price {text!r} is ambiguous. Remove the thousands separator, or add a fourth decimal")


def normalize_number(text: str) -> str:
    """Return `text` without thousands separators and with a decimal point. `1,299` and `1.299` are decimals."""
    if not _AMBIGUOUS_NUMBER.fullmatch(text) and (match := _GROUPED_NUMBER.fullmatch(text)):
        text = text.replace(match["sep"], "")
    return text.replace(",", ".") if text.count(",") == 1 and "." not in text else text


def split_list(text: str, at_commas: bool = False) -> list[str]:
    """Split `text` at LIST_SEPARATOR. If it has none and `at_commas` is set, split it at each comma except `\\,`."""
    if at_commas and "," in text and LIST_SEPARATOR not in text:
        elements = [element.replace("\\,", ",") for element in _UNESCAPED_COMMA.split(text)]
    else:
        elements = text.split(LIST_SEPARATOR)
    return [stripped for element in elements if (stripped := element.strip())]


def split_categories(text: str) -> list[str]:
    """Like `split_list` at commas, but keeps a taxonomy path such as `Food, Beverages & Tobacco > Tea` whole."""
    is_taxonomy_path = ">" in text and " & " in text and not all(">" in part for part in text.split(","))
    return split_list(text, at_commas=not is_taxonomy_path)


@lru_cache(1024)
def _parse_stock_status(text: str) -> bool | None:
    if match := _STOCK_QUANTITY.fullmatch(text.strip()):
        return int(match[1]) > 0
    return _AVAILABILITY_BY_WORD.get("".join(filter(str.isalnum, _SCHEMA_ORG_PREFIX.sub("", text).lower())))
