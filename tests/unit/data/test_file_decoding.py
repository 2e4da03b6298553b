import bz2
import io
import lzma
from compression import zstd
from datetime import UTC, datetime

import pytest
import xlsxwriter

from nextpick.errors import NextpickError

CONTENT = "session_id,item_id,note\ns1,café-1,€4 off\ns1,mug-2,Déjà vu\n"
HEADER = "user_id", "item_id"


def build_workbook(**sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "m/d/yy h:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return content.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        *(CONTENT.encode(encoding) for encoding in ("utf-8", "cp1252", "utf-16")),
        ("\ufeff" + CONTENT).encode("utf-16-be"),
        *(module.compress(CONTENT.encode("cp1252")) for module in (bz2, lzma, zstd)),
    ],
)
def test_encoding_and_compression_are_detected(make_event_file, content):
    assert make_event_file(content).read_events()["item_id"].to_list() == ["café-1", "mug-2"]


def test_encoding_is_detected_in_a_later_block(make_event_file):
    content = "user_id,item_id\n" + "u,plain-item\n" * 50_000 + "u,café\n"
    assert make_event_file(content.encode("cp1252")).read_events()["item_id"][-1] == "café"


def test_encoding_option_overrides_detection(make_event_file):
    events = make_event_file("user_id,item_id\nu,чай\n".encode("cp1251"), encoding="cp1251").read_events()
    assert events["item_id"].to_list() == ["чай"]


def test_mixed_encodings_error_names_flag(make_event_file):
    with pytest.raises(NextpickError, match=r"as utf-8, at .*s2,caf.*--encoding"):
        make_event_file(CONTENT.encode() + b"s2,caf\xe9-1,x\n").read_events()


def test_workbook_preserves_ids_and_times(make_event_file):
    timestamp = datetime(2026, 11, 3, 9, 15)
    rows = [["Clicks"], [], [*HEADER, "timestamp"], [4410, "007", timestamp], ["u", 4006381333931, timestamp]]
    events = make_event_file(build_workbook(notes=[["Exported on Monday"]], clicks=rows)).read_events()
    seconds = timestamp.replace(tzinfo=UTC).timestamp()
    assert events["user_id", "item_id", "timestamp"].rows() == [
        ("4410", "007", seconds),
        ("u", "4006381333931", seconds),
    ]


def test_several_matching_sheets_error_names_flag(make_event_file):
    with pytest.raises(NextpickError, match=r"'May', 'June'.*--sheet"):
        make_event_file(build_workbook(May=[HEADER, "ua"], June=[HEADER, "ub"])).read_events()


def test_sheet_option_selects_sheet(make_event_file):
    content = build_workbook(May=[HEADER, "ua"], June=[HEADER, "ub"])
    assert make_event_file(content, sheet="June").read_events()["item_id"].to_list() == ["b"]
