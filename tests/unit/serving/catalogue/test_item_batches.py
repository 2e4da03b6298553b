"""Validating and storing items in batches gives the same result as one at a time."""

from copy import deepcopy
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.records.events import BadEvent
from nextpick.records.metadata import validate_items, validate_metadata
from nextpick.records.partial_items import PARTIAL_HEADER
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.streams.ingest.metadata_topics import CatalogueApplier
from nextpick.streams.kafka.topics import Topics

VALID_VALUES = {
    "available": [True, False, "sold out", 3, None],
    "availability": ["in stock", "out of stock", "unknown"],
    "item_group_id": ["g", 7],
    "price": [0.0, 2.5, 3, "$4", ""],
    "Price": ["5", "n/a"],
    "title": ["a", 1],
    "text": ["short", "long " * 200],
    "tags": [[], ["x", "y"], ["x", 1], "x|z"],
    "vector": [[], [1.0, 2], "3|4"],
    "size": [1, [1, 2], "2|3", ["x"], [True], None],
    "markets": [{"de": {"available": False, "price": "9"}}, "everywhere"],
    "markets.fr.price": ["1,5"],
}
INVALID_VALUES = {
    "item_id": [None, "", 1.5, "x" * 3000],
    "price": [float("inf"), float("nan"), "free", True],
    "available": ["maybe"],
    "tags": [[None], [["x"]]],
    "markets": [{"de": 1}],
}
ITEM_IDS = st.sampled_from([*"abcdefghijklmnopqrst", 1])
FILTERS = [
    msgspec.convert({"where": where}, Rules).where
    for where in ({"price": {"min": 3}}, {"tags": "x"}, {"size": {"min": 2}}, {"size": [1, "x"]})
]


@st.composite
def draw_items(draw, max_size=6, min_size=0):
    """The items share a few fields, so that a column often has one type."""
    names = draw(st.sets(st.sampled_from(list(VALID_VALUES)), max_size=4))
    fields = {name: st.sampled_from(VALID_VALUES[name]) for name in sorted(names)}
    items = st.fixed_dictionaries({"item_id": ITEM_IDS}, optional=fields)
    return deepcopy(draw(st.lists(items, min_size=min_size, max_size=max_size)))


def read_state(catalogue):
    masks = [
        catalogue.attributes.compute_eligible_mask([where], market).tolist()
        for where in ({}, *FILTERS)
        for market in (None, "de", "fr")
    ]
    vectors = {row: each.tobytes() for row, each in enumerate(catalogue.vectors) if each["dim"]}
    changes = set(catalogue.find_text_changes(0).tolist()), catalogue.find_record_changes(0).tolist()
    records = catalogue.item_ids, catalogue.attributes.metadata, catalogue.cleared_fields, catalogue.listed_rows
    return masks, vectors, changes, records, catalogue.has_items, catalogue.withdrawn_group_ids


@given(draw_items())
def test_batch_validation_equals_single_validation(records):
    original_records = deepcopy(records)
    expected = [validate_metadata(record, "item") for record in records]
    assert msgspec.json.encode(validate_items(records), order="sorted") == msgspec.json.encode(expected, order="sorted")
    assert records == original_records


@pytest.mark.parametrize(("name", "value"), [(name, each) for name in INVALID_VALUES for each in INVALID_VALUES[name]])
def test_batch_with_an_invalid_item_is_rejected(name, value):
    valid_item = {"item_id": "a", "price": 1.0, "available": True, "tags": ["x"]}
    with pytest.raises(BadEvent, match=name):
        validate_items([valid_item, valid_item | {name: value}])


def test_batch_with_too_many_fields_is_rejected():
    with pytest.raises(BadEvent, match="fields"):
        validate_items([{"item_id": "a"} | {f"field{number}": 1 for number in range(256)}])


def test_validated_lists_are_copies():
    [item] = validate_items([{"item_id": "a", "tags": (tags := ["x"])}])
    tags.clear()
    assert item["tags"] == ["x"]


@given(draw_items(), draw_items(), st.booleans())
def test_batch_of_items_equals_single_items(first_records, second_records, has_indexes):
    batched, single = Catalogue(), Catalogue()
    for records in first_records, second_records:
        batched.put_items(validate_items(records))
        for record in records:
            single.put_item(validate_metadata(record, "item"))
        if has_indexes:
            read_state(batched)
    assert read_state(batched) == read_state(single)


@given(draw_items(min_size=16, max_size=20), st.data())
def test_batch_of_records_equals_single_records(items, data):
    settings, records = Settings(), []
    for item in items:
        value = data.draw(st.sampled_from([msgspec.json.encode(item)] * 5 + [None]))
        headers = data.draw(st.sampled_from([(), ((PARTIAL_HEADER, b'{"title": null}'),)]))
        key, topic = str(item["item_id"]).encode(), Topics.from_settings(settings).items
        records.append(SimpleNamespace(topic=topic, key=key, value=value, headers=headers))
    if data.draw(st.booleans()):
        records[3].value = data.draw(st.sampled_from([b"{", b'{"item_id": "another"}']))
    results = []
    for fetches in [records], [[record] for record in records]:
        applier = CatalogueApplier(settings, catalogue := Catalogue())
        errors = [error for fetch in fetches for error in applier.apply_records(fetch)]
        results.append((errors, applier.pending_withdrawals, read_state(catalogue)))
    assert results[0] == results[1]


def test_cached_group_keys_follow_an_update():
    catalogue = ReleaseCatalogue.allocate_rows(Catalogue(), [{"item_id": "a", "brand": "x"}])
    assert catalogue.list_group_keys("a", "brand") == ["x"]
    catalogue.topic.put_item({"item_id": "a", "brand": "y"})
    assert catalogue.list_group_keys("a", "brand") == ["y"]


def test_describe_applies_the_items_before_an_invalid_one(ascending_release):
    recommender = Recommender(ascending_release, Settings())
    with pytest.raises(BadEvent, match="price"):
        recommender.describe([{"item_id": "a"}, {"item_id": "b", "price": "free"}, {"item_id": "c"}])
    assert list(map(recommender.pipeline.catalogue.is_described, "abc")) == [True, False, False]
