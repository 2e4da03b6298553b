import numpy as np
import pytest

from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.text_similarity import TextSimilarityIndex
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from tests.support.serving import StreamHarness, parse_item_numbers
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata, make_interaction


def build_harness_with_new_item(release, **settings):
    """The new item is in the category of items 30 to 39."""
    harness = StreamHarness(release, **settings).describe_all_items()
    harness.catalogue.put_item({"item_id": "new", "title": "Fresh", "categories": ["c3"]})
    harness.match_new_items()
    return harness


def test_new_item_takes_last_rank_near_similar_items(ascending_release):
    harness = build_harness_with_new_item(ascending_release, count=5, explore=0.2)
    assert harness.request_items(32, count=5)[-1] == "new"
    [record] = harness.send_views(("s", 33))
    assert record.items[0] == "item-34" and record.items[-1] == "new"


def test_new_item_is_never_recommended_far_from_similar_items(ascending_release):
    # A list of one is the item's successor in the training data, so no rank depends on chance.
    harness = build_harness_with_new_item(ascending_release, explore=1)
    assert harness.request_items(32, count=1) == ["new"]
    assert [harness.request_items(n, count=1) for n in range(20)] == [[f"item-{n + 1}"] for n in range(20)]


def test_interaction_with_new_item_counts_as_one_with_its_proxy(ascending_release):
    item_ids = build_harness_with_new_item(ascending_release).request_items(make_interaction("new"))
    assert 31 <= parse_item_numbers(item_ids[:1])[0] <= 40 and "new" not in item_ids


def test_unavailable_new_item_is_not_explored(ascending_release):
    harness = build_harness_with_new_item(ascending_release, explore=0.2)
    assert "new" in harness.request_items(32, count=5)
    harness.catalogue.put_item({"item_id": "new", "available": False})
    assert "new" not in harness.request_items(32, count=5)


def test_relisting_or_retitling_item_does_not_raise_its_similarity():
    catalogue = Catalogue()
    index = TextSimilarityIndex(ReleaseCatalogue(catalogue, {}))
    titles = [("wool", "red wool scarf"), ("hat", "red hat"), ("was", "red wool scarf"), ("was", "kettle")]
    for item_id, title in *titles, *[("hat", None), ("hat", "red hat")] * 9, ("new", "red wool scarf"):
        catalogue.put_item({"item_id": item_id, "title": title}) if title else catalogue.withdraw_item(item_id)
        index.update_index(1)
    assert index.find_similar_rows(catalogue.rows["new"], np.arange(5) < 4, 3).tolist() == [catalogue.rows["wool"]]


@pytest.mark.parametrize("explore", [0, 0.05, 0.25])
def test_new_items_take_explore_fraction_of_ranks(ascending_release, explore):
    harness = StreamHarness(ascending_release, count=8, explore=explore).describe_all_items()
    for number in range(300):
        title = f"Thing {number % ITEM_COUNT:02}"
        harness.catalogue.put_item(build_item_metadata(number % ITEM_COUNT, item_id=f"new-{number}", title=title))
    harness.match_new_items()
    records = harness.send_views(*((f"s{n}", n % ITEM_COUNT) for n in range(1000)))
    item_ids = [item_id for record in records for item_id in record.items]
    assert len(item_ids) == 8000
    assert sum(item_id.startswith("new") for item_id in item_ids) / 8000 == pytest.approx(explore, abs=0.015)
