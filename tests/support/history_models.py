"""Fits and queries history models on the data of `synthetic_histories`."""

import numpy as np
import torch

from nextpick.config.model_specs import MODEL_SPECS, list_models
from nextpick.models.base import create_model
from nextpick.models.common.validation import get_histories
from tests.support.synthetic_events import ignore_progress
from tests.support.synthetic_histories import ITEM_COUNT, generate_group_ratings

RATING_MODELS = [name for name in list_models("history") if MODEL_SPECS[name].load_class().predicts_ratings]


def fit_model(name, data, **config_overrides):
    torch.manual_seed(0)
    model = create_model(name, data, **config_overrides)
    model.fit(data, 0, ignore_progress)
    return model


@torch.no_grad()
def score_users(model, data, users):
    """Return the scores [users, ITEM_COUNT + 1] that follow from the histories in `data`."""
    queries = model.encode_queries(get_histories(data, np.asarray(users), model.device))
    return model.score_candidates(queries, torch.arange(ITEM_COUNT + 1).expand(len(queries), -1)).numpy()


def get_positive_ratings():
    return generate_group_ratings().select_entries(generate_group_ratings().values >= 4)
