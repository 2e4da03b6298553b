"""The Faust app: an agent that processes fetches, and the session table with its changelog."""

import asyncio
import time
from collections.abc import Callable
from math import isinf
from typing import Any

import faust
from aiokafka.errors import InvalidSessionTimeoutError

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError, UsageError
from nextpick.streams.faust.assignor import create_assignor_class
from nextpick.streams.faust.consumer import ConsumerCallbacks, FetchConsumer
from nextpick.streams.faust.credentials import get_faust_credentials
from nextpick.streams.faust.faust_compat import BaseApp
from nextpick.streams.faust.feed_agreement import get_feed_set
from nextpick.streams.faust.fetch import Fetch, PassThroughSchema
from nextpick.streams.faust.table_store import SessionTableStore
from nextpick.streams.kafka.connections import MAX_IDLE_MS
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.batch_sizer import BatchSizer, RecordBatch
from nextpick.streams.worker.local_state.database import InvalidStateError
from nextpick.streams.worker.session_table import SessionTable
from nextpick.streams.worker.watchdog import ProgressIndicators

CHECKPOINT_INTERVAL_SECONDS = 0.5
METADATA_MAX_AGE_SECONDS = 2  # bounds the time until the group notices new partitions


class FetchApp(BaseApp):
    consumer_class = FetchConsumer

    def __init__(
        self, name: str, consumer_callbacks: ConsumerCallbacks, session_table: SessionTable, **settings: Any
    ) -> None:
        super().__init__(name, **settings)
        self.consumer_callbacks, self._session_table = consumer_callbacks, session_table
        self.forwarded_topic = ""  # set with the agent that reads it
        self.failure: BaseException | None = None  # the first error, after which nothing is committed
        self.failed = asyncio.Event()

    def is_consuming_inputs(self) -> bool:
        return self.has_consumer and self.consumer.is_consuming_inputs

    def get_lag(self) -> int:
        """Return the number of records in this worker's partitions that it has not fetched."""
        positions = self.consumer.get_input_positions()
        return self.consumer.offset_tracker.compute_lag(positions) if positions else 0

    def get_owner_urls(self, changelog_topic: str, partition: int) -> list[str]:
        """Return the URLs of the other workers to which the group has assigned `partition`."""
        return [
            url
            for url, partitions in self.assignor.table_metadata(changelog_topic).items()
            if partition in partitions.get(changelog_topic, ()) and url != str(self.conf.canonical_url)
        ]

    def get_progress(self) -> ProgressIndicators:
        """Return what the watchdog checks, or raise a fatal group error."""
        if self.has_consumer:
            self.consumer.check_group_errors()
        if self.is_consuming_inputs():
            tracker, merger = self.consumer.offset_tracker, self.consumer.partition_merger
            # A partition that waits for older records of other partitions is not fetched, and that is not a stall.
            return tracker.get_progress(excluded_partitions=merger.get_buffered_offsets()) if tracker else {}
        # A rebalance waits for a dead member until its session times out, and that wait is not a stall.
        if not self.started or time.monotonic() - self.consumer.input_pause_time < self.conf.broker_session_timeout:
            return {}
        changelog_offsets = self.tables.recovery.active_offsets.copy()
        return {"The group does not settle, or its changelog cannot be read.": changelog_offsets}

    def report_failure(self, error: BaseException) -> None:
        if isinstance(error, InvalidSessionTimeoutError):
            error = NextpickError(
                f"Kafka refuses a group_timeout of {self.conf.broker_session_timeout:g} s. Set it between the brokers' "
                "group.min.session.timeout.ms and group.max.session.timeout.ms."
            )
        self.failure = self.failure or error
        self.failed.set()
        self.consumer.pause_inputs()

    def restart_recovery(self) -> None:
        """Discard what has not been checkpointed, as a crash would, and recover without the invalid local files."""
        self._session_table.invalidate()
        self.rejoin_group()

    def rejoin_group(self) -> None:
        self.consumer.rejoin_group()

    def on_rebalance_start(self) -> None:
        self.consumer.pause_inputs()
        super().on_rebalance_start()

    def on_rebalance_end(self) -> None:
        # Faust also calls this at the end of a recovery that a newer rebalance has superseded.
        if self.assigned_rebalance_count == self.rebalancing_count and not (self.failure or self.should_stop):
            self.consumer.resume_inputs()
        super().on_rebalance_end()

    async def on_stop(self) -> None:
        self.consumer.pause_inputs()
        await super().on_stop()


