"""The state of all the partitions that this worker owns, and the withheld items of all users."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

from aiokafka import ConsumerRecord

from nextpick.config.settings import Settings
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.paging import PageCache
from nextpick.sessions.store import PROFILE_KEY_PREFIX, StoredSession
from nextpick.sessions.withheld_items import WithheldItems, get_withholding_durations
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.producer import ProducerRecord
from nextpick.streams.worker.changelog import PartitionState
from nextpick.streams.worker.local_state.directory import StateDirectory
from nextpick.streams.worker.local_state.disk_state import DiskPartitionState

log = logging.getLogger(__name__)

MAX_UNPACKED_USERS = 100_000  # with withheld items; about 80 MB


class SessionTable:
    """Whenever a session or a profile leaves memory, its cache entries in `routers` are evicted."""

    def __init__(
        self, settings: Settings, partition_count: int, erasures: ErasureLog, routers: Iterable[FeedRouter]
    ) -> None:
        self.partition_count = partition_count  # of the changelog topic, over all workers
        self.partitions: dict[int, PartitionState] = {}
        self.state_directory: StateDirectory | None = None  # without one, all state is in memory
        self.is_valid = True  # False from `invalidate` until the next assignment
        self.invalidation_count = 0
        self.partitions_to_reopen: set[int] = set()  # at the next assignment
        self._settings, self._erasures, self._routers = settings, erasures, list(routers)
        self.withheld_items = WithheldItems(
            get_withholding_durations(settings), erasures.get_cutoff, MAX_UNPACKED_USERS
        )
        self.page_cache = PageCache()
        self._applied_erasure_count = 0  # to `withheld_items` and `page_cache`
        self._scanned_erasure_count = 0  # in the packed users of `withheld_items`

    @property
    def owned_partitions(self) -> list[int]:
        return sorted(self.partitions)

    def get_partition(self, partition: int) -> PartitionState:
        return self.partitions[partition]

    def get_active_session(self, partition: int, key: str) -> StoredSession | None:
        """Return the session or profile of `key` in an owned `partition`, or None if it is unknown or has timed out.

        Eviction waits for traffic, so the table may still hold a session that has timed out.
        """
        state, settings = self.partitions[partition], self._settings
        try:
            session = state.get_store(key)[key]
        except KeyError:
            return None
        timeout = settings.profile_timeout if key.startswith(PROFILE_KEY_PREFIX) else settings.session_timeout
        return None if state.get_idle_seconds(key, session) > timeout else session

    def list_recent_sessions(self, count: int) -> list[tuple[str, StoredSession]]:
        """Return the `count` most recently used sessions with their keys, newest first."""
        entries = [entry for state in self.partitions.values() for entry in state.sessions.list_recent_entries(count)]
        return sorted(entries, key=lambda entry: entry[1].last_stream_time, reverse=True)[:count]

    def get_stream_time(self) -> float:
        """Return the latest record time that any owned partition has applied, or 0 if there is none."""
        return max((time for state in self.partitions.values() for time in state.stream_times.values()), default=0)

    def count_sessions(self) -> int:
        return sum(len(state.sessions) for state in self.partitions.values())

    def count_profiles(self) -> int:
        return sum(len(state.profiles) for state in self.partitions.values())

    def list_disk_states(self) -> list[DiskPartitionState]:
        return [state for state in self.partitions.values() if isinstance(state, DiskPartitionState)]

    def find_failing_partitions(self) -> set[int]:
        """Return the partitions whose changes stay in memory, because their files cannot be written."""
        return {
            partition
            for partition, state in self.partitions.items()
            if self.state_directory and (not isinstance(state, DiskPartitionState) or state.database.is_failing)
        }

    def release_partitions(self, retained_partitions: set[int]) -> None:
        """Close all but `retained_partitions`, and also `partitions_to_reopen`."""
        for partition in self.partitions.keys() - (retained_partitions - self.partitions_to_reopen):
            (state := self.partitions.pop(partition)).close()
            self._evict_cache_entries(state)
        self.is_valid, self.partitions_to_reopen = True, set()

    def assign_partitions(self, partitions: set[int], changelog_ranges: Mapping[int, range] = {}) -> None:
        """Keep the state of those of `partitions` that were already owned, and open the local files of the others.

        With a `state_directory`, `changelog_ranges` must have the current offsets of each partition's changelog.
        """
        log.info("Recovering partitions %s", sorted(partitions))
        self.release_partitions(partitions)
        for partition in partitions - self.partitions.keys():
            state = self._open_disk_state(partition, changelog_ranges)
            self.partitions[partition] = state or PartitionState(self._settings.group_timeout, self._erasures)

    def invalidate(self) -> None:
        """Stop all checkpoints, since a batch may be partly applied. The next assignment recovers again.

        A partition that is still recovering keeps its progress. Its files may precede a gap in the changelog, so if
        it were reopened, two partitions could restart each other's recovery for ever.
        """
        self.is_valid, self.invalidation_count = False, self.invalidation_count + 1
        for partition, state in self.partitions.items():
            if not isinstance(state, DiskPartitionState):
                self.partitions_to_reopen.add(partition)
            elif state.is_recovered or not state.database.is_valid:
                self.partitions_to_reopen.add(partition)
                state.stop_saving()

    def restore_partition(self, partition: int, records: Sequence[ConsumerRecord], last_offset: int) -> None:
        """Apply changelog `records`, which are all that compaction has left up to `last_offset`."""
        if self.is_valid:
            (state := self.partitions[partition]).restore_fetch(records, last_offset)
            self._trim_caches(state)

    def begin_epoch(self, source_ids: Sequence[int], claim_time: float) -> None:
        for state in self.partitions.values():
            state.begin_epoch(source_ids, claim_time)
        self.apply_erasures()

    def apply_erasures(self) -> None:
        """Apply new erasures to withheld items, paged lists and recovered partitions, and expire idle paged lists."""
        if self._applied_erasure_count != self._erasures.count:
            self._applied_erasure_count = self._erasures.count
            self.withheld_items.delete_erased_entries()
            self.page_cache.delete_erased_lists(self._erasures.get_cutoff)
        self.page_cache.delete_idle_lists()
        for state in self.partitions.values():
            state.apply_erasures()

    def scan_for_deletions(self) -> Iterator[None]:
        """Delete what is erased, and the idle sessions and profiles on disk. It yields after each batch of work."""
        if (erasure_count := self._applied_erasure_count) != self._scanned_erasure_count:
            yield from self.withheld_items.scan_packed_users()
            self._scanned_erasure_count = erasure_count
        for partition, state in list(self.partitions.items()):
            scan = state.scan_for_deletions(self._settings.session_timeout, self._settings.profile_timeout)
            while self.is_valid and self.partitions.get(partition) is state and next(scan, "ended") is None:
                yield

    def create_checkpoint(self, partition: int) -> list[ProducerRecord]:
        """Return the changelog records for the changes to `partition` since the last call."""
        state, settings = self.partitions[partition], self._settings
        records = state.create_checkpoint(settings.session_timeout, settings.profile_timeout)
        self._trim_caches(state)
        return records

    def _open_disk_state(self, partition: int, changelog_ranges: Mapping[int, range]) -> DiskPartitionState | None:
        if not (directory := self.state_directory):
            return None
        database = None
        try:
            database = directory.open_database(partition)
            return DiskPartitionState(
                database, changelog_ranges[partition], self._settings.group_timeout, self._erasures
            )
        except OSError as error:
            log.error("Partition %d is kept in memory. Make state_directory writable: %s", partition, error)
            if database:
                database.close()
            return None

    def _trim_caches(self, state: PartitionState) -> None:
        state.trim_caches(self._settings.cached_sessions // len(self.partitions))
        self._evict_cache_entries(state)

    def _evict_cache_entries(self, state: PartitionState) -> None:
        for session in state.drain_removed_sessions():
            if session.cache_id or session.feed_states:
                for router in self._routers:
                    router.evict_cache_entry(session)
