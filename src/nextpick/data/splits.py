"""Splits sessions into a training set and the newest sessions, which are held out for validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import polars as pl

from nextpick.data.chunked_frames import AnyFrame, ChunkedFrame, to_chunked_frame
from nextpick.data.sequences import split_newest_sessions
from nextpick.data.session_chunks import collect_newest_sessions, count_sessions

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_SESSIONS = 5000
GATE_TEST_FRACTION = 2 / 3  # of the validation sessions
MAX_OVERLAP_FRACTION = 0.2  # of the training events, which may be later than the median validation event
MIN_RETURN_RATE_RATIO = 0.1  # of the rate of returning users in validation sessions to that in training sessions


class GateSplit(NamedTuple):
    calibration: pl.DataFrame
    test: pl.DataFrame


@dataclass(frozen=True)
class ValidationSplit:
    sessions: ChunkedFrame  # including `validation`
    validation: pl.DataFrame

    @cached_property
    def train(self) -> ChunkedFrame:
        return self.sessions.filter(~pl.col("session").is_in(self.validation["session"].unique().implode()))

    @cached_property
    def is_temporal(self) -> bool:
        """Whether `validation` follows `train` in time, instead of only belonging to other users.

        It does not if sessions last as long as the log, or if a file has no timestamps and is sorted by user.
        """
        train, validation = self.train, self.validation
        if not validation["timestamp"].count() and not validation["session_id"].count():
            return False  # Each session is all events of one user.
        if train.sum_values(pl.col("moment") > validation["moment"].median()) > train.height * MAX_OVERLAP_FRACTION:
            return False
        session_users = pl.col("user_id").filter(pl.col("session").is_first_distinct()).drop_nulls()
        train_users = train.select(session_users).partition_by(user_id := pl.col("user_id"))
        validation_users = validation.select(session_users).to_series()
        train_returns = train_users.height - train_users.sum_values(user_id.n_unique())
        returning_users = train_users.select(user_id.filter(user_id.is_in(validation_users.implode())).unique())
        validation_returns = validation_users.is_in(returning_users.collect().to_series().implode()).sum()
        return validation_returns * train_users.height >= MIN_RETURN_RATE_RATIO * train_returns * len(validation_users)

    def collect_user_events(self, sessions: pl.DataFrame) -> pl.DataFrame:
        """Return the events in `train` of the users of `sessions`."""
        user_ids = sessions["user_id"].drop_nulls().unique()
        return (
            self.train.filter(pl.col("user_id").is_in(user_ids.implode())).collect()
            if len(user_ids)
            else sessions.clear()
        )

    def select_events(self, predicate: pl.Expr) -> ValidationSplit:
        """Return the split of the events that meet `predicate`, which is this object if all do."""
        if not self.sessions.sum_values(~predicate):
            return self
        validation = self.validation.filter(predicate).filter(pl.col("session").is_duplicated())
        return ValidationSplit(self.sessions.filter(predicate), validation)

    def split_for_gate(self, min_test_sessions: int) -> GateSplit:
        """Split `validation` in two, because metrics on the sessions that calibrated a model are biased upwards."""
        if (session_count := self.validation["session"].n_unique()) <= min_test_sessions:
            return GateSplit(self.validation.clear(), self.validation)
        test_fraction = max(GATE_TEST_FRACTION, min_test_sessions / session_count)
        return GateSplit(*split_newest_sessions(self.validation, test_fraction))


def split_without_validation(sessions: ChunkedFrame) -> ValidationSplit:
    return ValidationSplit(sessions, pl.DataFrame(schema=sessions.schema))


def select_testable_sessions(sessions: ChunkedFrame, is_positive: pl.Expr | None = None) -> ChunkedFrame:
    """Return all events of the sessions that have a target to predict, which takes two positive events."""
    positive_sessions = pl.col("session") if is_positive is None else pl.col("session").filter(is_positive)
    return sessions.filter(
        pl.col("session").is_in(positive_sessions.filter(positive_sessions.is_duplicated()).implode())
    )


def split_for_validation(sessions: AnyFrame, is_positive: pl.Expr | None = None) -> ValidationSplit:
    """Hold out the newest sessions that have a second positive event, or none if there are fewer than two of those."""
    eligible = select_testable_sessions(sessions := to_chunked_frame(sessions), is_positive)
    if count_sessions(eligible) < 2:
        return split_without_validation(sessions)
    return ValidationSplit(sessions, collect_newest_sessions(eligible, VALIDATION_FRACTION, MAX_VALIDATION_SESSIONS))
