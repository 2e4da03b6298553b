import polars as pl
import pytest

from nextpick.data.item_groups import add_distinct_items, count_variant_sessions, merge_variants, select_representatives
from nextpick.records.item_groups import GroupMember, get_group_id

ITEMS = {"s": {"group_id": "shirt"}, "m": {"group_id": "shirt"}, "l": {"group_id": "shirt"}, "hat": {}}
SESSIONS = pl.DataFrame({"session": [0, 0, 0, 1, 1, 2], "item_id": ["s", "s", "s", "m", "hat", "m"]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [("a", "a"), (0, "0"), (7.0, "7"), ("N/A", None), ("null", None), (["a"], None), (True, None)],
)
def test_group_id_is_a_string_or_absent(value, expected):
    assert get_group_id({"group_id": value}) == expected


def test_variant_in_most_sessions_represents_its_group():
    merged = merge_variants(SESSIONS, select_representatives(SESSIONS, ITEMS))
    assert merged["item_id"].to_list() == ["m", "m", "m", "m", "hat", "m"]


def test_representative_of_live_release_stays():
    assert select_representatives(SESSIONS, ITEMS, [("l", 0), ("hat", 9)]) == dict.fromkeys("sml", "l")


def test_sessions_are_counted_for_each_variant_after_repeated_merges():
    merged = merge_variants(merge_variants(SESSIONS, dict.fromkeys("sml", "m")), dict.fromkeys("sml", "l"))
    expected = {"s": GroupMember("shirt", 1), "m": GroupMember("shirt", 2), "l": GroupMember("shirt", 0)}
    assert count_variant_sessions(merged, ITEMS) == expected


def test_catalogue_adds_one_item_of_each_new_group():
    items = ITEMS | {"red": {"group_id": "scarf"}, "blue": {"group_id": "scarf"}}
    assert add_distinct_items(["m", "sock"], items) == ["m", "sock", "hat", "red"]
