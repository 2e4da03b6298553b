import pytest

from nextpick.records.item_updates import TOMBSTONE, ItemUpdates
from nextpick.records.partial_items import compute_partial_header, parse_cleared_fields
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.text_similarity import TextSimilarityIndex
from nextpick.serving.catalogue.topic_catalogue import Catalogue

RELEASE_ITEM = {"item_id": "a", "available": False, "title": "Blue mug", "price": 24.0, "size": {"h": 1, "w": 2}}
PRICE_RECORD = {"item_id": "a", "price": 19.0}


@pytest.fixture(params=["release_first", "records_first"])
def build_catalogue(request):
    def build_catalogue(*records):
        topic = Catalogue()
        catalogue = ReleaseCatalogue.allocate_rows(topic, [RELEASE_ITEM]) if request.param == "release_first" else None
        for record in records:
            topic.put_item(*record)
            if catalogue:
                catalogue.compute_eligible_mask([{"price": 19}])
        return catalogue or ReleaseCatalogue.allocate_rows(topic, [RELEASE_ITEM])

    return build_catalogue


def test_partial_record_keeps_release_fields(build_catalogue):
    catalogue = build_catalogue((PRICE_RECORD, {}))
    assert catalogue.get_metadata("a") == RELEASE_ITEM | PRICE_RECORD
    assert not catalogue.compute_eligible_mask([])[1]


def test_filters_match_inherited_and_updated_fields(build_catalogue):
    catalogue = build_catalogue(({"item_id": "a", "price": 5.0}, {}), (PRICE_RECORD | {"available": True}, {}))
    assert catalogue.compute_eligible_mask([{"price": 19, "title": "Blue mug"}]).tolist() == [False, True]


def test_whole_record_replaces_equal_partial_record(build_catalogue):
    catalogue = build_catalogue((PRICE_RECORD, {}), (PRICE_RECORD, None))
    assert catalogue.get_metadata("a") == PRICE_RECORD
    assert catalogue.compute_eligible_mask([])[1]


def test_cleared_fields_are_not_inherited(build_catalogue):
    catalogue = build_catalogue((PRICE_RECORD | {"size": {"d": 3}}, {"title": None, "size": {"h": None}}))
    assert catalogue.get_metadata("a") == PRICE_RECORD | {"available": False, "size": {"w": 2, "d": 3}}


def test_text_similarity_uses_inherited_title(build_catalogue):
    catalogue = build_catalogue((PRICE_RECORD, {}), ({"item_id": "b", "title": "Red mug"}, None))
    index = TextSimilarityIndex(catalogue)
    assert index.update_index(10)
    assert index.find_similar_rows(2, ~catalogue.compute_eligible_mask([]), 1).tolist() == [1]


@pytest.mark.parametrize(
    ("stored_value", "stored_header", "replace", "expected"),
    [
        (None, None, False, {"size": {"h": None}}),
        (b"{}", b'{"title":null}', False, {"title": None, "size": {"h": None}}),
        (b"{}", b'{"size":null}', False, {"size": None}),
        (b"{}", b"invalid", False, {"size": {"h": None}}),
        (b"{}", None, False, None),
        (b"{}", b"{}", True, None),
        (TOMBSTONE, None, False, None),
    ],
)
def test_header_accumulates_cleared_fields(stored_value, stored_header, replace, expected):
    updates = ItemUpdates(replace=replace)
    updates.add_item({"item_id": "a", "price": 19, "size": {"h": None, "w": 2}})
    assert parse_cleared_fields(compute_partial_header(updates, b"a", stored_value, stored_header)) == expected