def create_app(
    settings: Settings,
    consumer_callbacks: ConsumerCallbacks,
    process_batch: Callable[[RecordBatch], None],
    session_table: SessionTable,
    producer: BufferedProducer,
    advertised_url: str,
    report_feed_mismatch: Callable[[bool], None],
) -> FetchApp:
    """Create the app. The group sends `advertised_url` to every worker, which looks up sessions there."""
    topics = Topics.from_settings(settings)
    app = FetchApp(
        f"{settings.prefix}.workers",
        consumer_callbacks,
        session_table,
        env={},  # By default, variables such as BROKER_URL and APP_VERSION override these arguments.
        broker=[f"kafka://{server.strip()}" for server in settings.brokers.split(",")],
        broker_client_id=settings.prefix,
        broker_commit_interval=CHECKPOINT_INTERVAL_SECONDS,
        broker_commit_every=None,
        broker_credentials=get_faust_credentials(settings),
        consumer_auto_offset_reset="earliest",
        consumer_connections_max_idle_ms=MAX_IDLE_MS,
        consumer_metadata_max_age_ms=METADATA_MAX_AGE_SECONDS * 1000,
        stream_recovery_delay=0,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_enabled=False,
        canonical_url=advertised_url,
        PartitionAssignor=create_assignor_class(
            topics, session_table.partition_count, get_feed_set(settings), report_feed_mismatch
        ),
        **get_group_timeouts(settings.group_timeout),
    )
    _add_session_table(app, topics, session_table)
    _add_agent(app, topics, process_batch, producer)
    return app


def get_group_timeouts(group_timeout: float) -> dict[str, float]:
    """Return the Faust settings that depend on `group_timeout`, all in seconds."""
    if isinf(group_timeout):
        raise UsageError("group_timeout is forever; it must be finite, so that a dead worker's partitions move.")
    rebalance_timeout = max(60, group_timeout)
    return {
        "broker_session_timeout": group_timeout,
        # A heartbeat also tells a member of a rebalance, so a longer timeout does not lengthen the interval.
        "broker_heartbeat_interval": min(0.5, group_timeout / 3),
        "broker_rebalance_timeout": rebalance_timeout,
        # The coordinator holds a JoinGroup request for up to the rebalance timeout.
        "broker_request_timeout": rebalance_timeout + 30,
    }


def _add_session_table(app: FetchApp, topics: Topics, session_table: SessionTable) -> None:
    async def restore_fetch(event: faust.Event) -> None:
        fetch: Fetch = event.value
        try:
            for topic_partition, records in fetch.records.items():
                session_table.restore_partition(topic_partition.partition, records, last_offset=event.message.offset)
        except InvalidStateError:
            app.restart_recovery()
        except Exception as error:  # Faust would log it and continue, with sessions missing
            app.report_failure(
                NextpickError(
                    f"Cannot read {topics.sessions}:{event.message.partition}: {str(error) or repr(error)}\n"
                    "If no version of nextpick can, stop the workers and delete it, which restarts open sessions."
                )
            )
        fetch.records = {}  # Faust buffers the event, which would keep the records in memory
        fetch.mark_done()

    app.Table(
        "sessions",
        changelog_topic=app.topic(topics.sessions, schema=PassThroughSchema(), acks=False),
        on_changelog_event=restore_fetch,
        options={"store_class": SessionTableStore, "session_table": session_table},
    )


def _add_agent(
    app: FetchApp, topics: Topics, process_batch: Callable[[RecordBatch], None], producer: BufferedProducer
) -> None:
    app.forwarded_topic, batch_sizer = topics.forwarded, BatchSizer(topics.forwarded)

    @app.agent(app.topic(topics.events, topics.forwarded, schema=PassThroughSchema(), acks=False))
    async def process_fetches(stream: faust.Stream) -> None:
        async for event in stream.noack().events():
            fetch: Fetch = event.value
            try:
                for index, batch in enumerate(batch_sizer.split_fetch(fetch.records)):
                    if index:
                        await asyncio.sleep(0)
                    if fetch.is_done:
                        break
                    process_batch(batch)
                    await producer.wait_for_capacity()
            except InvalidStateError:
                app.restart_recovery()
            except Exception as error:  # Faust would restart the agent, and skip the fetch
                app.report_failure(error)
            fetch.mark_done()
