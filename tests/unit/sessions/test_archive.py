from hypothesis import given
from hypothesis import strategies as st

from nextpick.sessions.archive import MAX_FEEDBACK_COUNT, MAX_ITEM_ID_BYTES, decode_archive, extend_archive
from tests.support.synthetic_events import make_interaction


@given(st.lists(st.lists(st.text("aé", min_size=1, max_size=3), max_size=20), max_size=5))
def test_archive_holds_each_item_id_once(batches):
    archive = b""
    for item_ids in batches:
        archive = extend_archive(archive, [], item_ids)
    assert sorted(decode_archive(archive).list_item_ids()) == sorted(set().union(*batches))


def test_full_archive_keeps_newest_item_ids():
    item_ids, archive = [f"é{number:0>197}" for number in range(1100)], b""
    for start in range(0, len(item_ids), 20):
        archive = extend_archive(archive, [], item_ids[start : start + 20])
    assert decode_archive(archive).list_item_ids() == item_ids[-(MAX_ITEM_ID_BYTES // 200) :]


def test_full_archive_keeps_newest_feedback():
    feedback = [make_interaction(str(number), number, event_type="dislike") for number in range(600)]
    assert list(decode_archive(extend_archive(b"", feedback, [])).feedback) == feedback[-MAX_FEEDBACK_COUNT:]
