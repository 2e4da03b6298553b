from nextpick.records.events import Event
from nextpick.sessions.session import MAX_SESSION_EVENTS, Session
from nextpick.sessions.sessionizer import Sessionizer
from tests.support.serving import StreamHarness, recommend_from_scratch
from tests.support.synthetic_events import START_TIME, make_interaction


def test_gap_over_timeout_resets_session(ascending_release):
    records = StreamHarness(ascending_release).send_views(("s", 1, 0), ("s", 2, 1800), ("s", 30, 3601))
    assert [record.session_length for record in records] == [1, 2, 1]
    assert records[-1].items == recommend_from_scratch(
        ascending_release, [make_interaction("item-30", START_TIME + 3601)]
    )


def test_repeated_event_id_is_applied_once():
    records = StreamHarness().send_views(("s", 1, 0, "e1"), ("s", 1, 0, "e1"), ("s", 2, 1, "item-1"), ("t", 1, 0, "e1"))
    assert [(record.session_id, record.session_length) for record in records] == [("s", 1), ("s", 2), ("t", 1)]


def test_order_lines_that_share_event_id_are_all_applied():
    records = StreamHarness().send_views(("s", 1, 0, "order"), ("s", 2, 0, "order"), ("s", 2, 0, "order"))
    assert [record.session_length for record in records] == [1, 2]


def test_late_event_is_inserted_in_timestamp_order(ascending_release):
    harness = StreamHarness(ascending_release, exclude="none")
    late = harness.send_views(("s", 1, 0), ("s", 3, 20), ("s", 2, 10))[-1]
    assert late.items == harness.send_views(("t", 1, 0), ("t", 2, 10), ("t", 3, 20))[-1].items


def test_event_from_earlier_visit_does_not_modify_session(ascending_release):
    harness = StreamHarness(ascending_release)
    records = harness.send_views(("s", 1, 0), ("s", 9, -9999), ("s", 2, 1))
    assert [record.session_length for record in records] == [1, 1, 2]
    assert records[-1].items == harness.send_views(("t", 1, 0), ("t", 2, 1))[-1].items


def test_future_timestamps_reset_session(ascending_release):
    harness = StreamHarness(ascending_release)
    records = harness.send_views(("s", 9, 10**9), ("s", 1, 0), ("s", 2, 1))
    assert [record.session_length for record in records] == [1, 1, 2]
    assert records[-1].items == harness.send_views(("t", 1, 0), ("t", 2, 1))[-1].items


def test_update_keeps_session_as_its_event_left_it():
    sessionizer, session = Sessionizer(1800), Session()
    events = [Event(str(n), "view", START_TIME + n, session_id="s") for n in range(MAX_SESSION_EVENTS + 1)]
    updates = [sessionizer.apply_event(event, session, START_TIME) for event in events]
    assert [interaction.item_id for interaction in updates[1].session] == ["0", "1"]
    assert [interaction.item_id for interaction in updates[-1].session] == [str(n) for n in range(20, 41)]
