"""A log in many chunks gives the same training data as one that is in memory."""

import random
from dataclasses import fields

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from nextpick.config.settings import Settings
from nextpick.data import chunked_frames
from nextpick.data.chunked_frames import ChunkedFrame, to_chunked_frame
from nextpick.data.event_labels import build_event_labels
from nextpick.data.interactions import build_interactions
from nextpick.data.orders import build_order_chunks, build_orders
from nextpick.data.sequences import encode_sessions, sessionize
from nextpick.data.session_chunks import sessionize_chunks, spill_events, truncate_long_sessions
from nextpick.data.splits import split_for_validation
from nextpick.features.sequence import ITEM_COLUMN
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.sequential import shards
from nextpick.models.sequential.calibration import Calibration
from nextpick.models.sequential.event_sequences import build_event_sequences
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.models.sequential.transitions import TransitionBatch
from nextpick.records.metadata import SideFeatures
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.training.recent_items import add_recent_items
from nextpick.training.release_data import build_job_vocabulary, compute_data_range, export_data_files
from tests.support.synthetic_events import (
    START_TIME,
    build_event_frame,
    generate_ring_events,
    ignore_progress,
    make_training_job,
)

SETTINGS = Settings()
CHUNK_ROW_COUNT = 300


def generate_events(seed):
    """Return shuffled events with logins, ties, repeated ids, missing timestamps, ratings and orders."""
    rng = random.Random(seed)
    return build_event_frame(
        {
            "session_id": rng.choice([None, *[f"s{(visitor := rng.randrange(60))}"] * 4]) if index % 9 else None,
            "user_id": f"u{visitor % 40}" if index % 9 else "u0",
            "item_id": f"i{rng.randrange(30)}",
            "event_type": rng.choice(["view", "view", "purchase", "dislike", "refund"]),
            "timestamp": rng.choice([None, *[START_TIME + 100 * rng.randrange(80)] * 20]),
            "event_id": rng.choice([None, f"e{rng.randrange(3)}"]),
            "order_id": rng.choice([None, f"o{rng.randrange(50)}"]),
            "rating": rng.choice([None, 1, 4, 5]),
            "context": rng.choice([None, '{"device":"phone"}']),
        }
        for index in range(1200)
    ).with_columns(user_id=pl.when(pl.col("session_id").is_null() | (pl.int_range(pl.len()) % 3 > 0)).then("user_id"))


def build_index(sessions, models=("als",)):
    labels = build_event_labels(sessions, SETTINGS)
    return VocabularyIndex(build_job_vocabulary(make_training_job(models), sessions, labels, None))


