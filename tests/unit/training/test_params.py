"""The validation of a feed's `params`, and how they reach each config."""

from pathlib import Path

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.model_specs import MODEL_SPECS
from nextpick.config.settings import Settings, load_settings
from nextpick.errors import UsageError
from nextpick.models.hyperparameters import check_search_space, parse_params
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.training.feed_selection import plan_training
from nextpick.training.params import list_default_configs, parse_component_params, validate_feeds
from nextpick.training.params_watcher import ParamsWatcher


def validate_params(**params):
    validate_feeds({"mine": Feed(tuple(params), params=params)})


@pytest.mark.parametrize(
    ("model_name", "params", "message"),
    [
        ("als", {"embeding_dim": 8}, "params.als has the unknown field 'embeding_dim'. Is it 'embedding_dim'?"),
        ("gru", {"input_dropuot": 0.1}, "Is it 'input_dropout'?"),
        ("als", {"embedding_dim": 0}, "params.als.embedding_dim is 0; expected an integer >= 1 and <= 4096."),
        ("als", {"embedding_dim": 8.5}, "is 8.5; expected an integer"),
        ("als", {"embedding_dim": True}, "is True; expected an integer"),
        ("als", {"l2_weight": float("nan")}, "is nan; expected a number >= 0 and <= 1000000000."),
        ("cdae", {"mask_rate": 1}, "is 1; expected a number >= 0 and < 1."),
        ("cdae", {"noise": "salt"}, "is 'salt'; expected one of 'gaussian', 'masking'."),
        ("cdl", {"autoencoder": {"hidden_dim": -1}}, "params.cdl.autoencoder.hidden_dim is -1"),
        ("cdl", {"autoencoder": 3}, "expected a table of any of: hidden_dim"),
    ],
)
def test_error_names_the_field_and_what_it_allows(model_name, params, message):
    with pytest.raises(UsageError, match=r"^Feed mine: ") as error:
        validate_params(**{model_name: params})
    assert message in str(error.value)


def test_params_of_a_model_outside_the_feed_are_rejected():
    with pytest.raises(ValueError, match="params for 'als', which is not one of its models"):
        Settings(feeds={"next": Feed(params={"als": {"embedding_dim": 8}})})


def test_nested_table_keeps_the_models_other_defaults():
    [config] = list_default_configs("cdl")
    overrides = parse_params(config, {"autoencoder": {"input_dropout": 0.1}}, "params")
    assert (overrides["autoencoder"].input_dropout, overrides["autoencoder"].hidden_dim) == (0.1, 200)


def test_recurrent_params_reach_the_encoder_the_network_and_the_trainer():
    feed = Feed(("gru", "carnn"), params={"gru": {"input_dropout": 0.1}, "carnn": {"rank": 4, "max_epochs": 2}})
    params = parse_component_params(feed, feed.models)
    assert params.model_overrides == {"gru": {}, "carnn": {"rank": 4}}
    assert (params.network.input_dropout, params.trainer.max_epochs) == (0.1, 2)
    assert params.trainer.negative_count == SequenceTrainer.config.negative_count


def test_joint_models_cannot_disagree_on_a_shared_field():
    with pytest.raises(UsageError, match="two values of max_epochs, 1 and 2"):
        validate_params(gru={"max_epochs": 1}, carnn={"max_epochs": 2})


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_model_has_a_valid_search_space(name):
    configs = list_default_configs(name)
    for config in configs:
        check_search_space(config, name)
    assert any(config.search_space for config in configs)


def test_training_one_model_of_the_default_feed_keeps_only_its_params():
    settings = Settings(feeds={"next": Feed(params={"gru": {"max_epochs": 1}, "carnn": {"rank": 4}})})
    assert plan_training(settings, ["gru"])["next"].params == {"gru": {"max_epochs": 1}}


def test_plugin_beside_the_default_feed_gets_a_feed_with_a_safe_name():
    feeds = plan_training(Settings(), ["next", "my_package.models:MyModel"])
    assert feeds["my_package-models--MyModel"].models == ("my_package.models:MyModel",)


@pytest.mark.parametrize(
    ("content", "has_changed", "expected_dim"),
    [
        ("embedding_dim = 16", True, 16),
        ("embedding_dim = 8  # a comment", False, 8),
        ("embedding_dim = 0", False, 8),
        ("embedding_dim =", False, 8),
    ],
)
def test_watcher_follows_only_valid_changes(tmp_path, monkeypatch, content, has_changed, expected_dim):
    monkeypatch.chdir(tmp_path)
    Path("nextpick.toml").write_text("[feeds.als.params.als]\nembedding_dim = 8")
    watcher = ParamsWatcher(load_settings().get_served_feeds())
    Path("nextpick.toml").write_text(f"[feeds.als.params.als]\n{content}")
    assert watcher.reload_params() == has_changed
    assert watcher.feeds["als"].params == {"als": {"embedding_dim": expected_dim}}
