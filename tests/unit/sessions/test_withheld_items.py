"""Which items a set of entries withholds, and which changes it asks to store."""

import random

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.sessions import withheld_items
from nextpick.sessions.withheld_items import WithheldItems, WithholdingEntry, get_withholding_durations, list_reasons

COOLDOWN, PROFILE_TIMEOUT = 100, 1000
DURATIONS = get_withholding_durations(Settings(purchase_cooldown=COOLDOWN, profile_timeout=PROFILE_TIMEOUT))


def add_event(items, event_type, timestamp, rating=None, item_id="a", user_id="u"):
    for reason in list_reasons(Settings().create_event_types(negative_below=3), event_type, rating):
        items.add_entry(WithholdingEntry(user_id, item_id, reason, timestamp), timestamp)


@pytest.mark.parametrize(("event_type", "duration"), [("transaction", COOLDOWN), ("dislike", PROFILE_TIMEOUT)])
def test_item_is_withheld_for_its_duration_in_any_order_of_lookups(event_type, duration):
    add_event(items := WithheldItems(DURATIONS), event_type, 10)
    actual = [items.find_item_ids("u", now) for now in (11, 10 + duration, 9 + duration, 10 + duration)]
    assert actual == [("a",), (), ("a",), ()]


@pytest.mark.parametrize(
    ("events", "is_withheld"),
    [
        ([("view", None), ("cart", None), ("impression", 1)], False),
        ([("dislike", None), ("view", None)], True),
        ([("remove_from_cart", None), ("add_to_cart", None)], False),
        ([("remove_from_cart", None), ("add_to_cart", None), ("remove_from_cart", None)], True),
        ([("dislike", None), ("purchase", None)], False),
        ([("purchase", None), ("refund", None)], True),
        ([("view", 1), ("cart", None)], True),
        ([("view", 1), ("view", 5)], False),
    ],
)
def test_later_feedback_cancels_negative_event(events, is_withheld):
    items = WithheldItems(DURATIONS)
    for timestamp, (event_type, rating) in enumerate(events):
        add_event(items, event_type, timestamp, rating)
    assert items.find_item_ids("u", 2 * COOLDOWN) == (("a",) if is_withheld else ())


def test_purchase_updates_cached_result():
    add_event(items := WithheldItems(DURATIONS), "dislike", 0, item_id="disliked")
    assert items.find_item_ids("u", 1) == ("disliked",)
    add_event(items, "purchase", 2)
    assert [items.find_item_ids("u", now) for now in (3, 2 + COOLDOWN)] == [("disliked", "a"), ("disliked",)]


def test_positive_event_without_negative_event_is_not_stored():
    add_event(items := WithheldItems(DURATIONS), "cart", 1, rating=5)
    assert (items.drain_changes(), items.list_user_ids()) == ({}, [])


@pytest.mark.parametrize(
    ("settings", "is_stored"),
    [
        (Settings(purchase_cooldown=0), False),
        (Settings(exclude="none"), False),
        (Settings(exclude="none", feeds={"mine": Feed(("gru",), exclude="current")}), True),
    ],
)
def test_purchase_is_stored_only_if_a_feed_withholds_it(settings, is_stored):
    add_event(items := WithheldItems(get_withholding_durations(settings)), "purchase", 1)
    assert bool(items.drain_changes()) == is_stored


def test_expiry_deletes_entry_by_arrival_time():
    items, entry = WithheldItems(DURATIONS), WithholdingEntry("u", "a", "purchase", 1)
    items.restore_entry(entry, 500)
    items.delete_expired_entries(["u"], 500 + COOLDOWN)
    assert items.drain_changes() == {}
    items.delete_expired_entries(["u"], 501 + COOLDOWN)
    assert (items.drain_changes(), items.list_user_ids()) == ({entry: None}, [])


