"""Detects test events that are copies of training events, which would inflate every metric."""

from itertools import chain
from math import sqrt

import numpy as np
import polars as pl

from nextpick.errors import NextpickError

IDENTITY_COLUMNS = "event_id", "timestamp", "session_id", "user_id"
ACTION_COLUMNS = "item_id", "event_type", "rating"
RUN_LENGTH = 3  # events
EXPECTED_RATE_FACTOR = 3  # how far the match rate may exceed the rate that repeats and chance explain
UNTIMED_TOLERANCE = 0.01  # the match rate that is always accepted without timestamps and event ids
STANDARD_ERROR_COUNT = 2


def check_overlap(train: pl.DataFrame, test: pl.DataFrame) -> None:
    """Raise `NextpickError` if more `test` events equal a `train` event than repeated actions and chance explain.

    Equal rows can be distinct events: a user returns to an item, or both files number their sessions from 1.
    Only the columns that both frames fill are compared.
    """
    columns = [name for name in (*IDENTITY_COLUMNS, *ACTION_COLUMNS) if train[name].count() and test[name].count()]
    if not {*columns} & {*IDENTITY_COLUMNS}:
        return
    tolerance = 0 if {*columns} & {"event_id", "timestamp"} else max(UNTIMED_TOLERANCE, 1 / test.height)
    train, test = _hash_rows(train, columns), _hash_rows(test, columns)
    # Where users often repeat an item, single rows match by themselves, and only sequences reveal a copy.
    comparisons = chain([(train, test)], ((group(train), group(test)) for group in (_hash_runs, _hash_sequences)))
    if any(_has_excess_matches(*frames, tolerance) for frames in comparisons):
        match_count = _count_matches(train, test)
        raise NextpickError(
            f"The test file overlaps the training data: {match_count} of its {test.height} events "
            f"({match_count / test.height:.1%}) equal a training event in {', '.join(columns)}. "
            "Remove them from one file, or omit --test to hold out the newest events."
        )


def _hash_rows(events: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    """Return the hash of each event's `identity` columns, and that of its `action` columns."""
    # Two file formats can give the same instant as floats that differ below a millisecond.
    return events.with_columns((pl.col("timestamp") * 1000).round()).select(
        identity=pl.struct(name for name in columns if name in IDENTITY_COLUMNS).hash(),
        action=pl.struct(name for name in columns if name in ACTION_COLUMNS).hash(),
    )


def _hash_runs(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each run of RUN_LENGTH consecutive actions that have the same identity."""
    run = pl.struct(pl.col("action").shift(offset).alias(str(offset)) for offset in range(RUN_LENGTH))
    runs = rows.sort("identity", maintain_order=True).with_columns(action=run.hash())
    return runs.filter(pl.col("identity") == pl.col("identity").shift(RUN_LENGTH - 1))


def _hash_sequences(rows: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each identity that has several actions, with the hash of all of them in order."""
    sequences = rows.filter(pl.col("identity").is_duplicated()).group_by("identity", maintain_order=True).agg("action")
    return sequences.with_columns(pl.col("action").hash())


def _has_excess_matches(train: pl.DataFrame, test: pl.DataFrame, tolerance: float) -> bool:
    if train.is_empty() or test.is_empty():
        return False
    repeat_rate = 1 - train.n_unique() / train.height
    # Pairing each identity with the action of another measures how often rows match by chance.
    others = test[np.roll(np.arange(test.height), test.height // 2)]
    control = test.with_columns(others["action"]).filter(test["identity"] != others["identity"])
    chance_rate = _count_matches(train, control) / max(control.height, 1)
    max_rate = 1 - (1 - tolerance) * ((1 - repeat_rate) * (1 - chance_rate)) ** EXPECTED_RATE_FACTOR
    margin = STANDARD_ERROR_COUNT * sqrt(max_rate * (1 - max_rate) / test.height)
    return _count_matches(train, test) / test.height > max_rate + margin


def _count_matches(train: pl.DataFrame, test: pl.DataFrame) -> int:
    return test.join(train, on=["identity", "action"], how="semi").height
