import msgspec
import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import ITEM_METADATA, ITEM_VECTORS, ArtifactBundle, Release
from nextpick.serving.catalogue import vector_similarity
from nextpick.serving.catalogue.item_vectors import encode_item_vectors, encode_vector
from nextpick.serving.catalogue.topic_catalogue import trim_metadata
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import ITEM_COUNT


def generate_items(dim=16, offset=0):
    """Return the known items with random vectors, followed by the item "new", which is near item 32."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(ITEM_COUNT, dim)) + offset
    items = [{"item_id": f"item-{number}", "vector": vector.tolist()} for number, vector in enumerate(vectors)]
    return [*items, {"item_id": "new", "vector": (vectors[32] + random.normal(0, 0.1, dim)).tolist()}]


def put_items(harness, items):
    for item in items:
        harness.catalogue.put_item(item)
    harness.match_new_items()


def get_proxy_id(release):
    return release.item_ids.ids[release.index.proxy_item_indices["new"]]


@pytest.mark.parametrize(("dim", "offset"), [(8, 0), (128, 0), (1536, 0), (384, 5)])
def test_new_item_is_recommended_with_its_nearest_known_item(ascending_release, dim, offset):
    harness = StreamHarness(ascending_release, explore=1)
    put_items(harness, generate_items(dim, offset))
    assert get_proxy_id(harness.live) == "item-32"
    assert harness.request_items(32, count=1) == ["new"]


def test_new_item_is_not_recommended_with_dissimilar_items(ascending_release):
    harness = StreamHarness(ascending_release, explore=1)
    put_items(harness, generate_items(128))
    assert [harness.request_items(n, count=1) for n in range(20)] == [[f"item-{n + 1}"] for n in range(20)]


@pytest.mark.parametrize("stored_count", [ITEM_COUNT, ITEM_COUNT + 1], ids=["new_in_topic", "new_in_release"])
def test_vectors_are_read_from_release(ascending_release, stored_count):
    items = generate_items(200)
    stored, files = items[:stored_count][::-1], ArtifactBundle(ascending_release.files)
    files[ITEM_METADATA] = msgspec.json.encode(list(map(trim_metadata, stored)))
    files.write_array(ITEM_VECTORS, encode_item_vectors(stored))
    recommender = Recommender(Release(ascending_release.manifest, files), Settings(explore=1))
    recommender.describe([{"item_id": "item-32", "price": 1}, *items[stored_count:]])
    assert recommender.recommend(["item-32"], count=1).items == ["new"]
    assert get_proxy_id(recommender.pipeline.release) == "item-32"


def test_known_vectors_that_arrive_later_replace_proxies(ascending_release):
    harness, items = StreamHarness(ascending_release), generate_items(offset=1)
    put_items(harness, [*items[:10], items[-1]])
    put_items(harness, items[10:-1])
    assert get_proxy_id(harness.live) == "item-32"


def test_changed_vector_replaces_proxies(ascending_release):
    harness, items = StreamHarness(ascending_release), generate_items()
    put_items(harness, items)
    put_items(harness, [items[7] | {"item_id": "new"}])
    assert get_proxy_id(harness.live) == "item-7"


@pytest.mark.parametrize("vector", [[1.0, 2.0], [0.0] * 16], ids=["other_dimension", "zero"])
def test_incomparable_vector_falls_back_to_text(ascending_release, vector):
    harness, items = StreamHarness(ascending_release), generate_items()
    put_items(
        harness, [*items[:-1], items[9] | {"title": "kettle"}, {"item_id": "new", "title": "kettle", "vector": vector}]
    )
    assert get_proxy_id(harness.live) == "item-9"


def test_search_scans_one_batch_per_call(ascending_release, monkeypatch):
    monkeypatch.setattr(vector_similarity, "SCAN_BATCH_SIZE", ITEM_COUNT // 3)
    harness = StreamHarness(ascending_release)
    for item in generate_items():
        harness.catalogue.put_item(item)
    assert [harness.router.get_pipeline().cold_start.match_pending_items() for _ in range(3)] == [True, True, False]
    assert get_proxy_id(harness.live) == "item-32"


def test_encoding_is_stable_for_stored_releases():
    assert encode_vector(range(300))["codes"][:6].tolist() == [-46, -22, -7, 60, 77, -70]
