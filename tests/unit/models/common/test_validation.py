import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

from nextpick.models.base import create_model
from nextpick.models.common.validation import NDCG_CUTOFF, evaluate_model, split_entries
from tests.support.history_models import get_positive_ratings
from tests.support.synthetic_histories import ITEM_COUNT, build_interactions


def test_split_leaves_every_user_a_training_entry():
    data = build_interactions([[1]] * 300 + [[1, 2]] * 300)
    train_set, validation_set = split_entries(data, np.random.default_rng(0))
    assert len(validation_set) > 20
    assert set(train_set.users) == set(data.users)
    assert (train_set.to_matrix() + validation_set.to_matrix() != data.to_matrix()).nnz == 0


def test_validation_ndcg_matches_scikit_learn():
    train_set, validation_set = split_entries(get_positive_ratings(), np.random.default_rng(0))
    model, users = create_model("popular", train_set), np.unique(validation_set.users)
    model.popularity.copy_(torch.randperm(ITEM_COUNT + 1)[:, None])
    scores = np.where(train_set.to_matrix().toarray() > 0, -1, model.popularity.numpy().T)[users, 1:]
    expected = ndcg_score(validation_set.to_matrix().toarray()[users, 1:] > 0, scores, k=NDCG_CUTOFF)
    assert evaluate_model(model, train_set, validation_set) == pytest.approx(expected, abs=1e-5)
