"""Behaviour specific to the models that read side features."""

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import create_model
from nextpick.models.common.validation import get_histories
from nextpick.models.hybrid.convmf import ConvMfConfig, TextCnn
from nextpick.models.requirements import find_missing_data
from nextpick.utils.arrays import pad_rows
from tests.support.history_models import RATING_MODELS, fit_model
from tests.support.synthetic_histories import (
    GROUP_COUNT,
    ITEM_COUNT,
    USER_COUNT,
    generate_group_ratings,
    get_group,
    get_group_items,
)

CONTENT_MODELS = [name for name, spec in MODEL_SPECS.items() if spec.reads_content]
COLD_ITEMS = np.arange(ITEM_COUNT - 2 * GROUP_COUNT, ITEM_COUNT) + 1
ALL_USERS = np.arange(1, USER_COUNT + 1)


def build_training_data(name, **overrides):
    """Return `generate_group_ratings` without any entry of COLD_ITEMS."""
    data = replace(generate_group_ratings(), **overrides)
    return data.select_entries(~np.isin(data.items, COLD_ITEMS) & ((name in RATING_MODELS) | (data.values >= 4)))


def build_data_without_side_features(name):
    empty = np.zeros((USER_COUNT + 1, 1), np.int64)
    return build_training_data(
        name, item_metadata=[{}] * (ITEM_COUNT + 1), attributes=empty, attribute_count=1, friends=empty
    )


@cache
def get_fitted_model(name):
    return fit_model(name, build_training_data(name)).requires_grad_(False)


def encode_user(model, items=(), attributes=(), friends=()):
    items, attributes, friends = (torch.from_numpy(pad_rows([row], np.int64)) for row in (items, attributes, friends))
    return model.encode_queries(UserHistoryBatch(items, 5.0 * (items > 0), attributes, friends))[0]


def get_top_groups(model, **user):
    scores = model.get_item_embeddings()[1:] @ encode_user(model, **user)
    return set(get_group(1 + scores.topk(5).indices).tolist())


@torch.no_grad()
def measure_group_accuracy(model, data, items=COLD_ITEMS):
    """Return the fraction of users whose top-scored item among `items` is of their own group."""
    queries = model.encode_queries(get_histories(data, ALL_USERS, model.device))
    top_items = items[(queries @ model.get_item_embeddings()[items].T).argmax(1).numpy()]
    return (get_group(top_items) == get_group(ALL_USERS)).mean()


@pytest.mark.parametrize("name", CONTENT_MODELS)
def test_cold_item_is_embedded_by_its_metadata(name):
    assert measure_group_accuracy(get_fitted_model(name), build_training_data(name)) > 0.9


@pytest.mark.parametrize("name", [*CONTENT_MODELS, "social"])
def test_missing_side_features_are_reported(name):
    assert find_missing_data(name, build_data_without_side_features(name))


@pytest.mark.parametrize("name", [*CONTENT_MODELS, "social"])
def test_model_without_side_features_learns_warm_items_only(name):
    model = fit_model(name, data := build_data_without_side_features(name))
    assert measure_group_accuracy(model, data) < 0.5
    if name != "content":
        assert measure_group_accuracy(model, data, np.arange(1, 9)) > 0.9


@pytest.mark.parametrize("field", ["tags", "categories", "vector"])
def test_content_needs_no_text(field):
    def build_metadata(item):
        group = get_group(item)
        return {field: list(5 + np.eye(GROUP_COUNT)[group]) if field == "vector" else [f"label {group}"]}

    data = build_training_data("content", item_metadata=[{}, *map(build_metadata, range(1, ITEM_COUNT + 1))])
    assert find_missing_data("content", data) is None and find_missing_data("cdl", data) == "item text"
    assert measure_group_accuracy(fit_model("content", data), data) > 0.9


def test_cdl_encoder_learns_from_interactions():
    def trace_cold_embeddings(data):
        torch.manual_seed(0)
        model = create_model("cdl", data)
        epochs = islice(model.train_epochs(data, np.random.default_rng(0)), 3)
        return [model.get_item_embeddings()[COLD_ITEMS] for _ in epochs]

    data = build_training_data("cdl")
    original = trace_cold_embeddings(data)
    shuffled = trace_cold_embeddings(replace(data, items=np.random.default_rng(0).permutation(data.items)))
    assert torch.equal(original[0], shuffled[0])  # pretraining reads only the text
    assert (original[-1] - shuffled[-1]).norm() > 0.02 * original[-1].norm()


def test_cdl_follows_a_change_of_interest():
    model, old_items, new_items = get_fitted_model("cdl"), get_group_items(1)[:2], get_group_items(2)[:8]
    assert get_top_groups(model, items=old_items) == {1}
    assert get_top_groups(model, items=[*new_items, *old_items]) == {2}


def encode_words(words):
    torch.manual_seed(0)
    cnn = TextCnn(5, ConvMfConfig()).eval().requires_grad_(False)
    cnn.output.weight.normal_()
    return cnn(torch.tensor([words]))


def test_convmf_cnn_ignores_padding():
    torch.testing.assert_close(encode_words([1, 2, 3]), encode_words([1, 2, 3, 0, 0, 0]))


def test_convmf_cnn_depends_on_word_order():
    assert not torch.allclose(encode_words([1, 2, 3]), encode_words([3, 2, 1]), atol=1e-3)


def test_asdae_serves_a_user_without_history_from_attributes():
    model = get_fitted_model("asdae")
    assert [get_top_groups(model, attributes=[1 + group]) for group in range(GROUP_COUNT)] == [{0}, {1}, {2}, {3}]


def test_social_starts_a_new_user_at_the_mean_of_their_friends():
    model = get_fitted_model("social")
    torch.testing.assert_close(encode_user(model, friends=[1, 5]), model.user_factors[[1, 5]].mean(0))
    assert get_top_groups(model, friends=[1, 5]) == {1}


def test_social_lets_a_long_history_outweigh_friends():
    assert get_top_groups(get_fitted_model("social"), friends=[1, 5], items=get_group_items(2)[:10]) == {2}


def test_social_ignores_a_friend_without_history():
    data = build_training_data("social")
    model = fit_model("social", data.select_entries(data.users != 2))
    torch.testing.assert_close(encode_user(model, friends=[1, 2]), model.user_factors[1])


def test_social_trust_moves_the_truster_and_not_the_trustee():
    def train_user_factors(friend_of_user_1):
        torch.manual_seed(0)
        friends = np.zeros((USER_COUNT + 1, 1), np.int64)
        friends[1] = friend_of_user_1
        model = create_model("social", data := build_training_data("social", friends=friends))
        list(islice(model.train_epochs(data, np.random.default_rng(0)), 4))
        return model.user_factors[[1, 2]]

    truster_shift, trustee_shift = (train_user_factors(2) - train_user_factors(0)).norm(dim=1)
    assert truster_shift > 5 * trustee_shift
