"""The data requirements of a candidate's models."""

import pytest

from nextpick.training.job import InsufficientDataError
from tests.support.synthetic_events import fit_candidate, generate_ring_events


def test_model_with_missing_data_is_omitted_with_the_reason():
    candidate = fit_candidate(generate_ring_events(1, session_count=20), ["popular", "strnn"])
    assert "strnn needs timestamps" in candidate.omitted_models_reason


def test_feed_with_no_trainable_model_raises_insufficient_data():
    with pytest.raises(InsufficientDataError, match="cdl needs"):
        fit_candidate(generate_ring_events(1, session_count=20), ["cdl"])
