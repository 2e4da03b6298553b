"""Explanations of lists that the online ranker has changed."""

import msgspec
import pytest

from nextpick.config.rules import Rules
from nextpick.serving.request_handling import answer_requests, resolve_request
from nextpick.serving.requests import RecommendationRequest
from tests.support.serving import StreamHarness


def explain(harness, item, count, **options):
    resolved = resolve_request(RecommendationRequest(item_id=f"item-{item}", explain=True, **options), 1800)
    return answer_requests(harness.router.get_pipeline(), [resolved], count)[0]


@pytest.fixture(scope="module")
def harness(ascending_release):
    return StreamHarness(ascending_release, count=1).activate_ranker()


def test_item_from_counts_is_explained_by_its_covisits(harness):
    response = explain(harness, 3, count=1)
    assert (response.items, response.from_counts) == (["item-20"], [True])
    [[explanation]] = response.why
    assert (explanation.item_id, explanation.source) == ("item-3", "counts")
    assert 0.9 < explanation.weight < 1


def test_item_of_release_keeps_its_explanation(harness):
    response = explain(harness, 3, count=59)
    rank = response.items.index("item-4")
    assert not response.from_counts[rank]
    assert [(each.item_id, each.source) for each in response.why[rank]] == [("item-3", msgspec.UNSET)]


def test_pinned_item_is_not_from_counts(harness):
    response = explain(harness, 3, count=1, rules=Rules(pins=("item-20",)))
    assert (response.items, response.from_counts) == (["item-20"], [False])


def test_nothing_is_from_counts_while_ranker_is_inactive(ascending_release):
    assert explain(StreamHarness(ascending_release), 3, count=5).from_counts == [False] * 5
