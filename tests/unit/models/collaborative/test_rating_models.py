"""Mistakes that reimplementations of these models tend to make."""

import numpy as np
import pytest

from nextpick.config.model_specs import MODEL_SPECS
from tests.support.history_models import RATING_MODELS, fit_model, score_users
from tests.support.synthetic_histories import ITEM_COUNT, build_interactions


@pytest.mark.parametrize("name", [name for name in RATING_MODELS if not MODEL_SPECS[name].reads_content])
def test_half_star_ratings_are_predicted_without_bias_from_unrated_items(name):
    rng = np.random.default_rng(0)
    histories = [1 + rng.choice(ITEM_COUNT, 8, replace=False) for _ in range(400)]
    data = build_interactions(histories, [np.where(history % 2, 4.5, 2.5) for history in histories])
    scores = score_users(fit_model(name, data), data, range(1, 100))
    assert scores[:, 1::2].mean() == pytest.approx(4.5, abs=0.3)
    assert scores[:, 2::2].mean() == pytest.approx(2.5, abs=0.3)


@pytest.mark.parametrize(("name", "generalizes"), [("rbm", False), ("rbm-conditional", True)])
def test_only_conditional_rbm_generalizes_to_an_unobserved_rating_level(name, generalizes):
    """Users of item 1 like the other items and users of item 2 do not, but in training all rate these two items 3."""
    rng = np.random.default_rng(0)
    histories = [[1 + user % 2, *(3 + rng.choice(20, 2, replace=False))] for user in range(2000)]
    data = build_interactions(histories, [[3, 5, 5] if history[0] == 1 else [3, 1, 1] for history in histories])
    scores = score_users(fit_model(name, data), build_interactions([[1], [2]], [[5], [5]]), [1, 2])[:, 3:23].mean(1)
    assert (scores[0] - scores[1] > 0.5) == generalizes, scores
