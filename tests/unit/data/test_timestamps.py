import io
from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextpick.data import event_files
from nextpick.data.timestamps import TimestampParser
from nextpick.errors import NextpickError


@pytest.fixture
def read_times(make_event_file):
    def read_times(*texts, **options):
        content = "session_id\titem_id\ttimestamp\n" + "".join(f"s\ti\t{text}\n" for text in texts)
        return format_times(make_event_file(content, **options).read_events())

    return read_times


def format_times(events):
    return [f"{datetime.fromtimestamp(seconds, UTC):%F %T}" for seconds in events["timestamp"]]


@pytest.mark.parametrize(
    "text",
    [
        "20261103211500",
        "20261103211500.0",
        "202611032115",
        "20261103211500000",
        "20261103T211500Z",
        "20261103T221500+0100",
        "20261103 21:15:00",
        "20261103_2115",
        "46329.8854166667",
        "46329,8854166667",
        "Nov 3, 2026 9:15 PM",
        "Nov. 3, 2026, 9:15:00\u202fp.m.",
        "Tuesday, November 3rd, 2026 at 9:15pm",
        "3rd of November 2026 21:15",
        "Tue, 03 Nov 2026 21:15:00 GMT",
        "Tue Nov  3 21:15:00 2026",
        "Tue Nov 03 21:15:00 +0000 2026",
        "Tue Nov 03 2026 22:15:00 GMT+0100 (Central European Standard Time)",
        "03/Nov/2026:22:15:00 +0100",
        "03-NOV-26 09.15.00.000000 PM",
        "03NOV2026:21:15:00",
        "03.11.26 21:15",
        "2026-11-03 21:15:00,000",
        "2026-11-03 21:15:00+00",
        "2026/11/3 9:15 PM",
    ],
)
def test_time_format_is_detected(read_times, text):
    assert read_times(text) == ["2026-11-03 21:15:00"]


@pytest.mark.parametrize("texts", [("11/3/26 9:15", "11/24/26 17:40"), ("3/11/26 9:15", "24/11/26 17:40")])
def test_column_decides_order_of_short_dates(read_times, texts):
    assert read_times(*texts) == ["2026-11-03 09:15:00", "2026-11-24 17:40:00"]


def test_later_chunk_decides_date_order(read_times, monkeypatch):
    monkeypatch.setattr(event_files, "CHUNK_ROWS", 1)
    assert read_times("11/3/26", "11/24/26")[0] == "2026-11-03 00:00:00"


def test_compact_hours_are_not_epoch_seconds(read_times):
    assert read_times("2026110309", "2026110410") == ["2026-11-03 09:00:00", "2026-11-04 10:00:00"]


def test_counter_is_not_read_as_serial_days(read_times):
    assert read_times(1, 2, 46329)[2] == "1970-01-01 12:52:09"


@pytest.mark.parametrize(
    "texts", [["11/3/26"], ["26/11/03", "26/11/04"], ["26.11.03", "26.11.04"], ["3 Nov"], ["9:15"]]
)
def test_ambiguous_time_error_names_line_and_flag(read_times, texts):
    with pytest.raises(NextpickError, match=r"line 2: cannot read timestamp.*--time-format"):
        read_times(*texts)


def test_implausible_column_error_names_year_line_and_flag(read_times):
    with pytest.raises(NextpickError, match=r"line 2: .*year 2955.*--time-format"):
        read_times("31102026091500", "31102026091600")


def test_one_future_row_is_read(read_times):
    assert read_times("2026-11-03", "2612-01-01")[1] == "2612-01-01 00:00:00"


@pytest.mark.parametrize(
    ("text", "time_format", "expected"),
    [
        ("11/3/26", "month-first", "2026-11-03 00:00:00"),
        ("11/3/26", "day-first", "2026-03-11 00:00:00"),
        ("11/3/26", "year-first", "2011-03-26 00:00:00"),
        ("31102026091500", "%d%m%Y%H%M%S", "2026-10-31 09:15:00"),
        ("46329", "epoch", "1970-01-01 12:52:09"),
        ("20261103091500", "epoch", "2612-01-19 12:11:31"),
        ("30000", "spreadsheet", "1982-02-18 00:00:00"),
    ],
)
def test_time_format_overrides_detection(read_times, text, time_format, expected):
    assert read_times(text, time_format=time_format) == [expected]


def test_date_and_time_columns_are_joined(make_event_file):
    content = "session_id,item_id,date,time\ns1,b,2026-11-03,18:30:00\ns1,a,2026-11-03,18:15:00\n"
    events = make_event_file(content, {"timestamp": "date + time"}).read_events()
    assert format_times(events) == ["2026-11-03 18:30:00", "2026-11-03 18:15:00"]


def test_typed_date_and_time_columns_are_joined(make_event_file):
    timestamp, content = datetime(2026, 11, 3, 18, 30), io.BytesIO()
    pl.DataFrame({"user_id": 1, "item_id": 2, "d": timestamp.date(), "t": timestamp.time()}).write_parquet(content)
    events = make_event_file(content.getvalue(), {"timestamp": "d+t"}).read_events()
    assert format_times(events) == ["2026-11-03 18:30:00"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.integers(700_000_000, 1_790_000_000), min_size=1, max_size=20),
    st.sampled_from(["%Y%m%d%H%M%S", "%FT%TZ", "%c", "%d %B %Y %I:%M:%S %p", "%d.%m.%Y %T", "%d-%b-%y %T"]),
)
def test_formatted_times_round_trip(seconds, time_format):
    texts = pl.Series([datetime.fromtimestamp(value, UTC).strftime(time_format) for value in seconds])
    assert TimestampParser(lambda: [texts]).parse_timestamps(texts).to_list() == seconds
