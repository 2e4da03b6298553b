"""The consumer's states, and which offsets each may commit. aiokafka is mocked."""

import asyncio
from unittest.mock import AsyncMock, MagicMock, Mock, create_autospec

import pytest
from aiokafka import TopicPartition

from nextpick.streams.faust import consumer as consumer_module
from nextpick.streams.faust.consumer import ConsumerState
from nextpick.streams.kafka import aiokafka_compat
from tests.support.processor_harness import make_consumer_record

EVENTS = TopicPartition("nextpick.events", 0)
FORWARDED = TopicPartition("nextpick.forwarded", 0)
FETCH_POSITION = 10


@pytest.fixture
def compat(monkeypatch):
    async def fetch_records(*_):
        await asyncio.sleep(0.01)  # without a suspension, the fetch loop would never yield to the test
        return {EVENTS: [make_consumer_record(FETCH_POSITION - 1, b"")]}

    compat = create_autospec(aiokafka_compat)
    compat.open_fetch_context.return_value = MagicMock()
    compat.fetch_committed_offsets.return_value = {}
    compat.is_rejoin_needed.return_value = False
    compat.get_fetch_position.return_value = FETCH_POSITION
    compat.has_unfetched_records.return_value = False
    compat.fetch_records.side_effect = fetch_records
    monkeypatch.setattr(consumer_module, "aiokafka_compat", compat)
    return compat


@pytest.fixture
async def consumer(app, compat):
    """A consumer whose recovery is complete."""
    app.consumer_callbacks.fetch_topic_id_hashes.return_value = {EVENTS.topic: 1}
    app.consumer._thread._consumer = Mock(assignment=lambda: {EVENTS}, end_offsets=AsyncMock(return_value={}))
    await app.consumer.perform_seek()
    app.consumer.resume_inputs()
    return app.consumer


@pytest.fixture
async def pending_fetch(consumer):
    """A fetch that the consumer has delivered and that the agent has not finished."""
    messages = asyncio.Queue()
    consumer.callback = messages.put
    task = asyncio.create_task(consumer.run_fetch_loop(lambda: False))
    yield (await messages.get()).value
    task.cancel()
    await task


def list_committed_offsets(compat):
    return [call.args[-1][EVENTS].offset for call in compat.commit_as_member.await_args_list]


async def test_fetch_position_is_committed_while_fetching(consumer, compat):
    assert consumer.input_state is ConsumerState.FETCHING
    await consumer.commit()
    assert list_committed_offsets(compat) == [FETCH_POSITION]


async def test_only_checkpointed_offset_is_committed_while_delivering(app, consumer, compat, pending_fetch):
    app.consumer_callbacks.write_checkpoint.return_value = {EVENTS: 4}
    assert consumer.input_state is ConsumerState.DELIVERING
    await consumer.commit()
    assert list_committed_offsets(compat) == [4]


async def test_buffered_record_is_not_committed(consumer, compat):
    consumer.partition_merger.add_records({EVENTS: [make_consumer_record(7, b"")]})
    await consumer.commit()
    assert list_committed_offsets(compat) == [7]


async def test_rebalance_discards_buffered_records(app, consumer):
    consumer.partition_merger.add_records({EVENTS: [make_consumer_record(7, b"")]})
    app.on_rebalance_start()
    assert consumer.partition_merger.get_buffered_offsets() == {}


async def test_buffered_partition_is_not_checked_for_stalls(app, consumer):
    assert app.get_progress()
    consumer.partition_merger.add_records({EVENTS: [make_consumer_record(7, b"")]})
    assert not app.get_progress()


async def test_fetch_position_is_not_committed_while_paused(consumer, compat):
    consumer.pause_inputs()
    await consumer.commit()
    assert list_committed_offsets(compat) == []


async def test_no_checkpoint_is_written_after_failure(app, consumer):
    app.report_failure(ValueError())
    await consumer.commit()
    app.consumer_callbacks.write_checkpoint.assert_not_called()


async def test_rebalance_cancels_pending_fetch(app, consumer, pending_fetch):
    app.on_rebalance_start()
    assert pending_fetch.is_done
    assert consumer.input_state is ConsumerState.PAUSED


async def test_inputs_stay_paused_without_claim_for_current_rebalance(app, consumer):
    app.on_rebalance_start()
    consumer.resume_inputs()
    assert consumer.input_state is ConsumerState.PAUSED


async def test_recreated_topic_pauses_inputs_and_rejoins_group(app, consumer, compat):
    app.consumer_callbacks.fetch_topic_id_hashes.return_value = {EVENTS.topic: 2}
    await consumer.run_fetch_loop(lambda: compat.request_rejoin.called)
    assert consumer.input_state is ConsumerState.PAUSED


async def test_events_wait_until_earlier_forwarded_records_are_delivered(app, compat):
    app.forwarded_topic, positions, delivered = FORWARDED.topic, {EVENTS: 0, FORWARDED: 0}, []

    async def fetch_records(*_):
        for partition in positions:
            positions[partition] += 1
        return {partition: [make_consumer_record(position - 1, b"")] for partition, position in positions.items()}

    async def handle_message(message):
        delivered.append({partition: len(records) for partition, records in message.value.records.items()})
        message.value.mark_done()

    compat.fetch_records.side_effect = fetch_records
    compat.get_fetch_position.side_effect = lambda _, partition: positions[partition]
    app.consumer_callbacks.fetch_topic_id_hashes.return_value = {EVENTS.topic: 1, FORWARDED.topic: 2}
    end_offsets = AsyncMock(return_value={FORWARDED: 2})
    app.consumer._thread._consumer = Mock(assignment=lambda: set(positions), end_offsets=end_offsets)
    app.consumer.callback = handle_message
    await app.consumer.perform_seek()
    app.consumer.resume_inputs()
    await app.consumer.run_fetch_loop(lambda: len(delivered) == 3)
    assert delivered == [{FORWARDED: 1}, {FORWARDED: 1}, {EVENTS: 3, FORWARDED: 1}]
