"""The history's commit log, and the state that replaying it gives. `field(name=...)` is the stored JSON key."""

from copy import deepcopy

from msgspec import Struct, field
from msgspec.structs import replace

from nextpick.storage.commit_log import CommitLog
from nextpick.storage.object_store import CorruptDataError, ObjectStore

# Format 2 adds parts that hold the events of several entries. A reader of format 1 would assign them all to one.
HISTORY_FORMAT = 2
LOG_DIRECTORY = "history/log"
SNAPSHOT_INTERVAL = 50  # entries
IMPORT_ID_LENGTH = 12


class Part(Struct, frozen=True):
    """One Parquet file of events."""

    name: str
    event_count: int = field(name="events")
    start_time: float = field(name="start")
    end_time: float = field(name="end")
    has_timestamps: bool = field(name="timed")
    last_entry: int = field(name="entry")  # the log entry that added its newest events
    first_entry: int = 0  # the log entry that added its oldest events, or 0 if that is `last_entry`
    offset_ranges: dict[str, tuple[int, int]] = {}  # by partition name: the lowest and highest Kafka offset

    def spans_entry(self, entry_number: int) -> bool:
        return (self.first_entry or self.last_entry) <= entry_number <= self.last_entry


class ImportRecord(Struct, frozen=True):
    checksum: str
    read_options: str = field(name="reading")  # as JSON
    file_name: str = ""
    entry_number: int = field(default=0, name="entry")  # of the entry that added its events; set by `apply_entry`

    @property
    def id(self) -> str:
        return self.checksum[:IMPORT_ID_LENGTH]


class CopiedRange(Struct, frozen=True, kw_only=True):
    """Offsets `start` to `end` (exclusive) of a partition, and the outcome of decoding their records.

    It holds no content of a skipped record, so it holds no personal data.
    """

    start: int
    end: int
    decoder_id: str  # a hash of the settings that last decoded these records
    first_entry: int  # Events that earlier entries added with the same offsets are from a deleted topic.
    first_read_time: float
    unreadable_count: int = 0
    ignored_count: int = 0
    has_unmapped_events: bool = False  # whether some of its stored events were decoded without a mapping


class HistoryEntry(Struct, kw_only=True):
    """Parts are committed in the same entry as the Kafka offsets that they reach, so each record is copied once."""

    format: int = HISTORY_FORMAT
    added_parts: list[Part] = field(default_factory=list, name="added")
    removed_part_names: list[str] = field(default_factory=list, name="removed")
    offsets: dict[str, int] = {}  # by partition name ("topic@id_hash:partition"), the next offset to copy
    lost_count: int = field(default=0, name="lost")  # of records that Kafka deleted before they were copied
    added_import: ImportRecord | None = field(default=None, name="imported")
    removed_import: str | None = None  # a checksum
    prefix: str | None = None
    topic_aliases: dict[str, str] = {}  # "topic@id_hash" to the label under which that topic's offsets are stored
    copied_ranges: dict[str, list[CopiedRange]] = {}  # replaces all ranges of each of these partitions
    erasure_count: int | None = None  # After this entry, no part holds events that these erasures cover.
    snapshot: HistoryState | None = None  # the state after this entry


class HistoryState(Struct, kw_only=True):
    """The result of the entries up to `entry_number`. Each field has the meaning that it has in `HistoryEntry`."""

    entry_number: int = 0
    parts: dict[str, Part] = {}  # by name
    offsets: dict[str, int] = {}
    lost_count: int = field(default=0, name="lost")
    imports: dict[str, ImportRecord] = {}  # by checksum
    prefix: str | None = None
    topic_aliases: dict[str, str] = {}
    copied_ranges: dict[str, list[CopiedRange]] = {}
    erasure_count: int = 0

    @property
    def unreadable_count(self) -> int:
        """The number of Kafka records that were skipped as unreadable, and that no later copy has read."""
        return sum(copied.unreadable_count for ranges in self.copied_ranges.values() for copied in ranges)

    @property
    def ignored_count(self) -> int:
        """The number of Kafka records with an event type that the mapping ignores."""
        return sum(copied.ignored_count for ranges in self.copied_ranges.values() for copied in ranges)

    @property
    def newest_entry(self) -> int:
        """The number of the last entry that added any of the stored events."""
        return max((part.last_entry for part in self.parts.values()), default=0)

    def count_removed_events(self, entry: HistoryEntry) -> int:
        """Return the net number of events that applying `entry` would remove."""
        removed_count = sum(self.parts[name].event_count for name in entry.removed_part_names)
        return removed_count - sum(part.event_count for part in entry.added_parts)

    def apply_entry(self, entry: HistoryEntry) -> None:
        self.entry_number += 1
        self.parts |= {part.name: part for part in entry.added_parts}
        for name in entry.removed_part_names:
            del self.parts[name]
        self.offsets |= entry.offsets
        self.lost_count += entry.lost_count
        if entry.added_import:
            self.imports[entry.added_import.checksum] = replace(entry.added_import, entry_number=self.entry_number)
        if entry.removed_import:
            del self.imports[entry.removed_import]
        self.prefix = entry.prefix or self.prefix
        self.topic_aliases |= entry.topic_aliases
        self.copied_ranges |= entry.copied_ranges
        if entry.erasure_count is not None:
            self.erasure_count = entry.erasure_count


class HistoryLog:
    """Opening the log reads the entries back to the newest snapshot, so at most `SNAPSHOT_INTERVAL` of them.

    Entries are never deleted: a writer with a stale state could create a deleted number again without a conflict.
    """

    def __init__(self, store: ObjectStore, directory: str = LOG_DIRECTORY) -> None:
        self._log, self._directory = CommitLog(store, directory, HistoryEntry, HISTORY_FORMAT), directory
        self.state = HistoryState()
        self._last_entry: HistoryEntry | None = None
        self._snapshot_number = 0

    def refresh(self) -> None:
        # The last entry is missing or different after the store has been restored from a backup.
        if not self._last_entry or self._log.read_entry(self.state.entry_number) != self._last_entry:
            self._load_from_snapshot()
        for entry in self._log.read_entries_after(self.state.entry_number):
            self._apply_entry(entry)

    def append_entry(self, entry: HistoryEntry) -> bool:
        """Write `entry` as the successor of `state`. Return False if another writer has already written one."""
        number = self.state.entry_number + 1
        if number - self._snapshot_number >= SNAPSHOT_INTERVAL:
            snapshot = deepcopy(self.state)
            snapshot.apply_entry(entry)
            entry = replace(entry, snapshot=snapshot)
        return self._log.append_entry(number, entry)

    def _load_from_snapshot(self) -> None:
        entries = []
        for number in range(self._log.get_last_number(), 0, -1):
            if (entry := self._log.read_entry(number)) is None:
                raise CorruptDataError(f"{self._directory} has later entries but no entry {number}. Restore that file.")
            entries.append(entry)
            if entry.snapshot:
                break
        self.state, self._last_entry, self._snapshot_number = HistoryState(), None, 0
        for entry in reversed(entries):
            self._apply_entry(entry)

    def _apply_entry(self, entry: HistoryEntry) -> None:
        if entry.snapshot:
            self.state = deepcopy(entry.snapshot)
            self._snapshot_number = self.state.entry_number
        else:
            self.state.apply_entry(entry)
        self._last_entry = entry
