"""The demo's events: those to train on, and those to send."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from nextpick.data.event_files import EVENT_FRAME_SCHEMA, EventFile
from nextpick.data.sequences import sessionize, split_newest_sessions
from nextpick.demo.hit_rates import WINDOW_SIZE
from nextpick.demo.metrics import DemoMetrics
from nextpick.demo.shoppers import generate_past_orders
from nextpick.demo.simulator import ShopSimulator, generate_item_metadata
from nextpick.demo.storefront import run_shoppers
from nextpick.streams.kafka.sending import iter_event_records

SIMULATED_TRAINING_EVENTS, PAST_ORDER_COUNT = 20_000, 5000
REPLAYED_FRACTION = 0.2
SIMULATED_RATE, MIN_REPLAY_RATE, MAX_REPLAY_RATE = 600, 50, 2000  # events per second
SHIFT_FRACTION = 0.2  # of the duration, after which the simulated preferences shift
MAX_OVERTIME_SECONDS = 120  # lets a short run, or a busy machine, still show the update that follows the shift
CONDITION_INTERVAL = 50  # events between two checks of whether a stage of the run has ended

Records = Iterator[dict[str, Any]]


class SimulatedTraffic:
    def __init__(self, seed: int, session_timeout: float, duration_seconds: float) -> None:
        self._simulator, self._duration_seconds = ShopSimulator(seed), duration_seconds
        self._seed, self._shopper_events = seed, deque[dict[str, Any]]()
        self.name, self.events_per_second = "a simulated shop", float(SIMULATED_RATE)
        self.item_metadata = list(generate_item_metadata())
        events = pl.DataFrame(list(islice(self.iter_idle_events(), SIMULATED_TRAINING_EVENTS)), EVENT_FRAME_SCHEMA)
        timestamp = time.time() - (pl.len() - pl.int_range(pl.len())) / SIMULATED_RATE
        events = events.with_columns(event_type=pl.lit("view"), timestamp=timestamp, arrived=timestamp)
        self.training_sessions = sessionize(events, session_timeout)

    def write_past_orders(self, path: Path) -> None:
        pl.DataFrame(list(generate_past_orders(PAST_ORDER_COUNT, random.Random(self._seed)))).write_csv(path)

    async def run_shoppers(self, worker_url: str) -> None:
        """Run shoppers until cancelled. `iter_events` yields their events."""
        await run_shoppers(worker_url, self._simulator, self._shopper_events, self._seed)

    def iter_events(self, metrics: DemoMetrics, on_notice: Callable[[str], None]) -> Records:
        """Yield events for the duration, and then until a release trained after the shift has passed its canary."""
        hit_rates, events = metrics.hit_rates, self._merge_events()
        shift_time = metrics.start_time + self._duration_seconds * SHIFT_FRACTION
        end_time = metrics.start_time + self._duration_seconds

        def iter_until(condition: Callable[[], bool]) -> Records:
            while not condition() and time.monotonic() < end_time + MAX_OVERTIME_SECONDS:
                yield from islice(events, CONDITION_INTERVAL)

        def is_finished() -> bool:
            return time.monotonic() > end_time and hit_rates.has_retrained_release()

        hit_rates.start_phase("old tastes")
        yield from iter_until(
            lambda: time.monotonic() > shift_time and hit_rates.get_recent_rates().case_count >= WINDOW_SIZE
        )
        hit_rates.start_phase("new tastes")
        self._simulator.shift_preferences()
        shift_time = time.monotonic()
        on_notice("The simulated shop's tastes shift. The live release was trained on the old ones.")
        yield from iter_until(lambda: hit_rates.has_ranker_recovered() or is_finished())
        if hit_rates.has_ranker_recovered():
            rates = hit_rates.get_recent_rates()
            on_notice(
                f"{time.monotonic() - shift_time:.0f} s after the shift, the online ranker has the hit rate back at "
                f"{rates.published:.0%}. Without it, the hit rate is {rates.release_alone:.0%}."
            )
        yield from iter_until(is_finished)

    def iter_idle_events(self) -> Records:
        """Return the events that keep the dashboard's charts moving after the run."""
        return self._simulator.generate_events()

    def _merge_events(self) -> Records:
        """Yield the shoppers' events as they occur, and other visitors' page views in between."""
        page_views = self._simulator.generate_events()
        while True:
            yield self._shopper_events.popleft() if self._shopper_events else next(page_views)


class ReplayedTraffic:
    """Trains on the older sessions of `file`, and replays the rest."""

    def __init__(self, file: EventFile, session_timeout: float, duration_seconds: float) -> None:
        split = split_newest_sessions(sessionize(file.read_events(), session_timeout), REPLAYED_FRACTION)
        self._events = split.newest.sort("moment", maintain_order=True).select(EVENT_FRAME_SCHEMA.names())
        self.name, self.training_sessions, self._duration_seconds = file.path.name, split.older, duration_seconds
        self.events_per_second = min(MAX_REPLAY_RATE, max(MIN_REPLAY_RATE, self._events.height / duration_seconds))
        self.item_metadata: list[dict[str, Any]] = []

    def iter_events(self, metrics: DemoMetrics, on_notice: Callable[[str], None]) -> Records:
        metrics.hit_rates.start_phase("replayed")
        for event in iter_event_records(self._events):
            if time.monotonic() - metrics.start_time > self._duration_seconds:
                return
            yield event

    def iter_idle_events(self) -> Records:
        return iter(())
