"""Whole releases on the device path, against the CPU path."""

import weakref

import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.releases.artifacts import load_release
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.runtime import CPU
from nextpick.storage.object_store import ObjectStore
from tests.support.devices import DEVICE_ON_CPU
from tests.support.format_1 import FIXTURES, read_fixture
from tests.support.serving import StreamHarness, View
from tests.support.synthetic_events import ITEM_COUNT, START_TIME, make_interaction

SETTINGS = Settings(negative_types="dislike")


def assert_same_recommendations(release, queries):
    pipelines = (build_pipeline(LoadedRelease(release, SETTINGS, each), SETTINGS) for each in (DEVICE_ON_CPU, CPU))
    actual, expected = (pipeline.recommend_batch(queries, 5) for pipeline in pipelines)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    np.testing.assert_array_equal(actual.item_indices[:, 0], expected.item_indices[:, 0])


@pytest.mark.parametrize(("feed", "release_id"), sorted({(c["feed"], c["release"]) for c in read_fixture("expected")}))
def test_release_of_format_1_gives_the_same_lists(feed, release_id):
    release = load_release(ObjectStore(str(FIXTURES / "store")), feed, release_id)
    sessions = [[make_interaction(f"item-{item}") for item in range(start, 2 * start)] for start in range(1, 6)]
    assert_same_recommendations(release, list(map(RecommendationQuery, sessions)))


def test_negative_items_move_the_query(ascending_release):
    session = [make_interaction("item-3"), make_interaction("item-9", START_TIME + 1, event_type="dislike")]
    assert_same_recommendations(ascending_release, [RecommendationQuery(session)])


def test_stream_gives_the_same_lists_while_the_state_table_grows(ascending_release):
    rng, streams = np.random.default_rng(0), [StreamHarness(), StreamHarness()]
    for stream, backend in zip(streams, (DEVICE_ON_CPU, CPU), strict=True):
        stream.install_releases(LoadedRelease(ascending_release, stream.settings, backend))
    for second in range(1, 12):
        views = [View(f"s{rng.integers(4 * second)}", rng.integers(ITEM_COUNT), second) for _ in range(second)]
        actual, expected = ([record.scores for record in stream.send_views(*views)] for stream in streams)
        np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_encoder_leaves_its_queries_on_the_device(ascending_release):
    release = LoadedRelease(ascending_release, SETTINGS, DEVICE_ON_CPU)
    queries = [RecommendationQuery([make_interaction(f"item-{item}")] * item) for item in (3, 1, 2)]
    batch = release.encode_queries(queries, [{}] * 3, {}, [()] * 3).get_search_batch(0)
    values, rows = batch.device_embeddings
    np.testing.assert_array_equal(values.numpy()[rows], batch.embeddings)


def test_dropped_release_frees_its_tables_without_garbage_collection(ascending_release):
    release = LoadedRelease(ascending_release, SETTINGS, DEVICE_ON_CPU)
    release.warm_up()
    table = weakref.ref(release.ensemble.components[0].retriever.device_embeddings)
    del release
    assert table() is None
