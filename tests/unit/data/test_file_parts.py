import hashlib

import polars as pl
import pytest

from nextpick.data.event_files import EventFile
from nextpick.data.file_parts import compute_checksum
from nextpick.errors import NextpickError


def write_export(directory, writer="write_csv"):
    for name, item_ids in (
        ("event_type=cart/part-2", "ab"),
        ("event_type=cart/part-10", "c"),
        ("event_type=view/p", "d"),
    ):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        getattr(pl.DataFrame({"session_id": "s", "item_id": list(item_ids)}), writer)(directory / name)
    for name, content in ("_SUCCESS", "{}"), (".part-2.crc", "crc"), ("part-3", ""):
        (directory / name).write_text(content)
    return directory


@pytest.mark.parametrize("pattern", ["", "*", "*/p*", "**/*"])
@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ndjson"])
def test_parts_are_read_in_order_with_partition_values(tmp_path, writer, pattern):
    events = EventFile(write_export(tmp_path, writer) / pattern).read_events()
    assert events["item_id", "event_type"].rows() == [("a", "cart"), ("b", "cart"), ("c", "cart"), ("d", "view")]


def test_part_may_lack_a_column(tmp_path):
    (tmp_path / "1").write_text("item_id,session_id\na,s\n")
    (tmp_path / "2").write_text("session_id,user_id,item_id\ns,u,b\n")
    assert EventFile(tmp_path).read_events()["item_id", "user_id"].rows() == [("a", None), ("b", "u")]


def test_error_names_part_and_line(tmp_path):
    (write_export(tmp_path) / "z.csv").write_text("session_id,item_id,rating\ns,i,1\ns,i,x\n")
    with pytest.raises(NextpickError, match=r"line 3 of z\.csv: cannot read rating"):
        EventFile(tmp_path).read_events()


def test_unrelated_file_is_rejected(tmp_path):
    (write_export(tmp_path) / "items.csv").write_text("item_id,title\na,Lamp\n")
    with pytest.raises(NextpickError, match="differ in their format or columns"):
        EventFile(tmp_path).read_events()


@pytest.mark.parametrize(("pattern", "expected_message"), [("", "holds no data files"), ("*.csv", "does not exist")])
def test_path_without_parts_is_rejected(tmp_path, pattern, expected_message):
    with pytest.raises(NextpickError, match=expected_message):
        EventFile(tmp_path / pattern).read_events()


def test_file_checksum_is_sha256_of_content(make_event_file):
    assert compute_checksum(make_event_file(b"content").path) == hashlib.sha256(b"content").hexdigest()


def test_directory_checksum_ignores_location(tmp_path):
    assert compute_checksum(write_export(tmp_path / "a")) == compute_checksum(write_export(tmp_path / "b") / "*/*")


def test_directory_checksum_covers_each_part(tmp_path):
    checksum = compute_checksum(write_export(tmp_path))
    (tmp_path / "event_type=view/p").write_text("session_id,item_id\ns,e\n")
    assert compute_checksum(tmp_path) != checksum


def test_default_options_serialize_as_stored_by_earlier_imports(make_event_file):
    assert make_event_file("").serialize_options() == '[{},[],{"fields":{},"ignore":[],"types":{}}]'
