"""The history: every accepted event, as Parquet parts in the store. A part is visible once a log entry names it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import accumulate
from math import inf

import polars as pl
from msgspec.structs import replace

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_files import EFFECTIVE_TIME, EVENT_FRAME_SCHEMA
from nextpick.data.session_chunks import POSITION
from nextpick.storage.duplicates import drop_duplicates
from nextpick.storage.erased_events import drop_erased_chunk_events, drop_erased_events
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.history_log import LOG_DIRECTORY, CopiedRange, HistoryEntry, HistoryLog, HistoryState, Part
from nextpick.storage.history_parts import PART_SCHEMA, PARTS_DIRECTORY, SOURCE_SCHEMA, PartFiles
from nextpick.storage.object_store import CorruptDataError, ObjectStore, StoreError
from nextpick.storage.training_window import TrainingWindow

log = logging.getLogger(__name__)

MAX_MERGED_PART_EVENTS = 500_000
MERGE_PART_COUNT = 16  # the number of small parts that triggers a merge

_EVENT_COLUMNS = [*EVENT_FRAME_SCHEMA, "entry"]


class PartReplacedError(StoreError):
    """Another writer has replaced a part since the last refresh. The history is now refreshed."""


def retry_if_part_replaced[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call_with_retries(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            with suppress(PartReplacedError):
                return function(*args, **kwargs)

    return call_with_retries


class History:
    """A writer prepares its parts from one state of the log, and commits only if the log has not grown since."""

    log_directory, parts_directory, part_schema = LOG_DIRECTORY, PARTS_DIRECTORY, PART_SCHEMA

    def __init__(self, store: ObjectStore) -> None:
        self.store, self.log, self.erasures = store, HistoryLog(store, self.log_directory), ErasureLog(store)
        self.files = PartFiles(store, self.parts_directory, self.part_schema)
        self._logged_messages: set[str] = set()

    @property
    def state(self) -> HistoryState:
        return self.log.state

    @property
    def has_pending_erasures(self) -> bool:
        """A `forget` that was killed, or a worker that restores lost erasures, leaves erased events in the parts."""
        return self.erasures.count != self.state.erasure_count

    def refresh(self) -> None:
        self.log.refresh()
        # Each erasure is followed by an entry, so a writer that has missed one fails to commit and refreshes again.
        self.erasures.refresh()

    def read_events(self, window: float | None = inf) -> pl.DataFrame:
        """Return `spill_events` in memory, in the order of the entries."""
        return self.spill_events(window).collect().sort(POSITION).drop(POSITION)

    def read_stored_events(self, window: float | None = inf) -> pl.DataFrame:
        """Like `read_events`, but with the duplicates."""
        return self.spill_stored_events(window).collect().sort(POSITION).drop(POSITION)

    def spill_events(self, window: float | None = inf) -> ChunkedFrame:
        """Return the distinct events in a `TrainingWindow` of `window` seconds, with the `entry` that first added each.

        Events without timestamps count as of their import, and do not move the window. POSITION gives their order.
        """
        stored_events = self.spill_stored_events(window)
        # Duplicates are dropped here and not on writing, so that removing one import leaves the other complete.
        events = drop_duplicates(stored_events)
        if duplicate_count := stored_events.height - events.height:
            self._log_once(logging.INFO, f"Left out {duplicate_count} duplicates of other events in the history.")
        return events

    @retry_if_part_replaced
    def spill_stored_events(self, window: float | None = inf) -> ChunkedFrame:
        """Like `spill_events`, but with the duplicates."""
        training_window, parts = TrainingWindow(window), list(self.state.parts.values())
        *offsets, stored_count = accumulate((part.event_count for part in parts), initial=0)

        def select_columns(events: pl.DataFrame, offset: int) -> pl.DataFrame:
            position = pl.col("entry").cast(pl.Int64) * stored_count + offset + pl.int_range(pl.len())
            return events.select(*_EVENT_COLUMNS, position.alias(POSITION))

        def iter_frames() -> Iterator[pl.DataFrame]:
            yield select_columns(pl.DataFrame(schema=PART_SCHEMA), 0)
            for part, offset in sorted(zip(parts, offsets, strict=True), key=lambda pair: -pair[0].end_time):
                if part.end_time >= training_window.start_time:
                    training_window.observe_events(events := select_columns(self.read_part(part), offset))
                    yield events

        events = ChunkedFrame.from_frames(iter_frames()).filter(training_window.start_time <= EFFECTIVE_TIME)
        if excluded_count := stored_count - events.height:
            self._log_once(
                logging.WARNING if excluded_count > events.height else logging.INFO,
                f"Left out {excluded_count} of the history's {stored_count} events: "
                f"{training_window.describe_limit()}. Set train_window to change that.",
            )
        return drop_erased_chunk_events(events, self.erasures) if self.has_pending_erasures else events

    def read_copied_events(self, partition_name: str, copied: CopiedRange) -> pl.DataFrame:
        """Return the sources, `item_id`, `entry` and `part` name of the stored events from the records in `copied`.

        Raises `PartReplacedError` if the state from which `copied` was taken is outdated.
        """
        columns = [*SOURCE_SCHEMA, "item_id", "entry"]
        frames = [pl.DataFrame(schema=PART_SCHEMA).select(columns).with_columns(part=pl.lit(""))]
        for part in self.state.parts.values():
            lowest, highest = part.offset_ranges.get(partition_name, (-1, -1))
            if lowest < copied.end and highest >= copied.start:
                events = self.read_part(part).filter(
                    pl.col("offset").is_between(copied.start, copied.end, closed="left"),
                    pl.col("entry") >= copied.first_entry,
                    partition=partition_name,
                )
                frames.append(events.select(columns).with_columns(part=pl.lit(part.name)))
        return pl.concat(frames)

    def read_part(self, part: Part) -> pl.DataFrame:
        events = self.files.decode_events(self.read_part_file(part))
        return events.with_columns(pl.col("entry").fill_null(part.last_entry))

    def read_part_file(self, part: Part) -> bytes:
        if (content := self.files.read_file(part.name)) is None:
            self.refresh()
            if part.name in self.state.parts:
                raise CorruptDataError(f"The history is missing its part {part.name}.")
            raise PartReplacedError(f"Another writer has replaced the part {part.name}.")
        return content

    def rewrite_parts(
        self, parts: Iterable[Part], filter_events: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> HistoryEntry:
        """Write new versions of the `parts` that `filter_events` shortens, and return the entry that commits them."""
        removed_names: list[str] = []

        def iter_shortened_frames() -> Iterator[pl.DataFrame]:
            for part in list(parts):
                if (events := filter_events(self.read_part(part))).height < part.event_count:
                    removed_names.append(part.name)
                    yield events

        added_parts = self.files.write_parts(iter_shortened_frames())
        return HistoryEntry(added_parts=added_parts, removed_part_names=removed_names)

    def commit_entry(self, entry: HistoryEntry, discard_on_conflict: bool = True) -> bool:
        """Append `entry`, refresh, and delete the parts that it removes. Return False after a write conflict.

        With `discard_on_conflict`, a conflict deletes `entry.added_parts`.
        """
        is_committed = self.log.append_entry(entry)
        self.refresh()
        if is_committed:
            self.files.discard_files(entry.removed_part_names)
        elif discard_on_conflict:
            self.files.discard_parts(entry.added_parts)
        return is_committed

    def commit_events(
        self, events: pl.DataFrame, entry: HistoryEntry | None = None, superseded: pl.DataFrame | None = None
    ) -> bool:
        """Add `events` with the offsets in `entry`, and remove `superseded`, which are rows from `read_copied_events`.

        Return False if another writer committed first. The caller must then continue from that writer's offsets.
        """
        rewrite = HistoryEntry()
        if superseded is not None and superseded.height:
            keys = superseded.select("partition", "offset", "entry")
            try:
                rewrite = self.rewrite_parts(
                    [self.state.parts[name] for name in superseded["part"].unique()],
                    lambda stored: stored.join(keys, keys.columns, "anti", maintain_order="left"),
                )
            except PartReplacedError:
                return False
        new_parts = self.files.write_parts([drop_erased_events(events, self.erasures)], self.state.entry_number + 1)
        entry = replace(entry or HistoryEntry(), added_parts=rewrite.added_parts + new_parts)
        entry.removed_part_names = rewrite.removed_part_names
        if is_committed := self.commit_entry(entry):
            self.merge_parts()
        return is_committed

    def set_prefix(self, prefix: str) -> None:
        """Record that the history continues with the events topic of `prefix`."""
        self.refresh()
        while not self.commit_entry(HistoryEntry(prefix=prefix)):
            pass

    def merge_parts(self) -> None:
        """Merge the small parts once there are `MERGE_PART_COUNT` of them. A later call repeats a failed merge."""
        small_parts = [part for part in self.state.parts.values() if part.event_count < MAX_MERGED_PART_EVENTS // 2]
        if len(small_parts) < MERGE_PART_COUNT:
            return
        try:
            merged_parts = self.files.write_parts(
                drop_erased_events(pl.concat(map(self.read_part, group)), self.erasures)
                for group in _group_parts(small_parts)
            )
        except StoreError as error:
            if not isinstance(error, PartReplacedError):
                log.warning("Could not merge %d parts of the history: %s", len(small_parts), error)
            return
        removed_names = [part.name for part in small_parts]
        self.commit_entry(HistoryEntry(added_parts=merged_parts, removed_part_names=removed_names))

    def _log_once(self, level: int, message: str) -> None:
        """Log each `message` only once, since every feed of a training round reads the same events."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            log.log(level, message)


def _group_parts(parts: Iterable[Part]) -> list[list[Part]]:
    """Group `parts` in the order of their entries, with at most `MAX_MERGED_PART_EVENTS` events in a group."""
    groups: list[list[Part]] = [[]]
    event_count = 0
    for part in sorted(parts, key=lambda part: part.last_entry):
        if event_count + part.event_count > MAX_MERGED_PART_EVENTS:
            groups.append([])
            event_count = 0
        groups[-1].append(part)
        event_count += part.event_count
    return groups
