import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.errors import UsageError
from nextpick.records.item_updates import TOMBSTONE, ItemUpdates, RemovalLimitError
from nextpick.records.metadata import MAX_FIELDS

SOLD_OUT = {"item_id": "a", "title": "Mug", "price": 24.0, "available": False}
FIELDS = st.dictionaries(
    st.sampled_from(["brand", "eco", "sizes"]),
    st.recursive(st.none() | st.booleans() | st.integers(0, 2), lambda values: st.dictionaries(st.just("k"), values)),
)


def compute_value(stored, *patches, **options):
    """Return the new value of the item `a`, whose stored record is a dict, bytes or None."""
    updates = ItemUpdates(**options)
    for patch in patches:
        updates.add_item({"item_id": "a"} | patch)
    return updates.compute_value(b"a", json.dumps(stored).encode() if isinstance(stored, dict) else stored)


def compute_item(stored, *patches, **options):
    return json.loads(compute_value(stored, *patches, **options))


def test_merge_keeps_other_fields():
    assert compute_item(SOLD_OUT, {"price": "19.00"}) == SOLD_OUT | {"price": 19}


def test_replace_drops_other_fields():
    assert compute_item(SOLD_OUT, {"price": 19, "brand": None}, replace=True) == {"item_id": "a", "price": 19}


def test_updates_of_one_item_apply_in_order():
    assert compute_item(None, {"price": 1, "brand": "x"}, {"price": 2}) == {"item_id": "a", "price": 2, "brand": "x"}


@pytest.mark.parametrize("empty_value", [None, ""])
def test_empty_value_clears_field(empty_value):
    assert "title" not in compute_item(SOLD_OUT, {"title": empty_value})


def test_null_does_not_clear_availability():
    assert compute_item(SOLD_OUT, {"price": 19, "available": None})["available"] is False


def test_market_price_keeps_market_availability():
    item = compute_item({"markets": {"de": {"available": False, "price": 10}}}, {"markets": {"de": {"price": 9}}})
    assert item["markets"] == {"de": {"available": False, "price": 9}}


def test_name_in_another_letter_case_replaces_field():
    assert compute_item({"Brand": "x"}, {"brand": "y"}) == {"item_id": "a", "brand": "y"}


def test_boolean_differs_from_equal_number():
    assert compute_item({"eco": 1}, {"eco": True})["eco"] is True


@pytest.mark.parametrize("replace", [False, True])
def test_equivalent_record_is_not_rewritten(replace):
    stored_value = b'{"title": "Mug", "price": 24}'
    assert compute_value(stored_value, {"price": "24.0", "title": "Mug"}, replace=replace) == stored_value


@pytest.mark.parametrize("patch", [{"price": 19}, {"price": 19, "title": "Mug", "available": None}])
def test_merge_skips_withdrawn_item(patch):
    assert compute_value(TOMBSTONE, patch) is None


@pytest.mark.parametrize(
    ("patch", "options"), [({"available": True}, {}), ({"price": 1}, {"replace": True}), ({}, {"snapshot": True})]
)
def test_withdrawn_item_is_restored_explicitly(patch, options):
    assert compute_item(TOMBSTONE, patch, **options) == {"item_id": "a"} | patch


@pytest.mark.parametrize("stored_value", [b'{"available": fal', b"[]", b'{"available": "perhaps"}', b'{"lat": "N/A"}'])
def test_merge_skips_record_that_stays_invalid(stored_value):
    assert compute_value(stored_value, {"price": 19}) is None


def test_merge_that_corrects_invalid_field_keeps_other_fields():
    assert compute_item(SOLD_OUT | {"price": "N/A"}, {"price": 19}) == SOLD_OUT | {"price": 19}


@pytest.mark.parametrize("stored", [{f"f{index}": 1 for index in range(MAX_FIELDS - 1)}, {"text": "x" * 200_000}])
def test_merge_skips_record_that_would_exceed_limit(stored):
    assert compute_value(stored, {"notes": "y" * 100_000}) is None


@given(st.none() | FIELDS, FIELDS, st.booleans())
def test_repeated_update_changes_nothing(stored, patch, replace):
    value = compute_value(stored, patch, replace=replace)
    assert compute_value(value, patch, replace=replace) == value


@given(FIELDS, FIELDS, FIELDS)
def test_one_call_equals_consecutive_calls(stored, first_patch, second_patch):
    expected_item = compute_item(compute_value(stored, first_patch), second_patch)
    item = compute_item(stored, first_patch, second_patch)
    assert drop_nulls(item) == drop_nulls(expected_item)


def drop_nulls(item):
    return {name: value for name, value in item.items() if value is not None}


def test_removal_limit_is_inclusive():
    ItemUpdates().check_removal_count(10, 100)
    with pytest.raises(RemovalLimitError, match=r"11 of the 100 listed items \(11%\)"):
        ItemUpdates().check_removal_count(11, 100)


@pytest.mark.parametrize("max_removed", [-1, 101, float("nan")])
def test_max_removed_must_be_percentage(max_removed):
    with pytest.raises(UsageError, match="max_removed"):
        ItemUpdates(max_removed=max_removed)
