"""Each override of Faust's private API, exercised through Faust's own call where one can run without a broker."""

import asyncio
import inspect
import json
import threading
import zlib
from collections import namedtuple
from unittest.mock import AsyncMock, Mock, patch

import faust
import mode
import pytest
from aiokafka import TopicPartition
from faust.transport.consumer import Fetcher
from faust.types import TP

from nextpick.streams.faust import faust_compat
from nextpick.streams.faust.consumer import FetchConsumer
from nextpick.streams.faust.table_store import SessionTableStore

EVENTS, CHANGELOG = TP("nextpick.events", 0), TP("nextpick.sessions", 0)
OVERRIDES = {
    faust_compat._SameLoopConsumerThread: (
        "wait_for_shutdown start crash maybe_start _stopped_set _stop_futures "
        "call_thread on_stop close _create_consumer"
    ),
    faust_compat.BaseConsumer: "on_task_error verify_event_path _drain_messages _new_consumer_thread",
    faust_compat._TableManager: "on_start",
    faust_compat._ConsumerOnlyBootStrategy: "enable_kafka_producer",
    faust_compat.CustomStoreTable: "_new_store",
    faust_compat.BaseApp: (
        "BootStrategy crash _crash on_first_start _on_partitions_assigned _init_fixups _new_transport"
    ),
}


@pytest.mark.parametrize(("cls", "name"), [(cls, name) for cls, names in OVERRIDES.items() for name in names.split()])
def test_overridden_attribute_exists_in_faust(cls, name):
    assert name in vars(cls)
    original, override = getattr(cls.__base__, name), getattr(cls, name)
    assert inspect.iscoroutinefunction(original) == inspect.iscoroutinefunction(override)


def test_transport_creates_fetch_consumer(app):
    assert isinstance(app.consumer, FetchConsumer)


def test_has_consumer_does_not_create_consumer(app):
    assert not app.has_consumer
    assert app.consumer and app.has_consumer


async def test_consumer_thread_runs_on_main_loop(app):
    consumer_thread, thread_count = app.consumer._thread, threading.active_count()
    with patch.object(consumer_thread, "on_start", AsyncMock()):
        assert await consumer_thread.maybe_start()
        assert threading.active_count() == thread_count
        assert await consumer_thread.call_thread(threading.get_ident) == threading.get_ident()
        await consumer_thread.stop()
    assert consumer_thread.should_stop


def test_close_does_not_leave_group(app):
    app.consumer._thread._consumer = kafka_consumer = Mock()
    app.consumer.close()
    assert not kafka_consumer.mock_calls


async def test_stopping_consumer_thread_stops_kafka_consumer(app):
    app.consumer._thread._consumer = kafka_consumer = AsyncMock()
    await app.consumer._thread.on_stop()
    kafka_consumer.stop.assert_awaited_once()


async def test_new_kafka_consumer_is_configured(app):
    assert not app.consumer.has_kafka_consumer
    with patch.object(app.consumer, "configure_kafka_consumer") as configure:
        kafka_consumer = app.consumer._thread._create_consumer(asyncio.get_running_loop())
    await kafka_consumer.stop()
    configure.assert_called_once_with(kafka_consumer)


async def test_fetcher_runs_fetch_loop(app):
    with patch.object(app.consumer, "run_fetch_loop", AsyncMock()) as run_fetch_loop:
        await (fetcher := Fetcher(app)).start()
        await asyncio.sleep(0)
        [should_stop] = run_fetch_loop.await_args.args
        assert not should_stop()
        await fetcher.stop()
    assert should_stop()


async def test_task_error_does_not_commit(app):
    with patch.object(app.consumer, "commit", AsyncMock()) as commit:
        await app.consumer.on_task_error(ValueError())
    commit.assert_not_called()


def test_event_path_is_not_verified(app):
    with patch.object(app.consumer._thread, "verify_event_path") as verify_event_path:
        app.consumer.verify_event_path(0, EVENTS)
    verify_event_path.assert_not_called()


def test_only_changelog_partitions_are_listed(app):
    app.tables._changelogs[CHANGELOG.topic] = app.tables["sessions"]
    app.consumer._set_active_tps({EVENTS, CHANGELOG})
    assert app.consumer.list_active_changelog_partitions() == [CHANGELOG]
    assert [app.consumer.is_changelog_partition(partition) for partition in (EVENTS, CHANGELOG)] == [False, True]


async def test_message_has_value_offset_and_generation(app):
    app.consumer_generation_id, app.consumer.callback = 3, AsyncMock()
    await app.consumer.send_message(TopicPartition(*EVENTS), 7, "value")
    [message] = app.consumer.callback.await_args.args
    assert (message.tp, message.offset, message.value, message.generation_id) == (EVENTS, 7, "value", 3)


async def test_table_recovery_starts_without_fixed_delay(app):
    app.consumer._thread._consumer = Mock(assignment=set)
    with (
        patch.object(app.agents, "wait_until_agents_started", AsyncMock()) as wait_for_agents,
        patch.object(app.tables.recovery, "start", AsyncMock()) as start_recovery,
    ):
        await asyncio.wait_for(app.tables.on_start(), 0.9)
    assert wait_for_agents.await_count == start_recovery.await_count == 1
    assert CHANGELOG.topic in app.tables.changelog_topics


def test_no_producer_is_started(app):
    assert list(app.boot_strategy.kafka_producer()) == []


def test_table_uses_custom_store(app):
    assert isinstance(app.tables["sessions"].data, SessionTableStore)


async def test_crash_of_app_is_reported(app):
    await app.crash(error := ValueError())
    assert app.failure is error and app.failed.is_set()


async def test_crash_of_child_service_is_reported(app):
    await app.add_dependency(mode.Service()).crash(error := ValueError())
    assert app.failure is error and app.failed.is_set()


async def test_first_start_creates_no_directory(app, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await app.on_first_start()
    assert not list(tmp_path.iterdir())


async def test_partitions_are_paused_before_faust_applies_assignment(app):
    async def apply_assignment(*_):
        pause_partitions.assert_called_once_with({EVENTS})
        assert app.assigned_rebalance_count == 0

    app.rebalancing_count = 2
    with (
        patch.object(app.consumer, "pause_partitions") as pause_partitions,
        patch.object(faust.App, "_on_partitions_assigned", apply_assignment),
    ):
        await app._on_partitions_assigned({EVENTS})
    assert app.assigned_rebalance_count == 2


async def test_django_fixup_is_not_loaded(monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.settings")
    assert faust_compat.BaseApp("test").fixups == []


def test_assignment_user_data_is_updated(app):
    assignment_type = namedtuple("Assignment", "version assignment user_data")
    assignment = assignment_type(0, [], zlib.compress(json.dumps({"a": 1}).encode()))
    updated = app.assignor.update_user_data(assignment, b=2)
    assert app.assignor.read_user_data(updated) == {"a": 1, "b": 2}
