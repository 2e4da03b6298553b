"""Ids that occur in events, but in neither the catalogue nor the release."""

import pytest

from tests.support.serving import StreamHarness


def view_after_item(harness, item, session_count=3):
    harness.send_views(*((f"{item}-{n}", each) for n in range(session_count) for each in (20, item)))


def is_recommended(harness, item):
    return f"item-{item}" in harness.request_items(20, count=100)


@pytest.fixture
def harness(ascending_release):
    return StreamHarness(ascending_release).activate_ranker()


@pytest.mark.parametrize("has_ranker", [True, False])
@pytest.mark.parametrize(("session_count", "expected"), [(2, False), (3, True)])
def test_unknown_id_needs_three_sessions(ascending_release, has_ranker, session_count, expected):
    harness = StreamHarness(ascending_release).activate_ranker() if has_ranker else StreamHarness(ascending_release)
    harness.send_views(*[("fresh-0", 20), ("fresh-0", "fresh")] * 10)
    view_after_item(harness, "fresh", session_count)
    assert is_recommended(harness, "fresh") == expected


def test_unknown_id_is_recommended_after_the_item_that_it_follows(harness):
    view_after_item(harness, "fresh", 10)
    assert "item-fresh" in harness.request_items(20, count=2)


def test_unknown_id_is_not_recommended_through_counts(harness):
    view_after_item(harness.describe_all_items(), "junk")
    assert not is_recommended(harness, "junk")


@pytest.mark.parametrize("has_release", [True, False])
def test_unknown_id_is_not_recommended_through_backfill(ascending_release, has_release):
    harness = StreamHarness(ascending_release if has_release else None).describe_all_items()
    harness.send_views(("a", "junk"))
    item_ids = harness.request_items("other", count=100)
    assert "item-junk" not in item_ids and len(item_ids) == 60


def test_unlisted_item_of_release_is_recommended_through_backfill(ascending_release):
    harness = StreamHarness(ascending_release)
    harness.catalogue.put_item({"item_id": "item-1"})
    harness.send_views(("a", 7))
    assert harness.request_items("other")[0] == "item-7"


def test_first_catalogue_record_removes_unknown_id(harness):
    view_after_item(harness, "junk")
    assert is_recommended(harness, "junk")
    harness.catalogue.put_item({"item_id": "item-1"})
    assert not is_recommended(harness, "junk")


def test_withdrawals_alone_are_not_a_catalogue():
    harness = StreamHarness()
    harness.catalogue.withdraw_item("item-1")
    harness.send_views(("a", 1), ("a", 2))
    assert harness.request_items("other") == ["item-2"]


def test_withdrawal_removes_item_that_was_counted_without_a_row(harness):
    view_after_item(harness, "fresh")
    assert is_recommended(harness, "fresh")
    harness.catalogue.withdraw_item("item-fresh")
    assert not is_recommended(harness, "fresh")


def test_id_that_is_listed_after_its_events_uses_their_counts(harness):
    view_after_item(harness.describe_all_items(), "fresh", 10)
    harness.catalogue.put_item({"item_id": "item-fresh"})
    assert "item-fresh" in harness.request_items(20, count=2)


def test_unknown_ids_take_no_catalogue_rows_and_no_proxies(harness):
    for number in range(50):
        view_after_item(harness, f"junk-{number}")
    assert not harness.catalogue.rows and not harness.live.index.proxy_item_indices
