"""Training rounds of the feed `bought_together`."""

import pytest

from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.serving.batches import RecommendationQuery
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.training.results import Rejected, Released, Skipped
from nextpick.training.round import run_training_round
from tests.support.serving import load_pipeline, recommend_item_ids
from tests.support.synthetic_events import START_TIME, build_event_frame, generate_ring_events, make_training_job
from tests.support.synthetic_orders import FEED, generate_order_events, generate_order_rows


@pytest.fixture
def store(tmp_path):
    return ObjectStore(str(tmp_path))


def run_round(store, events, **options):
    (history := History(store)).refresh()
    history.commit_events(events)
    job = make_training_job([], FEED, gate_sessions=30, **options)
    return run_training_round(job, RolloutLog(store, FEED), history)


def recommend_for_cart(store, result, item_id):
    pipeline = load_pipeline(load_release(store, FEED, result.release_id))
    return recommend_item_ids(pipeline, [RecommendationQuery([], cart=[item_id])], 2)[0]


def test_gate_scores_baskets(store):
    result = run_round(store, generate_order_events())
    metrics = load_release(store, FEED, result.release_id).manifest.metrics
    assert isinstance(result, Released)
    assert metrics["recall@20"] == 1 and metrics["mrr@20"] > 2 * metrics["popular_mrr@20"]


def test_gate_rejects_a_candidate_that_is_worse_on_baskets(store):
    run_round(store, generate_order_events())
    misleading = generate_order_rows(2000, START_TIME - 100_000, case_offset=1)
    newest = generate_order_rows(100, START_TIME + 100_000)
    assert isinstance(run_round(store, build_event_frame([*misleading, *newest])), Rejected)


def test_round_waits_for_enough_new_orders(store):
    run_round(store, generate_order_events())
    result = run_round(store, generate_order_events(order_count=5, start_time=START_TIME + 100_000))
    assert isinstance(result, Skipped) and result.reason.startswith("5 orders of two or more items")


def test_log_without_orders_is_skipped(store):
    result = run_round(store, generate_ring_events(1))
    assert isinstance(result, Skipped) and result.has_insufficient_data
    assert result.reason.startswith("bought_together needs an order of two or more items")


def test_order_at_the_end_of_a_long_session_is_learned(store):
    events = [("item-phone0", "view")] * 300 + [("tent", "purchase"), ("pegs", "purchase")]
    rows = [
        {"session_id": "long", "item_id": item_id, "event_type": event_type, "timestamp": START_TIME - 1000 + index}
        for index, (item_id, event_type) in enumerate(events)
    ]
    result = run_round(store, build_event_frame([*rows, *generate_order_rows()]))
    assert recommend_for_cart(store, result, "tent")[0] == "pegs"


def test_variant_without_orders_gets_the_accessories_of_its_group(store):
    items = {item_id: {"item_id": item_id, "group_id": "phone"} for item_id in ("item-phone0", "red-phone0")}
    result = run_round(store, generate_order_events(), side_features=SideFeatures(items))
    assert {*recommend_for_cart(store, result, "red-phone0")} == {"item-case0", "item-charger0"}
