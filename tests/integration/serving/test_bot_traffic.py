"""One session that sends nearly all of a partition's events must not defeat batching."""

import random

import msgspec
import onnxruntime
import pytest

from nextpick.records.events import Event
from nextpick.sessions.sessionizer import Sessionizer
from nextpick.streams.worker.batch_sizer import MAX_FETCH_RECORDS
from tests.support.serving import StreamHarness, recommend_from_scratch
from tests.support.synthetic_events import ITEM_COUNT, START_TIME

EVENT_COUNT = 5 * MAX_FETCH_RECORDS


@pytest.mark.parametrize("is_out_of_order", [False, True])
def test_bot_costs_few_batched_steps_per_event(ascending_release, monkeypatch, is_out_of_order):
    stream, generator = StreamHarness(ascending_release), random.Random(0)
    sessionizer = Sessionizer(stream.settings.session_timeout)
    bind_cpu_input, step_batch_sizes, samples = onnxruntime.IOBinding.bind_cpu_input, [], []

    def record_batch_size(self, name, values):
        if name == "read":
            step_batch_sizes.append(len(values))
        return bind_cpu_input(self, name, values)

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_cpu_input", record_batch_size)
    # Past a session's budget of rebuilds, its late events are answered from its state at the end of the batch.
    sampled_indices = {1, 99, MAX_FETCH_RECORDS - 1 if is_out_of_order else 2345, *range(0, MAX_FETCH_RECORDS, 1000)}
    for start in range(0, EVENT_COUNT, MAX_FETCH_RECORDS):
        updates = []
        for index in range(MAX_FETCH_RECORDS):
            session_id = "bot" if index % 1000 else "person"
            timestamp = START_TIME + (start + index) / 100 - is_out_of_order * generator.random()
            event = Event(f"item-{generator.randrange(ITEM_COUNT)}", "view", timestamp, session_id=session_id)
            updates.append(sessionizer.apply_event(event, stream.sessions[session_id], START_TIME))
        assert all(updates)
        records = stream.router.recommend_batch(updates).values
        assert len(records) == MAX_FETCH_RECORDS
        samples += [(updates[index], msgspec.json.decode(records[index])["items"]) for index in sampled_indices]
    assert sum(step_batch_sizes) < 4 * EVENT_COUNT and len(step_batch_sizes) < EVENT_COUNT / 20
    for update, item_ids in samples:
        expected = recommend_from_scratch(ascending_release, list(update.session), exclude="none")
        assert item_ids[:5] == [item_id for item_id in expected if item_id != update.event.item_id][:5]
