import msgspec
import pytest

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings


@pytest.mark.parametrize(
    "feed",
    [
        {},
        {"models": ["gur"]},
        {"models": ["als", "als"]},
        {"models": ["als"], "combine": "cascade"},
        {"models": ["als"], "weights": [1, 2]},
        {"models": ["als"], "weights": [0]},
    ],
)
def test_invalid_feed_error_names_feed(feed):
    with pytest.raises(msgspec.ValidationError, match="Feed mine"):
        msgspec.convert({"feeds": {"mine": feed}}, Settings)


def test_sequence_models_form_one_component():
    assert Feed(("gru", "als", "lstm")).get_components() == [("gru", "lstm"), ("als",)]


def test_explicit_weights_separate_sequence_models():
    assert Feed(("gru", "lstm"), weights=(1, 2)).get_components() == [("gru",), ("lstm",)]


@pytest.mark.parametrize(
    ("name", "expected_feed"),
    [
        ("next", Feed(("gru", "carnn"), based_on="session", exclude="none")),
        ("for_you", Feed(("als", "itemknn"), based_on="user", exclude="seen")),
        ("lstm", Feed(("lstm",), based_on="session", exclude="none")),
        ("als", Feed(("als",), based_on="user", exclude="none")),
    ],
)
def test_defaults_come_from_builtin_feed_or_model_name(name, expected_feed):
    assert Settings(exclude="none").get_feed(name) == expected_feed
