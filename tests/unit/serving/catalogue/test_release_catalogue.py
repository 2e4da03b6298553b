"""The item metadata of a release applies to that release only, beneath the items topic."""

import msgspec
import pytest

from nextpick.config.rules import Rules
from nextpick.releases.artifacts import ITEM_METADATA, ArtifactBundle, Release
from nextpick.releases.rollouts import CanaryConfig
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.request_handling import answer_requests, resolve_request
from nextpick.serving.requests import RecommendationRequest
from nextpick.serving.serialization import serialize_lists
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata, make_interaction

LIVE_METADATA = [build_item_metadata(number) for number in range(ITEM_COUNT)]
CANDIDATE_METADATA = [
    build_item_metadata(4, available=False),
    build_item_metadata(5, price=500.0, brand="b1"),
    build_item_metadata(6, title="Renamed"),
    {"item_id": "candidate-only", "title": "Fresh for shelf0", "categories": ["c0"], "price": 1.0},
]


def load_with_metadata(harness, release, metadata):
    files = ArtifactBundle(release.files | {ITEM_METADATA: msgspec.json.encode(metadata)})
    return harness.load_release(Release(release.manifest, files))


def install_live_release(release, metadata):
    harness = StreamHarness(explore=0.2)
    harness.live = load_with_metadata(harness, release, metadata)
    harness.install_releases(harness.live)
    return harness


def get_live_lists(harness):
    harness.match_new_items()
    rule_sets = {}, {"where": {"price": {"max": 9}}}, {"at_most": {"brand": 1}}, {"where": {"categories": "c0"}}
    return [harness.request_items(item, count=100, **rules) for item in (3, "unknown") for rules in rule_sets]


@pytest.mark.parametrize("live_metadata", [LIVE_METADATA, []], ids=["with_metadata", "without_metadata"])
@pytest.mark.parametrize("role", ["shadow", "canary"])
def test_candidate_metadata_does_not_change_live_lists(ascending_release, descending_release, role, live_metadata):
    harness = install_live_release(ascending_release, live_metadata)
    expected = get_live_lists(harness)
    candidate = load_with_metadata(harness, descending_release, CANDIDATE_METADATA)
    config = CanaryConfig(1, 50, 0.0) if role == "canary" else None
    harness.install_releases(harness.live, canary_config=config, **{role: candidate})
    assert get_live_lists(harness) == expected
    harness.install_releases(harness.live)
    assert get_live_lists(harness) == expected


def test_rollback_restores_lists(ascending_release, descending_release):
    harness = install_live_release(ascending_release, [])
    expected = get_live_lists(harness)
    harness.install_releases(load_with_metadata(harness, descending_release, CANDIDATE_METADATA))
    assert "item-4" not in harness.request_items(5, count=100)
    harness.install_releases(harness.live)
    assert get_live_lists(harness) == expected


def test_canary_uses_its_own_metadata(ascending_release, descending_release):
    harness = install_live_release(ascending_release, LIVE_METADATA)
    candidate = load_with_metadata(harness, descending_release, CANDIDATE_METADATA)
    harness.install_releases(harness.live, candidate, canary_config=CanaryConfig(1, 50, 0.0))
    rules = msgspec.convert({"where": {"price": {"min": 1}}}, Rules)
    ranked = harness.router.get_pipeline(1).recommend_batch(
        [RecommendationQuery([make_interaction("item-7")])], 20, rules
    )
    [items] = serialize_lists(ranked).items
    assert sorted(items) == ["candidate-only", "item-5", "item-6"]


def test_explanation_uses_titles_of_answering_release(ascending_release, descending_release):
    harness = install_live_release(ascending_release, LIVE_METADATA)
    harness.install_releases(harness.live, shadow=load_with_metadata(harness, descending_release, CANDIDATE_METADATA))
    request = resolve_request(RecommendationRequest(item_id="item-5", explain=True), 1800)
    [response] = answer_requests(harness.router.get_pipeline(), [request], 1)
    assert response.titles == [build_item_metadata(6)["title"]]


@pytest.mark.parametrize("topic_first", [True, False])
def test_items_topic_overrides_release_metadata(ascending_release, topic_first):
    harness = StreamHarness()
    metadata = [
        build_item_metadata(4),
        build_item_metadata(5, available=False),
        build_item_metadata(6, available=False),
        build_item_metadata(7),
    ]
    steps = [
        lambda: harness.install_releases(load_with_metadata(harness, ascending_release, metadata)),
        lambda: list(
            map(harness.catalogue.put_item, [build_item_metadata(4, available=False), build_item_metadata(6)])
        ),
    ]
    for step in reversed(steps) if topic_first else steps:
        step()
        harness.request_items(3, where={"price": {"min": 0}})
    assert sorted(harness.request_items(3, where={"price": {"min": 0}})) == ["item-6", "item-7"]


@pytest.mark.parametrize("source", ["topic", "release"])
def test_new_item_is_matched_against_release_metadata(ascending_release, source):
    new_item = {"item_id": "new", "title": "Fresh for shelf3", "categories": ["c3"]}
    harness = install_live_release(ascending_release, LIVE_METADATA + [new_item] * (source == "release"))
    if source == "topic":
        harness.catalogue.put_item(new_item)
    harness.match_new_items()
    assert harness.request_items(32, count=5)[-1] == "new"
    assert 31 <= int(harness.request_items(make_interaction("new"))[0].removeprefix("item-")) <= 40
