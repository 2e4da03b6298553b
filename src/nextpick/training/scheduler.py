"""The trainer as a service: it updates the history, runs training rounds on a timer, and monitors canaries."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial

from aiokafka.errors import KafkaError

from nextpick.config.feeds import DEFAULT_FEED, Feed
from nextpick.config.settings import Settings
from nextpick.config.tls import AuthenticationError
from nextpick.errors import NextpickError
from nextpick.records.metadata import SideFeatures
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.history import History
from nextpick.storage.history_deletion import expire_events
from nextpick.storage.impressions import ImpressionHistory
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.feedback_consumer import FeedbackConsumer
from nextpick.streams.ingest.history_update import update_history
from nextpick.streams.ingest.metadata_topics import read_side_features
from nextpick.streams.kafka.connections import BrokerUnavailableError
from nextpick.training.background_processes import Throttle
from nextpick.training.canary_monitor import CanaryMonitor
from nextpick.training.feed_groups import train_feeds, train_feeds_in_subprocess
from nextpick.training.params_watcher import ParamsWatcher
from nextpick.training.report_refresher import ReportRefresher
from nextpick.training.results import Rejected, Released, RoundResult, Skipped, convert_status
from nextpick.training.scrubbing import scrub_releases
from nextpick.utils.progress import ProgressCallback
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

# However long the interval between rounds, events are copied to the history before Kafka's retention deletes them.
MAX_COPY_INTERVAL_SECONDS = 3600

FeedGroup = dict[str, Feed]


class TrainingScheduler:
    """Trains three groups concurrently: the default feed, the other configured feeds, and the unserved feeds."""

    def __init__(
        self,
        feeds: Mapping[str, Feed],
        side_features: SideFeatures,
        settings: Settings,
        on_progress: ProgressCallback,
        on_result: Callable[[RoundResult], None],
    ) -> None:
        """`side_features` come from files. Records in the metadata topics override them."""
        store, served = ObjectStore(settings.store), settings.get_served_feeds()
        self._settings, self._on_progress, self._on_result = settings, on_progress, on_result
        self._history, self._history_lock = History(store), asyncio.Lock()
        self._file_features = self._side_features = side_features
        self._feedback, self._report_refresher = FeedbackConsumer(settings), ReportRefresher(settings)
        self._monitors = {name: CanaryMonitor(RolloutLog(store, name), self._feedback) for name in served}
        self._throttle = Throttle()  # of the unserved feeds, while the default feed trains
        groups: list[FeedGroup] = [{}, {}, {}]
        for name, feed in feeds.items():
            groups[(name != DEFAULT_FEED) + (name not in served)][name] = feed
        self._groups = [group for group in groups if group]

    async def run_once(self) -> list[RoundResult]:
        """Run one round of every feed, and wait until each new release's canary has ended."""
        async with self._run_monitors():
            kafka_error = await self._update_history()
            results = await asyncio.gather(*(self._run_group_once(group, kafka_error) for group in self._groups))
        return [result for group_results in results for result in group_results]

    async def run_periodically(self, interval_seconds: float) -> None:
        async with self._run_monitors():
            rounds = (self._run_group_periodically(group, interval_seconds) for group in self._groups)
            await asyncio.gather(self._report_refresher.run(), *rounds)

    async def _run_group_once(self, group: FeedGroup, kafka_error: NextpickError | None) -> list[RoundResult]:
        await self._wait_for_canaries(group)
        final_results = []
        for result in [result async for result in self._train_group(group)]:
            if isinstance(result, Released | Rejected) and (monitor := self._monitors.get(result.feed_name)):
                status = (await monitor.wait_for_canary_end()).releases.get(result.release_id, result.status)
                result = convert_status(result.feed_name, result.release_id, status)
            if kafka_error and isinstance(result, Skipped) and not result.has_insufficient_data:
                raise kafka_error  # Kafka may hold the events that the round lacked.
            self._on_result(result)
            final_results.append(result)
        return final_results

    async def _run_group_periodically(self, group: FeedGroup, interval_seconds: float) -> None:
        last_trained_entry, watcher = 0, ParamsWatcher(group)
        while True:
            next_round_time = time.monotonic() + interval_seconds
            try:
                await self._wait_for_canaries(group)
                await self._update_history()
                has_new_params = await run_in_thread(watcher.reload_params)
                # The other groups need a child process, which is too costly to start with nothing new.
                if DEFAULT_FEED in group or has_new_params or self._history.state.newest_entry > last_trained_entry:
                    last_trained_entry = self._history.state.newest_entry
                    async for result in self._train_group(watcher.feeds):
                        self._on_result(result)
            except AuthenticationError:
                raise
            except Exception as error:  # The next round may succeed, and a canary still needs its monitor.
                log.error("This round failed: %s", error, exc_info=not isinstance(error, NextpickError))
            await self._copy_events_until(next_round_time)

    async def _copy_events_until(self, end_time: float) -> None:
        """Wait until the monotonic `end_time`, updating the history every MAX_COPY_INTERVAL_SECONDS."""
        while (remaining_seconds := end_time - time.monotonic()) > MAX_COPY_INTERVAL_SECONDS:
            await asyncio.sleep(MAX_COPY_INTERVAL_SECONDS)
            try:
                await self._update_history()
            except AuthenticationError:
                raise
            except NextpickError as error:
                log.error("The history could not be updated: %s", error)
        await asyncio.sleep(remaining_seconds)

    async def _train_group(self, group: FeedGroup) -> AsyncIterator[RoundResult]:
        for name in group.keys() & self._monitors.keys():
            await self._monitors[name].record_online_metrics()
        async with self._history_lock:
            inputs = group, deepcopy(self._history), self._side_features, self._settings
        if DEFAULT_FEED in group:
            with self._throttle.activate():
                result = await run_in_thread(lambda: next(train_feeds(*inputs, self._on_progress)))
            yield result
        else:
            is_served = bool(group.keys() & self._monitors.keys())
            async for result in train_feeds_in_subprocess(*inputs, None if is_served else self._throttle):
                yield result

    async def _update_history(self) -> NextpickError | None:
        """Copy new events and metadata. A Kafka error is returned, because training can use the stored history."""
        async with self._history_lock:
            for history in self._history, ImpressionHistory(self._history.store):
                await run_in_thread(partial(expire_events, history, self._settings.retention))
            await run_in_thread(self._history.merge_parts)
            try:
                if any(counts := await update_history(self._history, self._settings)):
                    log.info("Copied %d events and %d impressions to the history", *counts)
                self._report_refresher.request_refresh()
                files = self._file_features
                topics = await read_side_features(self._settings, files)
                self._side_features = SideFeatures(files.items | topics.items, files.users | topics.users)
            except (KafkaError, BrokerUnavailableError) as error:
                log.warning("The history could not be updated: %s", error)
                return NextpickError(str(error))
            finally:
                # Erasures apply to every stored release, whether or not any feed has new events.
                await run_in_thread(partial(scrub_releases, self._history, self._side_features, self._settings))
        return None

    async def _wait_for_canaries(self, group: FeedGroup) -> None:
        for name in group.keys() & self._monitors.keys():
            await self._monitors[name].wait_for_canary_end()

    @asynccontextmanager
    async def _run_monitors(self) -> AsyncIterator[None]:
        coroutines = self._feedback.run(), *(monitor.run() for monitor in self._monitors.values())
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
