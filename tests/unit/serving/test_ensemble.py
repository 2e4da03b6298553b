from copy import deepcopy

import msgspec
import pytest

from nextpick.serving.batches import RecommendationQuery
from tests.support.serving import load_pipeline, recommend_item_ids
from tests.support.synthetic_events import (
    START_TIME,
    build_event_frame,
    generate_ring_rows,
    make_interaction,
    train_release,
)


@pytest.fixture(scope="module")
def hybrid_release():
    """gru learns the order of the ring. popular favours item-0, so equal weights would rank it above the target."""
    rows = [{"session_id": f"bounce{n}", "item_id": "item-0", "timestamp": START_TIME + 10 * n} for n in range(400)]
    return train_release(build_event_frame([*rows, *generate_ring_rows(1, has_timestamps=True)]), ["popular", "gru"])


def load_with_manifest(release, **changes):
    release = deepcopy(release)
    release.manifest = msgspec.structs.replace(release.manifest, **changes)
    return load_pipeline(release)


def make_query(*items):
    return RecommendationQuery([make_interaction(f"item-{item}") for item in items])


def test_weighted_feed_gives_higher_weight_to_better_model(hybrid_release):
    popular, gru = hybrid_release.manifest.components
    assert gru.weight > popular.weight
    assert recommend_item_ids(load_pipeline(hybrid_release), [make_query(3)], 5)[0][0] == "item-4"


def test_feed_switches_on_session_length(hybrid_release):
    pipeline = load_with_manifest(hybrid_release, combine="switching", switch_at=3)
    queries = [make_query(0), make_query(0, 1, 2)]
    assert pipeline.recommend_batch(queries, 5).models == ["popular", "gru"]
    assert recommend_item_ids(pipeline, queries, 5)[1][0] == "item-3"


def test_feed_switches_on_known_item(hybrid_release):
    pipeline = load_with_manifest(hybrid_release, combine="switching", switch_on="known_item")
    assert pipeline.recommend_batch([make_query(2, "new"), make_query(2, 3)], 5).models == ["popular", "gru"]


def test_cascade_orders_by_its_second_model(hybrid_release):
    def recommend_with(**changes):
        return recommend_item_ids(load_with_manifest(hybrid_release, **changes), [make_query(3)], 5)[0]

    popular, gru = hybrid_release.manifest.components
    assert recommend_with(combine="cascade")[0] == "item-4"
    assert recommend_with(combine="cascade", components=[gru, popular]) == recommend_with(components=[popular])
