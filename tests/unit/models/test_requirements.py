import pytest

from nextpick.features.vocabulary import Vocabulary
from nextpick.models.requirements import find_missing_data
from tests.support.history_models import RATING_MODELS
from tests.support.synthetic_histories import build_interactions


@pytest.mark.parametrize("name", RATING_MODELS)
def test_rating_model_requires_varying_values(name):
    assert find_missing_data(name, build_interactions([[1, 2], [3]])) == "ratings or several event types"


@pytest.mark.parametrize(("has_timestamps", "coordinates"), [(True, []), (False, [(1.0, 2.0)]), (False, [])])
def test_strnn_requires_timestamps_or_coordinates(has_timestamps, coordinates):
    missing = find_missing_data("strnn", Vocabulary(["a"], [], [], has_timestamps, coordinates=coordinates))
    assert missing == (None if has_timestamps or coordinates else "timestamps, or items with lat and lon")
