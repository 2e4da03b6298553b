import io

import polars as pl
import pytest

from nextpick.data import event_files
from nextpick.data.metadata_files import read_metadata
from nextpick.errors import NextpickError


def test_float_ids_are_restored(make_event_file):
    events = make_event_file("session_id,user_id,item_id\ns1,4410.0,701\ns2,,701\ns3,4411.0,703\n").read_events()
    assert events["user_id"].to_list() == ["4410", None, "4411"]


def test_float_ids_are_restored_in_item_files(make_event_file):
    assert [item["item_id"] for item in read_metadata(make_event_file("item_id,title\n701.0,a\n"), "item")] == ["701"]


def test_decimal_ids_are_unchanged(make_event_file, monkeypatch):
    monkeypatch.setattr(event_files, "CHUNK_ROWS", 1)
    events = make_event_file("user_id,item_id\nu,1.0\nu,1.1\nu,1.10\n").read_events()
    assert events["item_id"].to_list() == ["1.0", "1.1", "1.10"]


def test_rounded_id_is_rejected(make_event_file):
    with pytest.raises(NextpickError, match=r"line 2: item_id '4.00638E\+12' has lost digits"):
        make_event_file("user_id,item_id\nu,4.00638E+12\n").read_events()


@pytest.mark.parametrize("writer", ["write_csv", "write_ndjson", "write_parquet"])
def test_placeholder_ids_are_absent(make_event_file, caplog, writer):
    content = io.BytesIO()
    user_ids = ["00000000-0000-0000-0000-000000000000", "null", "undefined", "u4", "u5"]
    rows = pl.DataFrame({"session_id": "s", "user_id": user_ids, "item_id": ["tent", "crib", "bib", "NULL", "stove"]})
    getattr(rows, writer)(content)
    events = make_event_file(content.getvalue()).read_events()
    assert events["item_id", "user_id"].rows() == [("tent", None), ("crib", None), ("bib", None), ("stove", "u5")]
    assert "skipped 1 rows" in caplog.text


def test_placeholder_falls_back_to_next_alternative(make_event_file):
    events = make_event_file("a,b,item_id\nundefined,u,i\n", {"user_id": "a | b"}).read_events()
    assert events["user_id"].to_list() == ["u"]


@pytest.mark.parametrize("cell", ["[11, 12, 13]", "['11', '12', '13']", '["11","12","13"]', "[11 12 13]", "{11,12,13}"])
def test_list_cell_gives_one_event_for_each_item(make_event_file, cell):
    events = make_event_file(f"session_id\titem_id\ns1\t{cell}\ns2\t[new]\ns3\t[]\n").read_events()
    assert events["session_id", "item_id"].rows() == [("s1", "11"), ("s1", "12"), ("s1", "13"), ("s2", "[new]")]


@pytest.mark.parametrize("writer", ["write_ndjson", "write_parquet"])
def test_list_column_gives_one_event_for_each_item(make_event_file, writer):
    content = io.BytesIO()
    getattr(pl.DataFrame({"session_id": ["s1", "s2"], "item_id": [["a", "b, c"], None]}), writer)(content)
    assert make_event_file(content.getvalue()).read_events()["item_id"].to_list() == ["a", "b, c"]


@pytest.mark.parametrize("row", ["[a, b]\tview", '[{"id": 1}]\tview', "[1, 2]\t['view', 'cart']"])
def test_other_list_error_names_list(make_event_file, row):
    with pytest.raises(NextpickError, match=r"line 2: .*\]' is a list"):
        make_event_file(f"session_id\titem_id\tevent_type\ns\t{row}\n").read_events()
