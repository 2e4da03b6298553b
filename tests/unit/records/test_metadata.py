import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.records.events import BadEvent
from nextpick.records.metadata import FIELD_TYPES, encode_metadata, parse_metadata_record

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
field_names = st.sampled_from([*FIELD_TYPES, "item_id", "x"])


@given(st.dictionaries(field_names, scalars | st.lists(scalars, max_size=2), max_size=2))
def test_arbitrary_item_is_rejected_or_round_trips(fields):
    try:
        item = parse_metadata_record(b"1", json.dumps(fields).encode(), "item").metadata
    except BadEvent:
        return
    assert parse_metadata_record(b"1", encode_metadata(item), "item") == ("1", item)


@pytest.mark.parametrize(
    ("value", "expected_reason"),
    [("[" * 128 + "]" * 128, "128 levels"), (f'"{"x" * 2**18}"', "bytes")],
    ids=["depth", "size"],
)
def test_encoding_enforces_record_limits(value, expected_reason):
    with pytest.raises(BadEvent, match=expected_reason):
        encode_metadata({"item_id": "1", "x": json.loads(value)})


def parse_item(**fields):
    return parse_metadata_record(b"1", json.dumps(fields).encode(), "item").metadata


@pytest.mark.parametrize(
    "text",
    [
        "1299.00 USD",
        "USD 1299",
        "$1,299",
        "1.299,00 €",
        "1 299 kr",
        "R$ 1.299,00",
        "CHF 1'299.00",
        "1299,- Kč",
        "1299円",
    ],
)
def test_price_with_currency_mark(text):
    assert parse_item(price=text)["price"] == 1299


@pytest.mark.parametrize("text", ["1.299 €", "1,299", "1,299 EUR", "10 - 20 USD", "from $5", "12 34", "1,2,3", "5k"])
def test_ambiguous_price_is_rejected(text):
    with pytest.raises(BadEvent, match="price"):
        parse_item(price=text)


@given(
    st.integers(0, 10**9), st.sampled_from([",.", ".,", " ,", "'."]), st.sampled_from(["{} EUR", "${}", "{}€", "{}"])
)
def test_formatted_price_round_trips(cents, separators, template):
    amount = f"{cents / 100:,.2f}".translate(str.maketrans(",.", separators))
    assert parse_item(price=template.format(amount))["price"] == cents / 100


@pytest.mark.parametrize("field_name", ["available", "Available", "availability"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, True) for value in ("In Stock", "in_stock", "preorder", "onbackorder", "TRUE", "12", 1)),
        *((value, False) for value in ("out of stock", "Sold out", "https://schema.org/OutOfStock", "-1", 0, False)),
    ],
)
def test_stock_status(field_name, value, expected):
    assert parse_item(**{field_name: value})["available"] is expected


def test_available_overrides_availability():
    assert parse_item(available=False, availability="in stock")["available"] is False


@pytest.mark.parametrize(
    ("text", "expected_categories"),
    [
        ("a, b", ["a", "b"]),
        ("a, b|c", ["a, b", "c"]),
        ("a > b, c & d > e", ["a > b", "c & d > e"]),
        ("Food, Beverages & Tobacco > Tea", ["Food, Beverages & Tobacco > Tea"]),
    ],
)
def test_category_list(text, expected_categories):
    assert parse_item(categories=text)["categories"] == expected_categories
