"""The train and test events of an `evaluate` task."""

import logging
from math import inf
from typing import Literal, NamedTuple

import polars as pl

from nextpick.config.event_types import EventTypes
from nextpick.data.orders import ORDER_REQUIREMENT, build_orders
from nextpick.data.sequences import SESSION_USER_ID, sessionize, split_newest_sessions
from nextpick.errors import NextpickError
from nextpick.storage.duplicates import find_duplicates

log = logging.getLogger(__name__)

Task = Literal["next", "stream", "last", "basket", "topn", "rating"]

SESSION_TASKS = "next", "stream"  # a case is an event after the first of its session
GLOBAL_TEST_FRACTION = 0.1  # of all events, in SESSION_TASKS; of all orders, in the task `basket`
USER_TEST_FRACTION = 0.2  # of each user's events, in the tasks `topn` and `rating`
TIME_ORDER = "moment", "timestamp", "position"
ANONYMOUS_PREFIX = "\0"


class TrainTestSplit(NamedTuple):
    """Sessionized events. The column `user_key` is the user id, or else ANONYMOUS_PREFIX and the session id.

    A test event whose `is_target` is false is only an input for the later events of its session.
    """

    train: pl.DataFrame
    test: pl.DataFrame


def split_events(
    task: Task,
    events: pl.DataFrame,
    test_events: pl.DataFrame | None,
    session_timeout: float,
    event_types: EventTypes | None = None,
) -> TrainTestSplit:
    """Hold out the newest `events`, by row order if there are no timestamps, unless `test_events` is given.

    In the task `basket`, the sessions of the result are orders, and `event_types` identifies their purchases.
    """
    sessions = _sessionize(task, events, session_timeout, event_types)
    if test_events is not None:
        test = _sessionize(task, test_events, session_timeout, event_types)
        return TrainTestSplit(sessions, test.with_columns(is_target=True))
    if task == "basket":
        train, test = split_newest_sessions(sessions, GLOBAL_TEST_FRACTION)
        return TrainTestSplit(train, test.with_columns(is_target=True))
    event_count = pl.len().cast(pl.Int64)
    test_count = (event_count * (GLOBAL_TEST_FRACTION if task in SESSION_TASKS else USER_TEST_FRACTION)).round().clip(1)
    is_newest = pl.int_range(pl.len()) >= (event_count - (1 if task == "last" else test_count)).clip(1)
    # If the log is sorted by user, or its users come and go, a global cut would leave only unknown users to test.
    is_newest = is_newest if task in SESSION_TASKS else is_newest.over("user_key")
    labelled = sessions.with_row_index("row").sort(TIME_ORDER).with_columns(is_target=is_newest).sort("row").drop("row")
    if not labelled["is_target"].any():
        raise NextpickError("No user or session in the log has a second event, so there is nothing to predict.")
    # A session that spans the cut is trained on up to the cut, and tested on after it.
    is_target = pl.col("is_target")
    is_test = is_target.any().over("session") if task in SESSION_TASKS else is_target
    return TrainTestSplit(labelled.filter(~is_target), labelled.filter(is_test))


def _sessionize(
    task: Task, events: pl.DataFrame, session_timeout: float, event_types: EventTypes | None
) -> pl.DataFrame:
    distinct_events = events.filter(~find_duplicates(events.with_columns(entry=0)))
    sessions = sessionize(distinct_events.with_row_index("position"), session_timeout)
    if duplicate_count := events.height - sessions.height:
        log.info("Dropped %d duplicate rows of %d", duplicate_count, events.height)
    if task == "basket" and (sessions := build_orders(sessions, event_types or EventTypes())).is_empty():
        raise NextpickError(f"A log has no purchases. The task basket needs {ORDER_REQUIREMENT}.")
    user_key = pl.coalesce(SESSION_USER_ID, pl.lit(ANONYMOUS_PREFIX) + pl.col("session_id"))
    sessions = sessions.with_columns(user_key=user_key)
    if task != "last":
        return sessions
    # Leave-one-out reads all events of a user as one sequence, however long the gaps between them.
    by_user = sessions.with_columns(user_id=SESSION_USER_ID).sort("position")
    by_user = by_user.with_columns(session_id=pl.when(pl.col("user_id").is_null()).then("session_id"))
    return sessionize(by_user, inf)
