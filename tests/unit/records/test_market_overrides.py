import msgspec
import pytest

from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_metadata
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent
from nextpick.records.item_updates import ItemUpdates
from nextpick.records.market_overrides import MAX_MARKETS
from nextpick.records.markets import read_market
from nextpick.records.metadata import validate_metadata

MARKETS = {"de": {"available": False, "price": 10.0}, "fr": {"price": 12.5}}


def merge_update(stored_markets, **fields):
    (updates := ItemUpdates()).add_item({"item_id": "a"} | fields)
    value = updates.compute_value(b"a", msgspec.json.encode({"item_id": "a", "markets": stored_markets}))
    return value and msgspec.json.decode(value).get("markets")


def read_items(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return list(read_metadata(EventFile(tmp_path / name), "item"))


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ('{"page":"home","market":" DE "}', "de"),
        ('{"market":7}', "7"),
        *((context, None) for context in (None, '{"page":"market"}', '{"market":""}', '{"market":true}')),
        (f'{{"market":"{"x" * 65}"}}', None),
    ],
)
def test_market_is_read_from_context(context, expected):
    assert read_market(context) == expected


def test_overrides_are_converted_as_item_fields():
    markets = {"DE": {"availability": "out of stock", "Price": "10,00 €", "size": None}, "fr": None}
    expected = {"de": {"availability": "out of stock", "available": False, "price": 10.0}}
    assert validate_metadata({"item_id": "a", "markets": markets}, "item")["markets"] == expected


@pytest.mark.parametrize("value", [["de", "fr"], "de|fr"])
def test_list_of_markets_remains_an_attribute(value):
    assert validate_metadata({"item_id": "a", "markets": value}, "item")["markets"] == value


@pytest.mark.parametrize(
    ("markets", "message"),
    [
        ({"de": False}, "markets.de must be an object"),
        ({"de": {"price": "free"}}, "markets.de: price is invalid"),
        ({"de": {"group_id": "g"}}, "group_id, which cannot differ by market"),
        ({"": {"price": 1}}, "must have 1 to 64 characters"),
        ({f"m{n}": {"price": 1} for n in range(MAX_MARKETS + 1)}, "more than 256 markets"),
        ('{"de": ', "markets is invalid"),
    ],
)
def test_invalid_overrides_are_rejected(markets, message):
    with pytest.raises(BadEvent, match=message):
        validate_metadata({"item_id": "a", "markets": markets}, "item")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"markets": {"DE": {"available": True}}}, MARKETS | {"de": {"available": True, "price": 10}}),
        ({"markets.it.price": "3"}, MARKETS | {"it": {"price": 3}}),
        ({"markets": {"de": {"price": None}}}, MARKETS | {"de": {"available": False}}),
        ({"markets": {"De": None}}, {"fr": MARKETS["fr"]}),
        ({"price": 5}, MARKETS),
        ({"markets": None}, None),
    ],
)
def test_merge_changes_only_named_overrides(fields, expected):
    assert merge_update(MARKETS, **fields) == expected


def test_merge_past_market_limit_is_skipped():
    assert merge_update({f"m{n}": {"price": 1} for n in range(MAX_MARKETS)}, markets={"de": {"price": 1}}) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("items.jsonl", msgspec.json.encode({"item_id": "a", "markets": MARKETS}).decode()),
        ("items.csv", 'item_id,markets\na,"' + msgspec.json.encode(MARKETS).decode().replace('"', '""') + '"\n'),
        ("items.csv", "item_id,markets.DE.available,markets.de.price,Markets.FR.Price,markets.it.price\na,no,10,12.5,"),
        ("items.csv", "item_id;markets.de.available;markets.de.price;markets.fr.price\na;0;10,00 €;12,50\n"),
    ],
)
def test_files_carry_overrides(tmp_path, name, text):
    assert read_items(tmp_path, name, text) == [{"item_id": "a", "markets": MARKETS}]


def test_ambiguous_market_price_in_file_is_rejected(tmp_path):
    with pytest.raises(NextpickError, match="ambiguous"):
        read_items(tmp_path, "items.csv", "item_id;markets.de.price\na;1.299\n")


def test_merged_variant_rows_give_best_offer_of_each_market(tmp_path):
    text = "item_id,variant,price,markets.de.available,markets.de.price\na,s,5,no,4\na,m,7,,\n"
    [item] = read_items(tmp_path, "items.csv", text)
    assert (item["price"], item["markets"]) == (5, {"de": {"available": True, "price": 7}})
