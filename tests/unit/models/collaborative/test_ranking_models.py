import numpy as np
import pytest
import torch

from nextpick.models.base import create_model
from nextpick.models.collaborative.irgan import sample_columns
from tests.support.history_models import fit_model, get_positive_ratings, score_users
from tests.support.synthetic_events import ignore_progress
from tests.support.synthetic_histories import ITEM_COUNT, USER_COUNT, generate_group_ratings, get_group


def test_itemknn_keeps_the_nearest_neighbours_across_batches():
    data = generate_group_ratings()
    model = create_model("itemknn", data, neighbour_count=5, pair_batch_size=200, damping=0.0)
    model.fine_tune(data, 0, ignore_progress)
    binary = (data.to_matrix().toarray() > 0).astype(float)
    cosines = binary.T @ binary / (np.sqrt(np.outer(binary.sum(0), binary.sum(0))) + model.config.shrinkage)
    np.fill_diagonal(cosines, 0)
    np.testing.assert_allclose(model.similarities, -np.sort(-cosines)[:, :5], atol=1e-6)
    np.testing.assert_allclose(model.similarities, np.take_along_axis(cosines, model.neighbours.numpy(), 1), atol=1e-6)


@pytest.fixture(scope="module", params=["masking", "gaussian"])
def cdae(request):
    return fit_model("cdae", get_positive_ratings(), noise=request.param)


def test_cdae_learns_from_negatives(cdae):
    users = np.arange(1, USER_COUNT + 1)
    scores = score_users(cdae, get_positive_ratings(), users)
    is_in_group = get_group(np.arange(ITEM_COUNT + 1)) == get_group(users)[:, None]
    assert scores[is_in_group].mean() - 2 > scores[~is_in_group].mean()
    assert scores[~is_in_group].mean() < -2


def test_cdae_serves_without_noise(cdae):
    np.testing.assert_array_equal(
        *(score_users(cdae, get_positive_ratings(), range(1, USER_COUNT + 1)) for _ in range(2))
    )


def test_irgan_learns_from_adversarial_training_alone():
    def measure_ndcg(is_adversarial):
        torch.manual_seed(0)
        data = get_positive_ratings()
        model = create_model(
            "irgan", data, is_adversarial=is_adversarial, pretraining_epochs=1, pretraining_learning_rate=0
        )
        return model.fit(data, 0, ignore_progress)["validation_ndcg"]

    assert measure_ndcg(is_adversarial=True) > 2 * measure_ndcg(is_adversarial=False)


def test_irgan_samples_each_row_by_its_own_probabilities():
    torch.manual_seed(0)
    probabilities = torch.tensor([[0.7, 0.3, 0], [1, 0, 0], [0, 0.1, 0.9]])
    samples = sample_columns(probabilities, torch.tensor([[2], [0]]), 4000)
    np.testing.assert_allclose([row.bincount(minlength=3) / 4000 for row in samples], probabilities[[2, 0]], atol=0.03)
