"""Frames that are spilled to disk in chunks, so that memory depends on the chunk size and not on the row count.

The streaming engine of Polars keeps the input of a sort or a window function in memory. Here, `sort_by` and
`partition_by` bring related rows into one chunk, and the ordinary in-memory functions then apply to each chunk.
"""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from math import ceil

import polars as pl

from nextpick.utils.spilling import translate_spill_errors

CHUNK_ROW_COUNT = 250_000
SORT_SAMPLES_PER_CHUNK = 100
MAX_SAMPLE_SIZE = 1_000_000

type ChunkLoader = Callable[[], pl.LazyFrame]
type Transform = Callable[[pl.DataFrame], pl.DataFrame]
type AnyFrame = pl.DataFrame | ChunkedFrame


class _SpillFile:
    """Frames of one schema in a temporary file without a name, which is freed with its last loader."""

    def __init__(self) -> None:
        self._schema = pl.Schema()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)

    def write_frame(self, frame: pl.DataFrame) -> ChunkLoader:
        # Most logs leave most fields empty, and Polars sorts and filters a constant column at no cost.
        # The first column is always stored, to keep the height.
        self._schema, frame = frame.schema, frame.drop(name for name in frame.columns[1:] if not frame[name].count())
        # The oldest format stores strings without views, which halves the time to read them.
        content = frame.write_ipc(None, compression="lz4", compat_level=pl.CompatLevel.oldest()).getbuffer()
        offset = self._file.tell()
        with translate_spill_errors():
            self._file.write(content)
            self._file.flush()
        return partial(self._scan_frame, offset, len(content))

    def _scan_frame(self, offset: int, size: int) -> pl.LazyFrame:
        frame = pl.scan_ipc(os.pread(self._file.fileno(), size, offset))
        stored = frame.collect_schema()
        return frame.select(
            name if name in stored else pl.lit(None, dtype).alias(name) for name, dtype in self._schema.items()
        )


