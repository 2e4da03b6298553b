"""Assembles the worker from the Faust app, the background tasks and the HTTP server, and runs it until it stops."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Any

from aiokafka import TopicPartition

from nextpick.config.model_specs import may_read_user_metadata
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.runtime import select_backend
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.faust.app import FetchApp, create_app
from nextpick.streams.faust.consumer import ConsumerCallbacks
from nextpick.streams.http.addresses import Address, get_advertised_url
from nextpick.streams.http.dashboard.health import WorkerHealth
from nextpick.streams.http.placements import PlacementHandler
from nextpick.streams.http.server import serve_http
from nextpick.streams.ingest.metadata_topics import CatalogueConsumer
from nextpick.streams.kafka.compaction import roll_idle_segments_periodically
from nextpick.streams.kafka.connections import open_client, open_producer
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics, ensure_topics
from nextpick.streams.worker.local_state.directory import StateDirectory
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.offsets import OffsetTracker
from nextpick.streams.worker.processor import Processor
from nextpick.streams.worker.session_table import SessionTable
from nextpick.streams.worker.tasks.cold_start_matching import match_cold_start_items
from nextpick.streams.worker.tasks.feedback_publisher import FeedbackPublisher
from nextpick.streams.worker.tasks.import_follower import ImportFollower
from nextpick.streams.worker.tasks.rules_watcher import reload_rules
from nextpick.streams.worker.tasks.shadow_scoring import score_shadow_releases
from nextpick.streams.worker.tasks.state_maintenance import StateMaintenance
from nextpick.streams.worker.tasks.store_follower import StoreFollower
from nextpick.streams.worker.truncation import RecordTruncator
from nextpick.streams.worker.watchdog import Watchdog

log = logging.getLogger(__name__)

DRAIN_MARGIN_SECONDS = 13  # added to group_timeout, for which a rebalance can delay the drain


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._topics, self._metrics = settings, Topics.from_settings(settings), WorkerMetrics()
        self._store = ObjectStore(settings.store)
        self._erasures, self._catalogue, self._online_counts = ErasureLog(self._store), Catalogue(), OnlineCounts()
        self._routers = {
            name: FeedRouter(name, settings, self._catalogue, self._online_counts)
            for name in settings.get_served_feeds()
        }
        self._backend = select_backend(settings.device)
        self._stop_requested = asyncio.Event()
        self._has_begun_joining = False
        self._has_been_ready = False

    async def run(self, http_address: Address | None) -> None:
        """Serve until SIGTERM or SIGINT, then drain. Any unexpected error ends the process."""
        serve_task = asyncio.create_task(self._serve(http_address))

        def request_stop() -> None:
            self._stop_requested.set()
            if not self._has_begun_joining:
                serve_task.cancel()  # there is nothing to drain, and Kafka may be slow to respond

        for signal_number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(signal_number, request_stop)
        await asyncio.wait([serve_task])
        if not (self._stop_requested.is_set() and serve_task.cancelled()):
            serve_task.result()

    async def _serve(self, http_address: Address | None) -> None:
        settings, topics, metrics, routers = self._settings, self._topics, self._metrics, self._routers.values()
        advertised_url = get_advertised_url(settings, http_address)
        log.info("Scoring on %s", self._backend.provider)
        sys.setswitchinterval(0.001)  # so that a thread that loads a release yields the GIL soon
        # Neither recovery nor the hot path creates cycles, and a full collection would traverse every session.
        gc.set_threshold(100_000, 10, 100)
        async with AsyncExitStack() as resources:
            kafka_producer = await resources.enter_async_context(open_producer(settings))
            producer = BufferedProducer(kafka_producer, RecordTruncator(topics, metrics).truncate_record)
            counts = await ensure_topics(settings)
            processor = Processor(settings, counts, routers, self._online_counts, self._erasures, producer, metrics)
            watchdog = Watchdog(await resources.enter_async_context(open_client(settings)), topics.events, counts)
            app = self._create_app(processor, producer, watchdog, advertised_url)
            if settings.state_directory:
                topic_id_hash = (await watchdog.fetch_topic_id_hashes())[topics.sessions]
                state_directory = StateDirectory(Path(settings.state_directory), topics.sessions, topic_id_hash)
                processor.session_table.state_directory = state_directory
            state_maintenance = StateMaintenance(
                processor.session_table, self._erasures, app.is_consuming_inputs, app.rejoin_group
            )
            store_follower = StoreFollower(settings, self._store, self._erasures, routers, self._backend, metrics)
            feedback_publisher = FeedbackPublisher(topics.feedback, routers, producer, metrics)
            catalogue_consumer = CatalogueConsumer(
                settings, self._catalogue, producer, processor.dead_letters.publish_record
            )
            self._bind_gauges(app, processor.session_table, store_follower)
            placements = await resources.enter_async_context(aclosing(await PlacementHandler.create(settings, metrics)))
            if http_address:
                health = WorkerHealth(
                    self._routers,
                    is_ready=app.is_consuming_inputs,
                    get_lag=app.get_lag,
                    get_kafka_error=watchdog.get_last_error,
                    get_failed_releases=store_follower.get_failed_releases,
                )
                http_server = serve_http(
                    http_address,
                    settings=settings,
                    routers=self._routers,
                    session_table=processor.session_table,
                    placements=placements,
                    producer=producer,
                    metrics=metrics,
                    store=self._store,
                    partition_counts=counts,
                    health=health,
                    has_started=lambda: self._has_been_ready,
                    get_owner_urls=partial(app.get_owner_urls, topics.sessions),
                )
                await resources.enter_async_context(http_server)
            gc.disable()  # A collection would traverse the releases' item metadata, which has no cycles.
            store_follower.load_initial_state()
            gc.freeze()
            gc.enable()
            needs_users = any(may_read_user_metadata(name) for router in routers for name in router.feed.models)
            withholding, withheld_items = processor.withholding, processor.session_table.withheld_items
            import_follower = ImportFollower(settings, self._store, withheld_items, withholding.get_negative_threshold)
            followers = catalogue_consumer, withholding, import_follower, processor.count_exchange
            coroutines = [
                self._join_group(app, [follower.caught_up for follower in followers]),
                producer.run(),
                catalogue_consumer.run(include_users=needs_users),
                withholding.follow_topic(),
                withholding.expire_entries_periodically(),
                processor.count_exchange.follow_topic(),
                processor.count_exchange.publish_periodically(),
                import_follower.run(store_follower.get_change_count),
                *store_follower.create_coroutines(),
                *state_maintenance.create_coroutines(),
                reload_rules(self._routers),
                *placements.create_coroutines(),
                feedback_publisher.run(),
                score_shadow_releases(routers, metrics),
                match_cold_start_items(routers),
                roll_idle_segments_periodically(settings),
                watchdog.poll_topics(),
                watchdog.detect_stalls(app.get_progress),
            ]
            before_drain = feedback_publisher.publish_metrics, processor.count_exchange.publish_messages
            try:
                await self._run_until_stopped(app, coroutines, before_drain)
            except NextpickError:
                resources.pop_all()  # closing the producer would wait for Kafka, which may be the cause of the failure
                processor.session_table.invalidate()
                raise
            finally:
                processor.session_table.release_partitions(set())

    async def _run_until_stopped(
        self, app: FetchApp, coroutines: list[Coroutine[Any, Any, None]], before_drain: Iterable[Callable[[], None]]
    ) -> None:
        """Run `coroutines` until a stop is requested and `app` has drained. Raise NextpickError at any failure."""
        tasks = [asyncio.create_task(_run_reporting_failure(app, coroutine)) for coroutine in coroutines]
        stop_task, failure_task = (asyncio.create_task(event.wait()) for event in (self._stop_requested, app.failed))
        await asyncio.wait([stop_task, failure_task], return_when=asyncio.FIRST_COMPLETED)
        if not app.failure:
            for publish in before_drain:
                publish()
            drain_task = asyncio.create_task(_run_reporting_failure(app, app.stop()))
            drain_timeout = self._settings.group_timeout + DRAIN_MARGIN_SECONDS
            await asyncio.wait([drain_task, failure_task], timeout=drain_timeout, return_when=asyncio.FIRST_COMPLETED)
            if not drain_task.done():
                app.report_failure(TimeoutError(f"Could not drain in {drain_timeout:g} s"))
        if isinstance(app.failure, NextpickError):
            raise app.failure
        if app.failure:
            log.error("Unexpected error", exc_info=app.failure)
            raise NextpickError(f"The worker stopped: {app.failure!r}. Restart it to recover.")
        for task in *tasks, stop_task, failure_task:
            task.cancel()

    def _create_app(self, processor: Processor, producer: BufferedProducer, watchdog: Watchdog, url: str) -> FetchApp:
        callbacks = ConsumerCallbacks(
            fetch_topic_id_hashes=watchdog.fetch_topic_id_hashes,
            on_partitions_ready=partial(self._on_partitions_ready, processor),
            write_checkpoint=processor.checkpointer.write_checkpoint,
            on_records_lost=self._on_records_lost,
        )
        session_table, report_mismatch = processor.session_table, self._metrics.feeds_mismatch.set
        return create_app(
            self._settings, callbacks, processor.process_batch, session_table, producer, url, report_mismatch
        )

    def _bind_gauges(self, app: FetchApp, session_table: SessionTable, store_follower: StoreFollower) -> None:
        metrics = self._metrics
        metrics.execution_provider.labels(self._backend.provider).set(1)
        metrics.releases_in_step.set_function(store_follower.is_up_to_date)
        metrics.lag.set_function(app.get_lag)
        metrics.sessions.set_function(session_table.count_sessions)
        metrics.profiles.set_function(session_table.count_profiles)
        metrics.state_failing_partitions.set_function(lambda: len(session_table.find_failing_partitions()))
        metrics.catalogue_items.set_function(lambda: len(self._catalogue.rows))
        metrics.counted_items.set_function(lambda: len(self._online_counts.slots))
        for feed, router in self._routers.items():
            if router.ranker_model:
                metrics.ranker_active.labels(feed).set_function(partial(getattr, router.ranker_model.gain, "is_active"))

    async def _join_group(self, app: FetchApp, caught_up_events: list[asyncio.Event]) -> None:
        # Joining earlier would recommend unavailable or withheld items, and stall partitions that others could serve.
        for caught_up in caught_up_events:
            await caught_up.wait()
        self._has_begun_joining = True
        await app.start()

    def _on_partitions_ready(self, processor: Processor, offset_tracker: OffsetTracker | None) -> None:
        if offset_tracker:
            processor.begin_epoch(offset_tracker.topic_id_hashes[self._topics.events], offset_tracker.claim_time)
        log.info("Serving partitions %s", processor.session_table.owned_partitions)
        if self._has_been_ready:
            return
        self._has_been_ready = True
        gc.collect()
        gc.freeze()
        print("Worker ready", flush=True)

    def _on_records_lost(self, topic_partition: TopicPartition, record_count: int) -> None:
        if record_count > 0:
            log.error("Kafka deleted %d records of %s:%d before they were read", record_count, *topic_partition)
            self._metrics.lost.inc(record_count)


async def _run_reporting_failure(app: FetchApp, coroutine: Coroutine[Any, Any, None]) -> None:
    try:
        await coroutine
    except Exception as error:
        app.report_failure(error)
