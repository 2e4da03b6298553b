"""Training on variants. Product n is followed by product n + 1, and has the items n, n + 100 and n + 200."""

import random

import pytest

from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import load_release
from nextpick.storage.history import History
from nextpick.training.item_groups import restore_withdrawn_groups
from nextpick.training.round import run_training_round
from tests.support.catalogue_serving import request_numbers
from tests.support.releases import save_releases
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import (
    ITEM_COUNT,
    START_TIME,
    build_event_frame,
    generate_ring_events,
    generate_ring_rows,
    make_training_job,
    train_release,
)

ITEMS = {
    f"item-{product + offset}": {"item_id": f"item-{product + offset}", "group_id": f"product-{product}"}
    for product in range(ITEM_COUNT)
    for offset in (0, 100, 200)
}


@pytest.fixture(scope="module")
def release():
    """Variant n + 100 has most events, and n + 200 has none."""
    rng, rows = random.Random(0), list(generate_ring_rows(1, session_count=800))
    for row in rows:
        row["item_id"] = f"item-{int(row['item_id'].removeprefix('item-')) + 100 * (rng.random() < 0.8)}"
    return train_release(build_event_frame(rows), ["itemknn"], side_features=SideFeatures(ITEMS))


@pytest.fixture
def harness(release):
    return StreamHarness(release)


def test_vocabulary_has_one_item_for_each_group(harness):
    assert len(harness.live.index.vocabulary.items) == ITEM_COUNT


def test_all_variants_get_same_list_of_most_popular_variants(harness):
    numbers = request_numbers(harness, 3, count=20)
    assert 104 in numbers[:2] and len(numbers) == 20 and set(numbers) <= set(range(100, 160)) - {103}
    assert request_numbers(harness, 103, count=20) == request_numbers(harness, 203, count=20) == numbers


def test_next_most_popular_variant_stands_in(harness):
    rank = request_numbers(harness, 3).index(104)
    for withdrawn, expected in (104, 4), (4, 204):
        harness.catalogue.withdraw_item(f"item-{withdrawn}")
        assert request_numbers(harness, 3)[rank] == expected


def test_variants_are_not_cold_start_items(harness):
    harness.match_new_items()
    assert not harness.router.get_pipeline().cold_start.has_items


def test_withdrawn_variant_stays_in_group_for_next_training(release):
    items = {item_id: item for item_id, item in ITEMS.items() if item_id != "item-104"}
    job = restore_withdrawn_groups(make_training_job(side_features=SideFeatures(items)), release)
    assert job.side_features.items["item-104"] == ITEMS["item-104"] | {"available": False}


def test_warm_start_merges_groups_that_live_release_lacks(tmp_path, ascending_release):
    rollout_log = save_releases(tmp_path, ascending_release)
    history = History(rollout_log.store)
    history.commit_events(generate_ring_events(1, has_timestamps=True, start_time=START_TIME + 100_000))
    items = {f"item-{number}": {"item_id": f"item-{number}", "group_id": number % 30} for number in range(ITEM_COUNT)}
    result = run_training_round(make_training_job(side_features=SideFeatures(items)), rollout_log, history)
    harness = StreamHarness(load_release(rollout_log.store, "next", result.release_id))
    numbers = request_numbers(harness, 3)
    assert harness.live.manifest.parent_id and numbers[0] in (4, 34) and request_numbers(harness, 33) == numbers
