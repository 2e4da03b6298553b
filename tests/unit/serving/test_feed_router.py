from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.releases.rollouts import CanaryConfig
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders.sequence import MAX_REBUILDS
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.serialization import serialize_lists
from nextpick.sessions.session import Session
from tests.support.serving import StreamHarness, recommend_from_scratch
from tests.support.synthetic_events import ITEM_COUNT, START_TIME, make_interaction


def test_feed_without_release_recommends_trending_items():
    record = StreamHarness().send_views(("a", 1), ("b", 2), ("c", 2), ("d", 3))[-1]
    assert (record.items, record.model, record.release) == (["item-2", "item-1"], "popular", None)
    assert record.scores == [0.5, 0.25]


def test_unknown_item_does_not_reset_session(ascending_release):
    first, known, *unknown = StreamHarness(ascending_release).send_views(("s", "new"), ("s", 4), *[("s", "new")] * 12)
    assert (first.model, first.release, len(first.items)) == ("popular", ascending_release.manifest.id, 20)
    assert known.items[0] == "item-5"
    assert "item-5" in unknown[-1].items[:2]
    assert (unknown[-1].model, unknown[-1].session_length) == ("gru+carnn", 14)


@pytest.mark.parametrize(("exclude", "excluded"), [("none", []), ("current", [3]), ("seen", [1, 2, 3])])
def test_list_longer_than_catalogue_holds_every_item_that_is_not_excluded(ascending_release, exclude, excluded):
    record = StreamHarness(ascending_release, exclude=exclude, count=100).send_views(("s", 1), ("s", 2), ("s", 3))[-1]
    assert sorted(record.items) == sorted(f"item-{n}" for n in range(ITEM_COUNT) if n not in excluded)
    assert record.scores == sorted(record.scores, reverse=True) and len(record.scores) == len(record.items)


@given(st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 75)), min_size=1, max_size=30), max_size=8))
def test_incremental_scores_equal_stateless_scores_across_batches_and_swaps(
    ascending_release, descending_release, batches
):
    harness = StreamHarness(ascending_release, explore=0)
    releases = [harness.live, harness.load_release(descending_release)]
    pipelines = {release: build_pipeline(release, harness.settings) for release in releases}
    sessions = defaultdict(Session)
    for batch_index, batch in enumerate(batches):
        harness.install_releases(release := releases[batch_index // 2 % 2])
        records = harness.send_views(*((session_id, item, batch_index * 7) for session_id, item in batch))
        for (session_id, item), record in zip(batch, records, strict=True):
            session = sessions[session_id]
            session.add_interaction(make_interaction(f"item-{item}", START_TIME + batch_index * 7))
            expected = pipelines[release].recommend_batch([RecommendationQuery(session.get_interactions())], 20)
            assert (record.release, record.session_length) == (release.id, session.length)
            assert record.model == expected.models[0]
            assert record.model == "popular" or record.scores == pytest.approx(
                serialize_lists(expected).scores[0], abs=2e-4
            )


def test_flood_of_late_events_leaves_correct_hidden_state(ascending_release):
    harness = StreamHarness(ascending_release, exclude="none")
    records = harness.send_views(*(("s", n % ITEM_COUNT, -n) for n in range(MAX_REBUILDS + 20)))
    records += harness.send_views(("s", 7, 1))
    interactions = harness.sessions["s"].get_interactions()
    assert records[-2].items == recommend_from_scratch(ascending_release, interactions[:-1], exclude="none")
    assert records[-1].items == recommend_from_scratch(ascending_release, interactions, exclude="none")


def test_reused_cache_row_carries_no_state(ascending_release):
    harness = StreamHarness(ascending_release)
    harness.send_views(("old", 40), ("old", 41))
    harness.router.evict_cache_entry(harness.sessions["old"])
    expected = recommend_from_scratch(ascending_release, [make_interaction("item-3", START_TIME)])
    assert harness.send_views(("new", 3))[0].items == expected
    assert harness.sessions["new"].cache_row == harness.sessions["old"].cache_row


@pytest.fixture
def canary_run(ascending_release, descending_release):
    """A harness whose canary went from 30% to 90%, and each session's release before and after that."""
    harness = StreamHarness(ascending_release, count=1)
    harness.send_views(*((f"old{n}", 10) for n in range(100)))
    canary, release_ids = harness.load_release(descending_release), []
    session_ids = [f"new{n}" for n in range(1000)] + [f"old{n}" for n in range(100)]
    for percent, item in (30, 11), (90, 12):
        harness.install_releases(harness.live, canary, canary_config=CanaryConfig(7, percent, 0))
        release_ids.append([record.release for record in harness.send_views(*((s, item) for s in session_ids))])
    return harness, *release_ids


def test_canary_gets_sticky_fraction_of_new_sessions(canary_run, descending_release):
    _, before, after = canary_run
    assert after == before
    assert 250 < before.count(descending_release.manifest.id) < 350
    assert descending_release.manifest.id not in before[1000:]


def test_online_metrics_are_counted_by_variant(canary_run, descending_release):
    harness, release_ids, _ = canary_run
    canary_count = release_ids.count(descending_release.manifest.id)
    counts = {
        each.role: (each.session_count, each.case_count, each.hit_count) for each in harness.router.drain_metrics()
    }
    assert counts == {
        "canary": (canary_count, canary_count, 0),
        "control": (1000 - canary_count,) * 3,
        "live": (100, 200, 200),
    }
    assert harness.router.drain_metrics() == []


def test_shadow_is_scored_when_idle_and_never_sent(ascending_release, descending_release):
    harness = StreamHarness(descending_release, count=1, shadow_percent=100)
    harness.install_releases(harness.live, shadow=harness.load_release(ascending_release))
    records = harness.send_views(("s", 1), ("s", 2), ("s", 3))
    assert {record.release for record in records} == {descending_release.manifest.id}
    assert harness.router.shadow.score_pending_cases(is_idle=True) == 0
    harness.send_views(("s", 4))
    assert harness.router.shadow.score_pending_cases(is_idle=False) == 1
    counts = {each.role: (each.release_id, each.case_count, each.hit_count) for each in harness.router.drain_metrics()}
    assert counts == {"live": (descending_release.manifest.id, 3, 0), "shadow": (ascending_release.manifest.id, 2, 2)}


@given(st.lists(st.integers(0, 75), min_size=1, max_size=45), st.lists(st.integers(0, 75), max_size=3))
def test_snapshot_gives_scores_of_whole_session(ascending_release, items, added_items):
    harness = StreamHarness(ascending_release)
    harness.send_views(*(("s", item, seconds) for seconds, item in enumerate([1, *items])))
    session, [variant] = harness.sessions["s"], harness.router.variants
    interactions = [
        *session.get_interactions(),
        *(make_interaction(f"item-{n}", START_TIME + 500) for n in added_items),
    ]
    snapshot = variant.take_snapshot(session, session)
    queries = [RecommendationQuery(interactions), RecommendationQuery(interactions, snapshot=snapshot)]
    whole, resumed = serialize_lists(variant.pipeline.recommend_batch(queries, 20)).scores
    assert snapshot and resumed == pytest.approx(whole, abs=2e-4)
