"""The records that `send` builds from a file's events, which it does not validate again."""

from nextpick.data.event_files import EventFile
from nextpick.records.events import to_wire_fields, validate_event_fields
from nextpick.streams.kafka.sending import iter_event_records

EVENT_ROWS = """\
session_id,user_id,item_id,event_type,event_id,timestamp,rating,context,order_id,quantity,value,recommendation_id
s1,,a,,,2024-01-01T00:00:00Z,,,,,,
undefined,u1, b ,purchase,null,1704067201000,"4,5","{""device"": ""phone""}",o1,2,19.9,r1
"",u2,"[1, 2]",view,"",,,{},null,,,undefined
s2,null,c,view,e1,,,,,many,,
"""


def test_file_events_equal_their_validated_form(tmp_path):
    (path := tmp_path / "events.csv").write_text(EVENT_ROWS)
    records = list(iter_event_records(EventFile(path).read_events()))
    assert [record["item_id"] for record in records] == ["a", "b", "1", "2", "c"]
    assert records == [to_wire_fields(validate_event_fields(record)) for record in records]


def test_empty_frame_has_no_records(tmp_path):
    (path := tmp_path / "events.csv").write_text(EVENT_ROWS)
    assert list(iter_event_records(EventFile(path).read_events().clear())) == []
