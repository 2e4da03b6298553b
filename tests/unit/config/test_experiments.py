import pytest

from nextpick.config.settings import parse_experiments
from nextpick.errors import UsageError

EXPERIMENT = """
[experiments.home_test]
placement = "home"
variants.treatment = { percent = 50, feed = "next" }
variants.control = { percent = 50, external = true }
"""


def list_variants(text):
    return list(parse_experiments(text.encode())["home_test"].get_ordered_variants())


def test_variant_named_control_is_control():
    assert list_variants(EXPERIMENT) == ["control", "treatment"]


def test_first_variant_is_control_if_none_has_that_name():
    assert list_variants(EXPERIMENT.replace("control", "holdout")) == ["treatment", "holdout"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXPERIMENT.replace("50, feed", "40, feed"), "Experiment home_test has variants whose percents sum to 90"),
        (EXPERIMENT.replace('"next"', '"popular"'), "variant treatment with the feed 'popular', which is not served"),
        (EXPERIMENT + EXPERIMENT.replace("home_test", "b"), "home_test and b both have the placement 'home'"),
        (EXPERIMENT.replace("external", 'feed = "next", external'), "variant control, which needs exactly one of"),
        (EXPERIMENT.replace(", external = true", ""), "variant control, which needs exactly one of"),
        (EXPERIMENT.partition("variants.control")[0], "needs at least two variants; it has 1"),
        (EXPERIMENT + 'unit = "device"', "experiment home_test: Invalid enum value 'device'"),
        (EXPERIMENT.replace('placement = "home"', ""), "experiment home_test: .* required field `placement`"),
    ],
)
def test_invalid_experiment_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        parse_experiments(text.encode())
