"""Training sessions as shards on disk, of which an epoch loads one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame, ChunkSequence
from nextpick.data.sequences import encode_sessions, index_sessions
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.sequential.windows import SessionWindows

SHARD_EVENT_COUNT = 1_000_000


def build_shards(
    sessions: ChunkedFrame, index: VocabularyIndex, parent_history_entry: int | None = None
) -> Sequence[SessionWindows]:
    """Each shard is a random sample of `sessions`, so shuffling within shards is nearly as good as shuffling all.

    For a warm start, a session is new if it has an event from after `parent_history_entry`.
    """
    is_new = False if parent_history_entry is None else pl.col("entry").max().over("session") > parent_history_entry
    encoded = ChunkedFrame.from_frames(
        chunk.select("session", is_new=is_new, inputs=pl.Series(encode_sessions(chunk, index).inputs.astype(np.int32)))
        for chunk in sessions
        if chunk.height
    )
    return ChunkSequence(encoded.partition_by(pl.col("session"), SHARD_EVENT_COUNT), _build_windows)


def iter_shuffled_shards(
    stage: str, shards: Sequence[SessionWindows], rng: np.random.Generator
) -> Iterator[tuple[str, SessionWindows]]:
    """Yield `shards` in random order, each with the name of its part of the training `stage`."""
    for number, index in enumerate(rng.permutation(len(shards)).tolist(), 1):
        yield f"{stage}, shard {number} of {len(shards)}" if len(shards) > 1 else stage, shards[index]


def _build_windows(shard: pl.DataFrame) -> SessionWindows:
    sessions = index_sessions(shard["inputs"].to_numpy().astype(np.int64), shard["session"])
    return SessionWindows(replace(sessions, is_new=shard["is_new"].to_numpy()[sessions.starts]))
