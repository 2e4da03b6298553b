"""The result types of a training round."""

import msgspec
import pytest

from nextpick.errors import NextpickError
from nextpick.releases.rollouts import ReleaseStatus
from nextpick.training.job import InsufficientDataError
from nextpick.training.results import Failed, Rejected, Released, RoundResult, Skipped, convert_error, convert_status


@pytest.mark.parametrize(
    ("state", "expected_type"),
    [("live", Released), ("canary", Released), ("stored", Released), ("rejected", Rejected), ("rolled_back", Rejected)],
)
def test_release_state_determines_the_result_type_across_json(state, expected_type):
    encoded = msgspec.json.encode(convert_status("next", "release", status := ReleaseStatus(state, "reason")))
    assert msgspec.json.decode(encoded, type=RoundResult) == expected_type("next", "release", status)


@pytest.mark.parametrize(
    ("error", "expected", "logs_traceback"),
    [
        (InsufficientDataError("reason"), Skipped("next", "reason", has_insufficient_data=True), False),
        (NextpickError("reason"), Failed("next", "reason"), False),
        (MemoryError(), Failed("next", "MemoryError()"), True),
    ],
)
def test_error_converts_to_a_result(caplog, error, expected, logs_traceback):
    assert convert_error("next", error) == expected
    assert any(record.exc_info for record in caplog.records) == logs_traceback
