"""Reads the events that the report needs from the history, one part at a time and with hashed ids."""

from collections.abc import Iterator

import polars as pl

from nextpick.config.event_types import EventTypes, canonicalize_event_type
from nextpick.config.settings import Settings
from nextpick.reporting.visitors import SESSION_KEY, find_logins, hash_ids
from nextpick.storage.duplicates import find_duplicates
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.history import History
from nextpick.storage.history_parts import PART_SCHEMA

# `interest` is any other positive event, and `rejection` any other negative one.
ACTION = pl.Enum(["interest", "cart", "purchase", "refund", "return", "rejection", "passive"])
IS_POSITIVE = pl.col("action").is_in(["interest", "cart", "purchase"])
IS_REFUND = pl.col("action").is_in(["refund", "return"])

_ID_COLUMNS = "item_id", "event_id", "session_id", "user_id", "recommendation_id", "order_id"
_MILLISECOND, _MICROSECOND = 1e-3, 1e-6


class ActionReader:
    """Reads the events from the epoch time `start_time` on. Each method may raise `PartReplacedError`."""

    def __init__(self, history: History, settings: Settings, start_time: float) -> None:
        self._history, self._event_types, self._start_time = history, settings.create_event_types(), start_time

    def read_actions(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the distinct clicks, cart events, purchases and refunds, and the logins of all events."""
        is_click = IS_POSITIVE & pl.col("recommendation_id").is_not_null()
        is_needed = is_click | pl.col("action").is_in(["cart", "purchase"]) | IS_REFUND
        actions, logins = [], []
        for events in self._iter_parts():
            actions.append(events.filter(is_needed).rechunk())
            logins.append(find_logins(events.lazy()))
        return _drop_duplicates(pl.concat(actions)), pl.concat(logins)

    def read_activity(self, session_keys: pl.Series) -> pl.DataFrame:
        """Return the `session_key` and `time` of each event that extends one of the sessions `session_keys`."""
        is_selected = SESSION_KEY.is_in(session_keys.implode()) & (pl.col("action") != "passive")
        return pl.concat(
            events.filter(is_selected).select("time", session_key=SESSION_KEY) for events in self._iter_parts()
        )

    def _iter_parts(self) -> Iterator[pl.DataFrame]:
        history = self._history
        yield self._convert_events(pl.DataFrame(schema=PART_SCHEMA))  # An empty history still needs the schema.
        for part in list(history.state.parts.values()):
            if part.end_time >= self._start_time:
                events = history.read_part(part)
                if history.has_pending_erasures:
                    events = drop_erased_events(events, history.erasures)
                yield self._convert_events(events)

    def _convert_events(self, events: pl.DataFrame) -> pl.DataFrame:
        actions = {name: _classify_action(name, self._event_types) for name in events["event_type"].unique()}
        action = pl.col("event_type").replace_strict(actions, default="interest", return_dtype=ACTION)
        # Order exports record a cancellation or a discount as a purchase with a negative amount.
        is_credit_note = (action == "purchase") & (pl.min_horizontal("value", "quantity") < 0)
        return events.select(
            *hash_ids(*_ID_COLUMNS, "event_type"),
            "timestamp",
            "arrived",
            "entry",
            "rating",
            "quantity",
            "value",
            "context",
            time=pl.coalesce("timestamp", "arrived"),
            action=pl.when(is_credit_note).then(pl.lit("refund", ACTION)).otherwise(action),
            is_credit_note=is_credit_note.fill_null(False),
        ).filter(pl.col("time") >= self._start_time)


def _classify_action(event_type: str, event_types: EventTypes) -> str:
    meaning, name = event_types.get_meaning(event_type), canonicalize_event_type(event_type)
    if meaning.is_purchase:
        return "purchase"
    if name in ("refund", "return"):
        return name
    if meaning.polarity == "positive":
        return "cart" if name == "cart" else "interest"
    return "passive" if meaning.polarity == "passive" else "rejection"


def _compute_max_time() -> pl.Expr:
    """Return the latest time at which an event can have happened, given the resolution of its timestamp.

    Senders truncate timestamps to seconds or milliseconds, and Kafka to milliseconds. By `time` alone, a purchase
    would then precede the impression or the click that it follows.
    """
    time = pl.col("time")
    is_whole_millisecond = (time - time.round(3)).abs() < _MICROSECOND / 2
    resolution = pl.when(time % 1 == 0).then(1).when(is_whole_millisecond).then(_MILLISECOND).otherwise(0)
    return pl.max_horizontal(
        time, pl.min_horizontal(time + resolution, pl.col("arrived") + _MILLISECOND) - _MICROSECOND
    )


def _drop_duplicates(actions: pl.DataFrame) -> pl.DataFrame:
    """Keep the earliest copy of an event. A resent one may have another timestamp, but has its `event_id` or order."""
    actions = actions.sort("time", "entry", maintain_order=True)
    actions = actions.filter(~find_duplicates(actions))
    # The lines of a flattened order share an `event_id`, and some trackers number the events of each session from 1.
    session_key = pl.when(pl.col("order_id").is_null()).then(SESSION_KEY)
    # An order line can be refunded in equal parts, which only the sender's timestamps tell apart.
    has_own_timestamp = pl.col("timestamp").ne_missing(pl.col("arrived"))
    refund_time = pl.when(IS_REFUND, pl.col("event_id").is_null(), has_own_timestamp).then(pl.col("timestamp").round(3))
    identity = pl.struct(
        *("action", "event_id", "order_id", "item_id", "quantity", "value"),
        session_key=session_key,
        refund_time=refund_time,
    )
    has_no_id = pl.col("event_id").is_null() & pl.col("order_id").is_null()
    return actions.filter(has_no_id | identity.hash().is_first_distinct()).select(
        *("action", "time", "item_id", "session_id", "user_id", "recommendation_id", "order_id", "is_credit_note"),
        pl.col("quantity", "value").abs(),
        max_time=_compute_max_time(),
    )
