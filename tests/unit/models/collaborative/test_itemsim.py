"""`itemsim` on histories whose similar items are known."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.history_models import fit_model
from tests.support.synthetic_histories import ITEM_COUNT, build_interactions

BESTSELLERS = np.arange(73, 81)
NICHE_SIZE, NICHE_COUNT = 12, 6


@pytest.fixture(scope="module")
def niche_data():
    """Each user has three items of one niche, and five of the eight bestsellers."""
    rng = np.random.default_rng(0)
    niches = 1 + np.arange(NICHE_SIZE * NICHE_COUNT).reshape(NICHE_COUNT, NICHE_SIZE)
    parts = ((rng.permutation(niches[user % NICHE_COUNT])[:3], rng.permutation(BESTSELLERS)[:5]) for user in range(600))
    return build_interactions([rng.permutation(np.concatenate(each)) for each in parts])


def get_niche_fraction(model):
    """Return the fraction of the niche items' five nearest neighbours that are in their own niche."""
    items = np.arange(1, NICHE_SIZE * NICHE_COUNT + 1)[:, None]
    return ((model.neighbours.numpy()[items[:, 0], :5] - 1) // NICHE_SIZE == (items - 1) // NICHE_SIZE).mean()


def add_categories(data, **items_by_category):
    metadata = {item: {"categories": [category]} for category, items in items_by_category.items() for item in items}
    return replace(data, item_metadata=[metadata.get(item, {}) for item in range(ITEM_COUNT + 1)])


def test_niche_items_outrank_bestsellers_that_share_more_users(niche_data):
    assert get_niche_fraction(fit_model("itemknn", niche_data)) < 0.6
    assert get_niche_fraction(fit_model("itemsim", niche_data)) == 1


def test_batch_size_does_not_change_similarities(niche_data):
    whole, batched = fit_model("itemsim", niche_data), fit_model("itemsim", niche_data, pair_batch_size=1)
    np.testing.assert_allclose(batched.similarities, whole.similarities, atol=1e-6)


def test_shared_category_outranks_equal_cooccurrence():
    data = add_categories(build_interactions([np.array([2, 1, 3])] * 5), toys=[1, 3], crime=[2, 4])
    assert fit_model("itemsim", data).neighbours[1, :2].tolist() == [3, 2]


def test_item_inherits_the_neighbours_of_its_neighbours():
    data = build_interactions([np.array(each) for each in [[1, 2], [2, 3], *[[4, 5]] * 9]])
    assert fit_model("itemsim", data).neighbours[1, :3].tolist() == [2, 3, 0]


def test_item_without_cooccurrences_gets_its_category():
    data = add_categories(build_interactions([np.array(each) for each in [[1], [2], [3, 4]]]), toys=[1, 2])
    assert fit_model("itemsim", data).neighbours[1, :2].tolist() == [2, 0]


def test_log_without_cooccurrences_gives_no_neighbours():
    assert not fit_model("itemsim", build_interactions([np.array([1]), np.array([2])])).neighbours.any()
