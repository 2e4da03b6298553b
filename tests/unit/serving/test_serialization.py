from datetime import UTC, datetime

import msgspec
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nextpick.records.events import Recommendation
from nextpick.serving.batches import ItemIdTable, RankedBatch
from nextpick.serving.serialization import ITEMS_PLACEHOLDER, SCORES_PLACEHOLDER, serialize_lists, serialize_records


@given(
    st.lists(st.text(min_size=1), min_size=5, max_size=5),
    st.lists(st.floats(-(2.0**30), 2.0**30, width=32), min_size=12, max_size=12),
)
def test_json_decodes_to_same_lists(ids, scores):
    ranked = RankedBatch(
        item_indices=np.array([[3, -2, 2], [2, 0, 0], [0, 0, 0], [-1, 1, 0]]),
        scores=np.array(scores).reshape(4, 3),
        models=[""] * 4,
        candidate_counts=np.array([3, 1, 1, 0]),
        recent_items=np.zeros((4, 2), np.int32),
        item_ids=ItemIdTable(ids[:3]),
        extra_item_ids=ids[3:],
    )
    session_ids, time = ["\1\2\n", *ids[:3]], datetime(2027, 1, 1, tzinfo=UTC)
    templates = [
        Recommendation("0", each, None, None, "next", 1, ITEMS_PLACEHOLDER, SCORES_PLACEHOLDER, "gru", None, time)
        for each in session_ids
    ]
    records = [msgspec.json.decode(value, type=Recommendation) for value in serialize_records(templates, ranked)]
    item_ids, rounded_scores = [record.items for record in records], [record.scores for record in records]
    assert [(record.session_id, record.timestamp) for record in records] == [(each, time) for each in session_ids]
    assert item_ids == [[ids[2], ids[4], ids[1]], [ids[1]], [], [ids[3], ids[0]]]
    assert rounded_scores[3] == scores[9:11]
    assert (item_ids, rounded_scores) == serialize_lists(ranked)
