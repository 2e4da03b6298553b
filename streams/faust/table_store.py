"""Presents the session table to Faust, which recovers it from the changelog."""

from collections.abc import Iterable, Iterator
from typing import Any

import faust
from faust.stores.base import Store
from faust.types import TP

from nextpick.sessions.store import StoredSession
from nextpick.streams.worker.session_table import SessionTable

MAX_HANDOVER_SECONDS = 2  # for another worker of this host to close the files of a partition


class SessionTableStore(Store):
    """A read-only view of `options["session_table"]`. Checkpoints write the changelog, not Faust."""

    @property
    def _session_table(self) -> SessionTable:
        return self.table.options["session_table"]

    async def on_rebalance(self, assigned: set[TP], *args: Any, **kwargs: Any) -> None:
        changelog_topic = self.table.changelog_topic.get_topic_name()
        table, partitions = self._session_table, {index for topic, index in assigned if topic == changelog_topic}
        table.release_partitions(partitions)
        changelog_ranges = {}
        if table.state_directory and partitions:
            topic_partitions = [TP(changelog_topic, partition) for partition in partitions]
            starts = await self.app.consumer.earliest_offsets(*topic_partitions)
            ends = await self.app.consumer.highwaters(*topic_partitions)
            changelog_ranges = {tp.partition: range(starts[tp], ends[tp]) for tp in topic_partitions}
            # No heartbeat is sent until this method returns.
            timeout_seconds = min(MAX_HANDOVER_SECONDS, self.app.conf.broker_session_timeout / 4)
            await table.state_directory.wait_for_release(partitions - table.partitions.keys(), timeout_seconds)
        table.assign_partitions(partitions, changelog_ranges)

    def persisted_offset(self, topic_partition: TP) -> int:
        return self._session_table.get_partition(topic_partition.partition).changelog_offset

    def apply_changelog_batch(self, batch: Iterable[faust.Event], to_key: Any, to_value: Any) -> None:
        """Do nothing. The table's `on_changelog_event` has already applied each event."""

    def __getitem__(self, key: str) -> StoredSession:
        for state in self._session_table.partitions.values():
            if key in state.sessions:
                return state.sessions[key]
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return (key for state in self._session_table.partitions.values() for key in state.sessions)

    def __len__(self) -> int:
        return self._session_table.count_sessions()

    def _reject_write(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("The session table changes only through the processor.")

    __setitem__ = __delitem__ = reset_state = backup_partition = restore_backup = _reject_write
