"""Which feeds `nextpick train --models` trains."""

import msgspec
import pytest

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.training.feed_selection import plan_training


def make_settings(**feeds):
    return msgspec.convert({"feeds": feeds}, Settings)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["gru"], {"next": ("gru",)}),
        (["cdae"], {"mine": ("cdae",)}),
        (["cdae", "lstm"], {"next": ("lstm",), "mine": ("cdae",)}),
        (["next", "als"], {"next": ("gru", "carnn"), "als": ("als",)}),
        (["similar"], {"similar": ("itemsim",)}),
    ],
)
def test_names_resolve_to_feeds(names, expected):
    feeds = plan_training(make_settings(mine={"models": ["cdae"]}), names)
    assert {name: feed.models for name, feed in feeds.items()} == expected


def test_all_trains_the_configured_feeds_first():
    assert list(plan_training(make_settings(for_you={}), ["all"]))[:2] == ["next", "for_you"]


def test_all_trains_each_model_once():
    feeds = plan_training(make_settings(for_you={}), ["all"])
    assert sorted(model for feed in feeds.values() for model in feed.models) == sorted(MODEL_SPECS)


def test_unknown_name_is_rejected_with_the_valid_names():
    with pytest.raises(UsageError, match="gru, carnn"):
        plan_training(Settings(), ["gur"])
