from itertools import count

import pytest

from nextpick.records.events import make_session_key
from nextpick.sessions.store import SessionStore, StoredSession, get_profile_key, parse_user_id


@pytest.fixture
def store():
    (store := SessionStore()).update({key: StoredSession(last_stream_time=t) for key, t in zip("abc", count(1))})
    return store


def list_recent_keys(store):
    return [key for key, _ in store.list_recent_entries(9)]


def test_changed_key_is_most_recent(store):
    store.record_changes({"a": store["a"]}, [b""])
    assert list_recent_keys(store) == ["a", "c", "b"]


def test_sorting_restores_order_of_stream_time(store):
    store.record_changes({"a": store["a"]}, [b""])
    store.sort_by_stream_time()
    assert list_recent_keys(store) == ["c", "b", "a"]


@pytest.mark.parametrize(("min_stream_time", "max_count", "expected"), [(3, 9, ["a", "b"]), (3, 1, ["a"]), (1, 9, [])])
def test_idle_keys_are_limited_by_time_and_count(store, min_stream_time, max_count, expected):
    assert [key for key, _ in store.list_idle_entries(min_stream_time, max_count)] == expected


def test_user_id_is_parsed_only_from_keys_of_users():
    keys = get_profile_key("u"), make_session_key(None, "u"), make_session_key("s", "u")
    assert [parse_user_id(key) for key in keys] == ["u", "u", None]


def test_replays_are_detected_for_each_source():
    session = StoredSession()
    results = [session.advance_offset(source_id, offset) for source_id, offset in [(1, 5), (2, 3), (1, 5), (2, 4)]]
    assert results == [True, True, False, True]
