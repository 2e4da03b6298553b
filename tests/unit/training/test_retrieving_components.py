from copy import deepcopy

import msgspec
import numpy as np
import pytest

from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.data.sequences import sessionize
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.releases import artifacts
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.retrieval.embedding_retriever import EmbeddingRetriever
from nextpick.training.ensemble_weights import select_retrieving_components
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import generate_taste_events, get_taste, make_interaction


@pytest.fixture
def large_catalogue(monkeypatch):
    """Scale the limits down, so that the catalogue is large and 20 candidates are a small part of it."""
    monkeypatch.setattr("nextpick.training.ensemble_weights.SMALL_CATALOGUE_SIZE", 10)
    monkeypatch.setattr("nextpick.serving.ensemble.MIN_CANDIDATE_COUNT", 20)
    monkeypatch.setattr("nextpick.serving.ensemble.SHARED_CANDIDATE_FACTOR", 1)


def select_for_release(release):
    cases = build_next_item_cases(sessionize(generate_taste_events(seed=1), 1800))
    return select_retrieving_components(LoadedRelease(release, Settings()), [0.9, 0.1], cases, Settings())


def test_every_component_retrieves_from_a_small_catalogue(for_you_release):
    assert select_for_release(for_you_release) == [True, True]


def test_embedding_search_is_omitted_if_neighbours_suffice(for_you_release, large_catalogue):
    assert select_for_release(for_you_release) == [False, True]


def test_embedding_search_is_kept_if_neighbours_miss_the_targets(for_you_release, large_catalogue):
    release, path = deepcopy(for_you_release), f"itemknn/{artifacts.NEIGHBOURS}"
    release.files.write_array(path, np.zeros_like(release.files.read_array(path)))
    assert select_for_release(release) == [True, True]


@pytest.mark.parametrize(
    ("brands", "count", "search_count"), [(["b0", "b1"], 100, 0), (["b0", "b1"], 101, 1), (["b0"], 3, 1)]
)
def test_scoring_component_searches_only_for_a_selective_filter_or_a_long_list(
    for_you_release, monkeypatch, brands, count, search_count
):
    release, searches, retrieve = deepcopy(for_you_release), [], EmbeddingRetriever.retrieve_candidates
    release.manifest.components[0].retrieves = False
    pipeline = StreamHarness(release, "for_you").describe_all_items().router.get_pipeline()
    monkeypatch.setattr(
        EmbeddingRetriever, "retrieve_candidates", lambda *each: searches.append(each) or retrieve(*each)
    )
    query = RecommendationQuery([make_interaction("item-22"), make_interaction("item-25")])
    ranked = pipeline.recommend_batch([query], count, msgspec.convert({"where": {"brand": brands}}, Rules))
    assert len(searches) == search_count
    assert list(map(get_taste, ranked.item_ids.ids[ranked.item_indices[0, :3]])) == [2, 2, 2]