def test_erasure_deletes_earlier_entries_and_keeps_later_ones():
    cutoffs = {}
    items = WithheldItems(DURATIONS, lambda user_id: cutoffs.get(user_id, -1))
    items.replace_imported_entries([(WithholdingEntry("u", "imported", "purchase", 1), 1)])
    items.restore_entry(earlier := WithholdingEntry("u", "earlier", "purchase", 2), 2)
    items.restore_entry(WithholdingEntry("u", "later", "purchase", 4), 4)
    cutoffs["u"] = 3
    items.delete_erased_entries()
    assert (items.find_item_ids("u", 5), items.drain_changes()) == (("later",), {earlier: None})


def test_stored_tombstone_is_not_written_again():
    items, entry = WithheldItems(DURATIONS, lambda user_id: 3), WithholdingEntry("u", "a", "purchase", 2)
    items.restore_entry(entry, 2)
    items.restore_entry(entry, None)
    assert items.drain_changes() == {}


@pytest.mark.parametrize("seed", range(20))
def test_workers_and_compacted_topic_converge_on_newest_entries(seed, monkeypatch):
    monkeypatch.setattr(withheld_items, "MAX_ENTRIES_PER_USER", 5)
    rng, topic = random.Random(seed), []
    positions = {WithheldItems(DURATIONS): 0 for _ in range(3)}
    entries = [WithholdingEntry("u", f"item-{rng.randrange(8)}", "purchase", timestamp) for timestamp in range(12)]

    def read_topic(worker):
        for change in topic[positions[worker] :]:
            worker.restore_entry(*change)
        positions[worker] = len(topic)
        topic.extend(worker.drain_changes().items())

    for entry in rng.sample(entries * 2, 2 * len(entries)):  # each is replayed, on any worker
        (worker := rng.choice(list(positions))).add_entry(entry, entry.timestamp)
        topic.extend(worker.drain_changes().items())
        if rng.random() < 0.3:
            read_topic(rng.choice(list(positions)))
    while min(positions.values()) < len(topic):
        read_topic(min(positions, key=positions.get))
    expected = {entry: entry.timestamp for entry in entries[-5:]}
    assert [dict(worker.list_entries()) for worker in positions] == [expected] * 3
    assert {entry: time for entry, time in dict(topic).items() if time is not None} == expected


@pytest.mark.parametrize("seed", range(10))
def test_packing_users_changes_no_result(seed):
    def run_operations(max_unpacked_users):
        rng, cutoffs, item_ids, topic = random.Random(seed), {}, [], {}
        items = WithheldItems(DURATIONS, lambda user_id: cutoffs.get(user_id, -1), max_unpacked_users)
        for now in range(1, 300):
            user_id, fraction = rng.choice("uvwxyz"), rng.random()
            entry = WithholdingEntry(user_id, rng.choice("abcd"), rng.choice(list(DURATIONS)), now)
            if fraction < 0.05:
                cutoffs[user_id] = now
                items.delete_erased_entries()
                list(items.scan_packed_users())
            elif fraction < 0.1:
                items.delete_expired_entries(items.list_user_ids(), now + COOLDOWN - 50)
            elif fraction < 0.15:
                items.replace_imported_entries([(entry, now)])
            else:
                items.add_entry(entry, now)
            topic |= items.drain_changes()
            item_ids.append(set(items.find_item_ids(rng.choice("uvwxyz"), now)))
        return item_ids, topic, dict(items.list_entries())

    assert run_operations(max_unpacked_users=2) == run_operations(max_unpacked_users=100)


def test_erasure_applies_to_packed_user_before_scan():
    cutoffs = {}
    items = WithheldItems(DURATIONS, lambda user_id: cutoffs.get(user_id, -1), max_unpacked_users=1)
    for user_id in "uv":
        items.restore_entry(WithholdingEntry(user_id, "a", "purchase", 1), 1)
    cutoffs["u"] = 3
    items.delete_erased_entries()
    assert (items.find_item_ids("u", 5), items.find_item_ids("v", 5)) == ((), ("a",))
