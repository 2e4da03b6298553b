from itertools import count

import numpy as np
import pytest

from nextpick.config.model_specs import MODEL_SPECS, ModelSpec
from nextpick.models.base import create_model
from nextpick.models.collaborative.popular import Popular
from tests.support.history_models import fit_model, get_positive_ratings, score_users
from tests.support.synthetic_events import ignore_progress
from tests.support.synthetic_histories import (
    ITEM_COUNT,
    USER_COUNT,
    build_interactions,
    generate_group_ratings,
    get_group,
)


class ScriptedModel(Popular):
    """In each epoch, it predicts the next value of `script` for every rating."""

    predicts_ratings = True
    script = 1.0, 3.0, 4.0, 4.5, 5.0, 2.9

    def train_epochs(self, data, rng):
        for self.epoch in count(1):
            self.popularity.fill_(self.script[(self.epoch - 1) % len(self.script)])
            yield


@pytest.fixture(autouse=True)
def scripted_model_spec(monkeypatch):
    monkeypatch.setitem(MODEL_SPECS, "scripted", ModelSpec("history", f"{__name__}:ScriptedModel"))


def test_config_overrides_apply_to_one_instance_only():
    assert create_model("als", generate_group_ratings(), embedding_dim=8).get_item_embeddings().shape[1] == 8
    assert create_model("als", generate_group_ratings()).get_item_embeddings().shape[1] == 64


def test_fit_restores_the_best_epoch():
    assert (fit_model("scripted", generate_group_ratings()).popularity == 3).all()


def test_fit_stops_after_patience_epochs_without_gain():
    model = fit_model("scripted", generate_group_ratings())
    assert model.epoch == 2 + model.config.patience


def test_fit_runs_default_epochs_when_nothing_can_be_held_out():
    model = fit_model("scripted", build_interactions([[item] for item in range(1, ITEM_COUNT)] * 10))
    assert model.epoch == model.config.default_epochs


def test_non_finite_weights_raise(monkeypatch):
    monkeypatch.setattr(ScriptedModel, "script", [3.0, np.nan])
    with pytest.raises(FloatingPointError):
        fit_model("scripted", generate_group_ratings())


@pytest.mark.parametrize("name", ["itemknn", "als", "cdae", "neumf"])
def test_fine_tuning_learns_an_item_absent_from_fit(name):
    data, users = get_positive_ratings(), np.arange(1, USER_COUNT + 1)
    model = fit_model(name, data.select_entries(data.items != 1))
    model.fine_tune(data, 0, ignore_progress)
    scores = score_users(model, data, users)[:, 1]
    assert (scores[get_group(users) == 1, None] > scores[get_group(users) != 1]).mean() > 0.9
