"""Replays a test log through real workers, and scores the lists that they publish."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np
import polars as pl

from benchmarks.datasets import Dataset
from nextpick.config.settings import Settings
from nextpick.evaluation.cases import ItemTable, build_next_item_cases
from nextpick.evaluation.predictions import find_target_ranks
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.evaluation.splits import TIME_ORDER, split_events
from nextpick.evaluation.stream import HOUR_SECONDS, StreamReplay
from nextpick.utils.arrays import Ints
from tests.support.deployment import Deployment
from tests.support.load import decode_recommendation

K = 20
MAX_UNANSWERED_EVENTS = 50  # so that no worker gets far ahead of another in event time
STALL_TIMEOUT_SECONDS = 60


class StreamLog:
    """The first `hour_count` hours of a dataset's test events, and their cases. An event's id is its row."""

    def __init__(self, dataset: Dataset, settings: Settings, hour_count: float) -> None:
        events = dataset.read_events("test")
        self.start_time = events["timestamp"].min()
        events = events.filter(pl.col("timestamp") < self.start_time + hour_count * HOUR_SECONDS)
        self._training_sessions, self.sessions = split_events(
            "stream", dataset.read_events("train"), events, settings.session_timeout
        )
        self.cases = build_next_item_cases(self.sessions, item_table=ItemTable(events["item_id"]))
        self._offline_replay = StreamReplay(self.sessions, self.cases, settings, K)

    def iter_events(self) -> Iterator[dict[str, Any]]:
        events = self.sessions.with_columns(event_id=pl.int_range(pl.len())).sort(TIME_ORDER)
        return events.select("event_id", "session_id", "user_id", "item_id", "timestamp").iter_rows(named=True)

    def predict_with_counting(self) -> Ints:
        return self._offline_replay.predict_with_counting(self._training_sessions)

    def summarize_lists(self, lists: Ints) -> dict[str, Any]:
        """Return the metrics of `lists` [cases, K] over all cases, by hour, and as the mean of the hours."""
        hours = list(self._offline_replay.summarize_hours(lists, [K]).values())
        means = {name: np.mean([hour[name] for hour in hours]) for name in (f"recall@{K}", f"mrr@{K}")}
        return {"all": summarize_ranks(find_target_ranks(self.cases, lists)), "hours": hours, "mean": means}

    def summarize_interval(self, lists: Ints, start_time: float, seconds: float) -> dict[str, float]:
        """Return the metrics of those `lists` that answered an event in the `seconds` from `start_time`."""
        timestamps = self.sessions["timestamp"].to_numpy()[self.cases.target_rows - 1]
        is_selected = (start_time <= timestamps) & (timestamps < start_time + seconds)
        return summarize_ranks(find_target_ranks(self.cases, lists)[is_selected])


class PacedReplay:
    """Like a visitor, it sends a session's next event only after the list for the one before has been published."""

    def __init__(self, deployment: Deployment, log: StreamLog, events_per_second: float) -> None:
        self._deployment, self._log, self._interval = deployment, log, 1 / events_per_second
        self._producer, self._consumer = deployment.create_producer(**{"linger.ms": 1}), deployment.create_consumer()
        self._lists = np.zeros((log.sessions.height, K), np.int64)  # by event id
        self._unanswered_ids: set[int] = set()

    @property
    def lists(self) -> Ints:
        """For each case, the list that was published before it."""
        return self._lists[self._log.cases.target_rows - 1]

    def send_events(self, start_time: float = 0, end_time: float = np.inf) -> None:
        """Send the events from `start_time` until `end_time`, and wait for their lists."""
        send_time, unanswered_ids = time.monotonic(), self._unanswered_ids
        session_indices = self._log.sessions["session"].to_list()
        for event in self._log.iter_events():
            if start_time <= event["timestamp"] < end_time:
                event_id = event["event_id"]
                previous_id = event_id - 1 if session_indices[event_id - 1] == session_indices[event_id] else None
                self._poll_until(lambda due=send_time: time.monotonic() >= due)
                self._poll_until(lambda awaited=previous_id: awaited not in unanswered_ids)
                self._poll_until(lambda: len(unanswered_ids) < MAX_UNANSWERED_EVENTS)
                self._deployment.produce_event(self._producer, event)
                unanswered_ids.add(event_id)
                # After a stall, only a short burst catches up.
                send_time = max(send_time, time.monotonic() - MAX_UNANSWERED_EVENTS * self._interval) + self._interval
        self._poll_until(lambda: not unanswered_ids)

    def _poll_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"No list for {STALL_TIMEOUT_SECONDS} s.\n{self._deployment.read_logs()}")
            self._producer.poll(0)
            for message in self._consumer.consume(1000, 0.005):
                record = decode_recommendation(message.value())
                # A list that is published again after a crash comes too late for its visitor.
                if (event_id := int(record.event_id)) in self._unanswered_ids:
                    self._unanswered_ids.remove(event_id)
                    item_ids = msgspec.json.decode(record.items)
                    self._lists[event_id, : len(item_ids)] = self._log.cases.item_table.get_indices(item_ids)