class ChunkedFrame:
    """An immutable frame of one or more chunks, which may be empty. One chunk is in memory at a time.

    `filter`, `select` and `map_chunks` return views, which apply to each chunk separately whenever it is read.
    """

    def __init__(self, loaders: Sequence[ChunkLoader], height: int | None = None) -> None:
        self._loaders = loaders
        if height is not None:
            self.height = height

    @classmethod
    def from_frames(cls, frames: Iterable[pl.DataFrame]) -> ChunkedFrame:
        """Store one or more `frames`. Small ones are merged, none is split, and a sole chunk stays in memory."""
        chunks = _merge_small_frames(frames)
        if len(first_chunks := list(islice(chunks, 2))) == 1:
            return to_chunked_frame(first_chunks[0])
        file, loaders, height = _SpillFile(), [], 0
        for chunk in chain((first_chunks.pop(0) for _ in range(2)), chunks):
            loaders.append(file.write_frame(chunk))
            height += chunk.height
        return cls(loaders, height)

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(self.read_chunk, range(self.chunk_count))

    @property
    def chunk_count(self) -> int:
        return len(self._loaders)

    @cached_property
    def height(self) -> int:
        return int(self.sum_values(pl.len()))

    @cached_property
    def schema(self) -> pl.Schema:
        return self._loaders[0]().collect_schema()

    def read_chunk(self, index: int) -> pl.DataFrame:
        return self._loaders[index]().collect(engine="in-memory")

    def filter(self, predicate: pl.Expr) -> ChunkedFrame:
        return self._create_view(lambda chunk: chunk.filter(predicate))

    def select(self, *columns: str | pl.Expr, **named_columns: str | pl.Expr | bool) -> ChunkedFrame:
        return self._create_view(lambda chunk: chunk.select(*columns, **named_columns))

    def map_chunks(self, transform: Transform) -> ChunkedFrame:
        return self._create_view(lambda chunk: transform(chunk.collect(engine="in-memory")).lazy())

    def materialize(self) -> ChunkedFrame:
        """Evaluate a view once, for a frame that is read many times."""
        return ChunkedFrame.from_frames(self)

    def collect(self) -> pl.DataFrame:
        return pl.concat(self)

    def reduce_chunks(self, transform: Transform) -> pl.DataFrame:
        """Return `transform` of all rows. It must keep the schema, and allow any prefix to be transformed first."""
        frames, reduced_height, pending_height = list[pl.DataFrame](), 0, 0
        for chunk in self:
            # Waiting for as many new rows as the result has keeps the total time linear.
            if pending_height > reduced_height:
                frames = [transform(pl.concat(frames))]
                reduced_height, pending_height = frames[0].height, 0
            frames.append(chunk)
            pending_height += chunk.height
        return transform(pl.concat(frames))

    def sum_values(self, value: pl.Expr) -> float:
        return sum(float(chunk.to_series().sum()) for chunk in self.select(value))

    def count_values(self, column: str) -> pl.DataFrame:
        """Return the distinct values of `column` in order of appearance, and their `count`."""
        counts = self.select(column, count=pl.lit(1, pl.Int64))
        return counts.reduce_chunks(lambda rows: rows.group_by(column, maintain_order=True).sum())

    def sample_values(self, column: str) -> pl.Series:
        """Return the non-null values of `column`, or a fixed random sample of about MAX_SAMPLE_SIZE if it has more."""
        values = self.select(pl.col(column).drop_nulls())
        if (fraction := MAX_SAMPLE_SIZE / max(1, values.height)) < 1:
            values = values.map_chunks(lambda chunk: chunk.sample(fraction=fraction, seed=0))
        return values.collect().to_series()

    def with_row_index(self, name: str) -> ChunkedFrame:
        return ChunkedFrame.from_frames(add_row_index(self, name))

    def partition_by(self, key: pl.Expr, row_count: int | None = None) -> ChunkedFrame:
        """Hash-partition into chunks of about `row_count` rows. Rows with equal keys share a chunk, and keep order."""
        if (partition_count := ceil(self.height / (row_count or CHUNK_ROW_COUNT))) <= 1:
            return to_chunked_frame(self.collect())
        return self._repartition(lambda chunk: chunk.select(key.hash() % partition_count).to_series())

    def sort_by(self, key: pl.Expr) -> ChunkedFrame:
        """Sort stably by `key`, which may be a struct. Rows with equal keys share a chunk."""
        if self.height <= CHUNK_ROW_COUNT:
            return to_chunked_frame(self.collect().sort(key, maintain_order=True))
        sample = self.select(key.gather_every(ceil(CHUNK_ROW_COUNT / SORT_SAMPLES_PER_CHUNK))).collect().to_series()
        boundaries = sample.sort().gather_every(SORT_SAMPLES_PER_CHUNK, SORT_SAMPLES_PER_CHUNK)
        ranges = self._repartition(lambda chunk: boundaries.search_sorted(chunk.select(key).to_series(), "right"))
        return ranges.map_chunks(lambda chunk: chunk.sort(key, maintain_order=True))

    def _create_view(self, transform: Callable[[pl.LazyFrame], pl.LazyFrame]) -> ChunkedFrame:
        def load_chunk(load_source: ChunkLoader) -> pl.LazyFrame:
            return transform(load_source())

        return ChunkedFrame([partial(load_chunk, loader) for loader in self._loaders])

    def _repartition(self, get_partitions: Callable[[pl.DataFrame], pl.Series]) -> ChunkedFrame:
        """Return a chunk for each distinct result of `get_partitions`, in ascending order."""
        file, segments = _SpillFile(), defaultdict[int, list[ChunkLoader]](list)
        for chunk in self:
            chunk = chunk.with_columns(_partition=get_partitions(chunk))
            for (partition,), rows in chunk.partition_by("_partition", include_key=False, as_dict=True).items():
                segments[partition].append(file.write_frame(rows))
        return ChunkedFrame([partial(_concatenate_segments, segments[key]) for key in sorted(segments)], self.height)


class ChunkSequence[T](Sequence[T]):
    """The chunks of `frame`, each of which is loaded and passed to `convert` whenever it is accessed."""

    def __init__(self, frame: ChunkedFrame, convert: Callable[[pl.DataFrame], T]) -> None:
        self._frame, self._convert = frame, convert

    def __len__(self) -> int:
        return self._frame.chunk_count

    def __iter__(self) -> Iterator[T]:
        return map(self._convert, self._frame)

    def __getitem__(self, index: int) -> T:  # type: ignore[override]
        return self._convert(self._frame.read_chunk(index))


def to_chunked_frame(frame: AnyFrame) -> ChunkedFrame:
    """A frame that is already in memory becomes a single chunk."""
    return frame if isinstance(frame, ChunkedFrame) else ChunkedFrame([frame.lazy], frame.height)


def add_row_index(frames: Iterable[pl.DataFrame], name: str) -> Iterator[pl.DataFrame]:
    """Yield `frames` with the Int64 column `name`, which numbers the rows of all of them from 0."""
    offset = 0
    for frame in frames:
        yield frame.with_columns(pl.int_range(offset, offset + frame.height, eager=True).alias(name))
        offset += frame.height


def _merge_small_frames(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    group, row_count = list[pl.DataFrame](), 0
    for frame in frames:
        if row_count and frame.height and row_count + frame.height > CHUNK_ROW_COUNT:
            yield pl.concat(group)
            group, row_count = [], 0
        group.append(frame)
        row_count += frame.height
    yield pl.concat(group)


def _concatenate_segments(segments: Sequence[ChunkLoader]) -> pl.LazyFrame:
    return pl.concat([load_segment() for load_segment in segments], rechunk=True)