@pytest.fixture
def compute_both(monkeypatch):
    """Return a function that applies its argument to the sessions in one chunk, and then in several."""

    def compute_both(compute):
        expected = compute(to_chunked_frame(sessions := sessionize(generate_events(0), SETTINGS.session_timeout)))
        monkeypatch.setattr(chunked_frames, "CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
        chunks = ChunkedFrame.from_frames(sessions.partition_by("session"))
        assert chunks.chunk_count > 3
        return compute(chunks), expected

    return compute_both


@pytest.mark.parametrize("seed", range(3))
def test_sessions_match(seed, monkeypatch):
    monkeypatch.setattr(chunked_frames, "CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
    sessions = sessionize_chunks(spill_events((events := generate_events(seed)).iter_slices(100)), SETTINGS)
    assert_frame_equal(sessions.collect(), expected := sessionize(events, SETTINGS.session_timeout))
    assert sessions.sum_values(pl.col("session").n_unique()) == expected["session"].n_unique()


def test_history_drops_duplicates_across_chunks(tmp_path, monkeypatch):
    history, events = History(ObjectStore(str(tmp_path))), generate_events(0)
    for start in 0, 300, 600:
        history.commit_events(events.slice(start, 600))
    expected = history.read_events()
    monkeypatch.setattr(chunked_frames, "CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
    assert_frame_equal(history.read_events(), expected)
    assert expected.height < 1300


def test_orders_that_span_chunks_match(compute_both):
    event_types = SETTINGS.create_event_types()
    (actual, _), (_, expected) = compute_both(
        lambda sessions: (build_order_chunks(sessions, event_types), build_orders(sessions.collect(), event_types))
    )
    assert_frame_equal(actual.collect(), expected)


def test_truncation_uses_the_lengths_of_all_chunks(monkeypatch):
    monkeypatch.setattr(chunked_frames, "CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
    frames = (pl.DataFrame({"session": [index] * length}) for index, length in enumerate([900, *[20] * 30]))
    assert truncate_long_sessions(ChunkedFrame.from_frames(frames)).height == 200 + 20 * 30


def test_validation_split_matches(compute_both):
    actual, expected = compute_both(lambda sessions: split_for_validation(sessions, pl.col("event_type") == "view"))
    assert_frame_equal(actual.validation, expected.validation)
    assert (actual.train.height, actual.is_temporal) == (expected.train.height, expected.is_temporal)


def test_interactions_match(compute_both):
    def compute(sessions):
        data = build_interactions(
            sessions, SideFeatures(), build_index(sessions), build_event_labels(sessions, SETTINGS)
        )
        return [getattr(data, field.name) for field in fields(data)]

    np.testing.assert_equal(*compute_both(compute))


def test_release_files_match(compute_both):
    def compute(sessions):
        labels, index = build_event_labels(sessions, SETTINGS), build_index(sessions, ["gru"])
        files = export_data_files(make_training_job(), sessions.filter(labels.is_positive), None, index)
        add_recent_items(files, sessions, labels, index)
        return files, compute_data_range(sessions, 0)

    actual, expected = compute_both(compute)
    assert actual == expected


def test_trends_and_transitions_match(compute_both):
    def compute(sessions):
        trends, transitions = Calibration().compute_statistics(
            build_event_sequences(sessions, build_index(sessions)), 31
        )
        batches = transitions.iter_batches(np.zeros((31, 1), np.float32))
        return trends.numpy(), *TransitionBatch(*map(np.concatenate, zip(*batches, strict=True)))

    for actual, expected in zip(*compute_both(compute), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.fixture
def ring_shards(monkeypatch):
    """The sessions from 300 are new."""
    monkeypatch.setattr(shards, "SHARD_EVENT_COUNT", 500)
    sessions = sessionize(generate_ring_events(1), 1800).with_columns(entry=1 + (pl.col("session") >= 300))
    index = build_index(to_chunked_frame(sessions), ["gru"])
    return sessions, index, shards.build_shards(to_chunked_frame(sessions), index, parent_history_entry=1)


def test_shards_hold_each_session_once(ring_shards):
    sessions, index, session_shards = ring_shards
    batches = [windows.get_batch(np.arange(len(windows))) for windows in session_shards]
    actual = np.concatenate([batch.inputs[:, 0, ITEM_COLUMN] for batch in batches])
    encoded = encode_sessions(sessions, index)
    assert len(session_shards) == 4 and sorted(actual) == sorted(encoded.inputs[encoded.starts, ITEM_COLUMN])


def test_shards_mark_the_new_sessions(ring_shards):
    assert sum(len(windows.split_sessions_by_age()[0]) for windows in ring_shards[2]) == 100


def test_annealing_continues_across_shards(ring_shards, monkeypatch):
    _, index, session_shards = ring_shards
    trainer, scales = (
        SequenceTrainer(SequenceNetwork(index.vocabulary, ["gru"]), np.ones(61, np.int64), 0, ignore_progress),
        [],
    )
    monkeypatch.setattr(trainer, "train_batches", lambda stage, windows, batches, *pair: scales.append(pair))
    trainer.fit_incrementally(session_shards, session_shards[0])
    assert scales[-4:] == [(0.5, 0.375), (0.375, 0.25), (0.25, 0.125), (0.125, 0)]
