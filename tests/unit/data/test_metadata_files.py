import gzip
import json
from datetime import date

import click
import polars as pl
import pytest
from click.testing import CliRunner

from nextpick.cli.file_options import with_event_file_options
from nextpick.cli.options import EXISTING_FILE, with_settings
from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_side_features
from nextpick.errors import NextpickError, UsageError

PLAIN_CSV = "item_id,title,categories,price,available,size\n007,1984,a|b,9.5,yes,08\nNA,,a,NA,false,\n"
EXPECTED_ITEMS = {
    "007": {"item_id": "007", "title": "1984", "categories": ["a", "b"], "price": 9.5, "available": True, "size": "08"},
    "NA": {"item_id": "NA", "categories": ["a"], "available": False},
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, mapping=None, columns=()):
        path = tmp_path / f"file{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return EventFile(path, mapping or {}, columns)

    return write_file


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        PLAIN_CSV.replace(",", ";").replace("9.5", "9,5"),
        PLAIN_CSV.replace(",", "\t").replace("\n", "\r\n\r\n"),
        PLAIN_CSV.replace(",", ", ").replace("\n", ",\n"),
        PLAIN_CSV.replace("a|b", '"[""a"", ""b""]"'),
        "\ufeffCatalogue, as of January\n"
        + PLAIN_CSV.replace("item_id,title", "Item ID,TITLE").replace("size", "Size"),
        PLAIN_CSV + "Total,,,9.5,,\n",
        PLAIN_CSV + "\nGrand total (2 items):,,,,,\n\n",
        gzip.compress(PLAIN_CSV.encode(), mtime=0),
        "\n".join(map(json.dumps, EXPECTED_ITEMS.values())),
    ],
)
def test_file_formats_give_same_items(write_file, content):
    assert read_side_features(write_file(content), None, None).items == EXPECTED_ITEMS


@pytest.mark.parametrize("cell", ["1299.5", "1299,50", "1.299,50", "1,299.50", "1\xa0299,5", "1299.500"])
def test_price_accepts_decimal_and_thousands_separators(write_file, cell):
    assert read_side_features(write_file(f"item_id;price\na;{cell}\n"), None, None).items["a"]["price"] == 1299.5


@pytest.mark.parametrize("rows", ["Total,Greek yoghurt\n", "Total,\nlast,\n"])
def test_item_with_id_total_is_not_a_summary_row(write_file, rows):
    assert "Total" in read_side_features(write_file("item_id,title\n" + rows), None, None).items


def test_parquet_preserves_ids_and_lists(tmp_path):
    columns = {"item_id": [7.0], "tags": [["a", "b"]], "price": [float("nan")], "added": [date(2027, 1, 2)]}
    pl.DataFrame(columns).write_parquet(tmp_path / "items")
    assert read_side_features(EventFile(tmp_path / "items"), None, None).items == {
        "7": {"item_id": "7", "tags": ["a", "b"], "added": "2027-01-02"}
    }


def test_directed_links_extend_friends(write_file):
    users, links = (
        write_file("user_id,age,friends\n01,30,2\n"),
        write_file("user_id,friend_id,weight\n01,03,1\n01,2,1\n4,01,1\n"),
    )
    assert read_side_features(None, users, links).users == {
        "01": {"user_id": "01", "age": "30", "friends": ["2", "03"]},
        "4": {"user_id": "4", "friends": ["01"]},
    }


def test_mapping_applies_to_each_file_with_the_column(write_file):
    options = (
        {"item_id": "sku", "price": "offer.amount", "user_id": "customer", "timestamp": "at"},
        ["customer", "sku", "at"],
    )
    side_features = read_side_features(
        write_file('{"sku": 1, "offer": {"amount": 2}}', *options), write_file("user_id\nu\n", *options), None
    )
    assert (side_features.items, side_features.users) == ({"1": {"item_id": "1", "price": 2}}, {"u": {"user_id": "u"}})


def test_mapped_column_is_optional_only_if_metadata_file_has_it(write_file):
    @click.command()
    @click.option("--events", type=EXISTING_FILE)
    @click.option("--items", type=EXISTING_FILE)
    @with_settings()
    @with_event_file_options
    def print_ids(settings, open_file, events, items):
        click.echo(
            (open_file(events).read_events()["item_id"].item(), read_side_features(open_file(items), None, None).items)
        )

    items_path, events_path = write_file("sku,name\n1,Hat").path, write_file("user_id,item_id\nu,1").path
    item_flags, event_flags = f"--items {items_path} --map item_id=sku --map title=name", f" --events {events_path}"
    assert (
        CliRunner().invoke(print_ids, item_flags + event_flags).output
        == "('1', {'1': {'item_id': '1', 'title': 'Hat'}})\n"
    )
    assert "has no at column" in str(
        CliRunner().invoke(print_ids, f"{item_flags}{event_flags} --map timestamp=at").exception
    )
    assert isinstance(CliRunner().invoke(print_ids, f"{item_flags} --map text=about").exception, UsageError)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("item_id,price\na,1\n\nb,cheap\n", "file0, line 4: price is invalid.* 'cheap'"),
        ("item_id,lat\na,inf\n", "line 2: lat must be finite"),
        ("item_id;price\na;2.499\n", "line 2: price '2.499' is ambiguous"),
        ("item_id;price\na;1,234\n", "line 2: price '1,234' is ambiguous"),
        ("item_id,title\n,Hat\n", "line 2: item_id is empty"),
        ('{"item_id": 1}\n[2]\n', "line 2: expected one JSON object"),
        ("sku,title\n1,Hat\n", "no item_id column; it has sku, title"),
        ("item_id,title\n", "holds no items"),
    ],
)
def test_invalid_row_error_names_file_line_and_cause(write_file, content, expected_message):
    with pytest.raises(NextpickError, match=expected_message):
        read_side_features(write_file(content), None, None)
