import csv
import gzip
import json
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.data.event_files import EventFile
from nextpick.errors import NextpickError
from nextpick.records.events import parse_context

PLAIN_CSV = "session_id,item_id,timestamp\n007,17,1798884000\n007,NA,1798884060\n"
EXPECTED_ROWS = [("007", "17", 1798884000), ("007", "NA", 1798884060)]


@pytest.fixture
def read_events(tmp_path):
    def read_events(content, columns=(), **mapping):
        path = tmp_path / "log [1]"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return EventFile(path, mapping, columns).read_events()

    return read_events


def get_rows(events):
    return events["session_id", "item_id", "timestamp"].rows()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN_CSV,
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", ";"),
        PLAIN_CSV.replace(",", ", "),
        PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace("\n", "\r"),
        PLAIN_CSV.replace("\n", "\n\n,,\n"),
        PLAIN_CSV.replace("\n", ",\n"),
        "\ufeff" + PLAIN_CSV,
        "Clicks, January, all shops, final\n\n" + PLAIN_CSV,
        PLAIN_CSV.replace("session_id,item_id,timestamp", "SessionId,Item ID,TIMESTAMP"),
        gzip.compress(PLAIN_CSV.encode(), mtime=0),
        '{"session_id": "007", "item_id": 17, "timestamp": 1798884000000}\n\n'
        '{"session_id": "007", "item_id": "NA", "timestamp": "2027-01-02T10:01:00Z", "other": [1]}',
    ],
)
def test_file_formats_give_same_events(read_events, content):
    assert get_rows(read_events(content)) == EXPECTED_ROWS


def test_parquet_preserves_ids_and_timestamps(tmp_path):
    timestamps = [datetime.fromtimestamp(seconds, UTC) for _, _, seconds in EXPECTED_ROWS]
    columns = {"user_id": [7.0, None], "session_id": "007", "item_id": ["17", "NA"], "timestamp": timestamps}
    pl.DataFrame(columns).write_parquet(tmp_path / "log.parquet")
    events = EventFile(tmp_path / "log.parquet").read_events()
    assert get_rows(events) == EXPECTED_ROWS
    assert events["user_id"].to_list() == ["7", None]


@pytest.mark.parametrize(
    "timestamp",
    [
        "2027-01-13T10:00:00Z",
        "2027-01-13 10:00:00 UTC",
        "2027-01-13T12:00:00.000+02:00",
        "2027/01/13 10:00",
        "13/01/2027 10:00:00",
        "1/13/2027 10:00 AM",
        "13.01.2027 10:00",
        "13 Jan 2027 10:00",
        "1799834400000000",
    ],
)
def test_timestamp_formats(read_events, timestamp):
    assert read_events(f"session_id,item_id,timestamp\ns,i,{timestamp}")["timestamp"].item() == 1799834400


def test_ambiguous_date_is_rejected_with_line_number(read_events):
    with pytest.raises(NextpickError, match=r"line 3.*'01/02/2027'.*year first"):
        read_events("session_id,item_id,timestamp\n\ns,i,01/02/2027")


def test_mapping_selects_id_and_context_columns(read_events):
    events = read_events(
        "visit,product,sky,hour\ns,p,Fog,18\n", session_id="visit", item_id="product", **{"context.x": "sky"}
    )
    assert get_rows(events) == [("s", "p", None)]
    assert dict(parse_context(events["context"].item())) == {"x": "Fog", "hour": "18"}


def test_context_object_is_merged_with_context_columns(read_events):
    events = read_events('{"user_id": 1, "item_id": 2, "context": {"a": 1}, "weather": "Fog"}')
    assert dict(parse_context(events["context"].item())) == {"a": "1", "weather": "Fog"}


def test_columns_replace_missing_header(read_events):
    events = read_events("196\t242\t3,5\n186\t302\t4\n", ["user_id", "item_id", "rating"])
    assert events["user_id", "item_id", "rating"].rows() == [("196", "242", 3.5), ("186", "302", 4)]


def test_null_values_are_not_ids(read_events, caplog):
    events = read_events("session_id,user_id,item_id\n1,NA,a\n2,NULL,a\n3,\\N,a\nNA,u,a\n,,a\n")
    assert events["session_id", "user_id"].rows() == [("1", None), ("2", None), ("3", None), (None, "u")]
    assert "skipped 1 rows" in caplog.text and "line 6" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("event_time,product_id,user_session\n1,2,3", "no item_id column; it has event_time, product_id"),
        ("item_id,x\n1,2", "no session_id or user_id column"),
        ("session_id,item_id,Item Id\n1,2,3", "2 columns named item_id"),
        ("session_id,item_id\n", "holds no events"),
        ("", "is empty"),
        ('[\n {"user_id": 1, "item_id": 2}]', "one JSON array"),
        ('# clicks\n{"user_id": 1, "item_id": 2}', "line 1: expected one JSON object"),
        ("user_id,item_id,rating\nu,i,1\nu,i,inf", "line 3: cannot read rating 'inf'"),
        ("user_id,item_id,rating\nu,i,NaN", "line 2: cannot read rating 'NaN'"),
        ("user_id,item_id,context\nu,i,{x}", "line 2: cannot read context"),
        ("user_id,item_id\nu," + "x" * 1025, "line 2: item_id must have at most 1024"),
        ('{"user_id": 1, "item_id": 2}\n\n{"user_id": 1,', "line 3: expected one JSON object"),
        ('{"user_id": 1, "item_id": {"id": 2}}', "line 1: item_id must be a string or a number"),
        (gzip.compress(PLAIN_CSV.encode(), mtime=0)[:-9], "Cannot read"),
    ],
)
def test_invalid_file_error_names_cause(read_events, content, expected_message):
    with pytest.raises(NextpickError, match=expected_message):
        read_events(content)


ids = st.text("01aé,;\"'. |", min_size=1, max_size=5).filter(lambda text: text == text.strip())


@given(st.lists(st.tuples(ids, ids), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_ids_round_trip_in_each_format(tmp_path_factory, id_pairs, separator):
    directory = tmp_path_factory.mktemp("ids")
    with (directory / "table").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("session_id", "item_id"), *id_pairs])
    (directory / "lines").write_text("\n".join(json.dumps({"session_id": s, "item_id": i}) for s, i in id_pairs))
    for name in "table", "lines":
        assert EventFile(directory / name).read_events()["session_id", "item_id"].rows() == id_pairs
