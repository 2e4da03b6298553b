"""`ChunkedFrame` gives the results of the same operations in memory."""

import tempfile
from functools import partial

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from nextpick.data import chunked_frames
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.errors import NextpickError

CHUNK_ROW_COUNT = 200


@pytest.fixture
def frame(monkeypatch):
    monkeypatch.setattr(chunked_frames, "CHUNK_ROW_COUNT", CHUNK_ROW_COUNT)
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"key": rng.integers(100, size=1000), "time": rng.random(1000).round(1)}).with_row_index("row")
    return rows.with_columns(time=pl.when(pl.col("row") % 7 > 0).then("time"), empty=pl.lit(None, pl.String))


@pytest.fixture
def chunks(frame):
    return ChunkedFrame.from_frames(frame.iter_slices(90))


def test_small_frames_are_merged_without_being_split(frame, chunks):
    assert [chunk.height for chunk in chunks] == [180, 180, 180, 180, 180, 100]
    assert_frame_equal(chunks.collect(), frame)


def test_column_of_nulls_keeps_its_height(chunks):
    assert chunks.select("empty").collect().height == 1000


@pytest.mark.parametrize("key", [pl.col("key"), pl.struct("time", "key")], ids=["column", "struct with nulls"])
def test_sort_is_stable(frame, chunks, key):
    assert_frame_equal(chunks.sort_by(key).collect(), frame.sort(key, maintain_order=True))


@pytest.mark.parametrize("method", [ChunkedFrame.sort_by, ChunkedFrame.partition_by])
def test_equal_keys_share_a_bounded_chunk(chunks, method):
    result = method(chunks, pl.col("key"))
    assert result.sum_values(pl.col("key").n_unique()) == 100
    assert max(chunk.height for chunk in result) < 2 * CHUNK_ROW_COUNT


def test_values_are_counted_in_order_of_appearance(frame, chunks):
    assert chunks.count_values("key").rows() == frame.group_by("key", maintain_order=True).len().rows()


def test_sample_is_bounded(chunks, monkeypatch):
    monkeypatch.setattr(chunked_frames, "MAX_SAMPLE_SIZE", 100)
    assert len(chunks.sample_values("time")) == pytest.approx(100, abs=chunks.chunk_count)


def test_spilled_chunks_have_no_file_name(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    chunks = ChunkedFrame.from_frames(frame.iter_slices(90))
    assert (chunks.chunk_count, list(tmp_path.iterdir())) == (6, [])


def test_full_disk_error_names_tmpdir(frame, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "w+b"))
    with pytest.raises(NextpickError, match=r"No space left on device.*TMPDIR"):
        ChunkedFrame.from_frames(frame.iter_slices(90))
