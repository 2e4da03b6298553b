"""The worker's real processor with its state on disk, and a list in place of the changelog."""

import json
import resource
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import rocksdict

from nextpick.config.settings import Duration, Settings
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.worker.local_state.database import InvalidStateError
from nextpick.streams.worker.local_state.directory import StateDirectory
from nextpick.streams.worker.tasks.state_maintenance import StateMaintenance
from tests.support.processor_harness import ProcessorHarness, make_consumer_record


class DiskHarness(ProcessorHarness):
    """The owner of partition 0. It appends to `changelog`, a list of consumer records that workers can share."""

    def __init__(self, root, changelog, cached_sessions=1, erasures=None, topic_id_hash=1):
        settings = Settings(session_timeout=Duration(100), cached_sessions=cached_sessions)
        self.erasures, self.changelog = erasures or ErasureLog(), changelog
        with patch("tests.support.processor_harness.ErasureLog", return_value=self.erasures):
            super().__init__(settings)
        self.table.state_directory = StateDirectory(root, self.topics.sessions, topic_id_hash)
        self.maintenance = StateMaintenance(self.table, self.erasures, lambda: True, self.recover_partition)
        self.recover_partition()

    def recover_partition(self):
        """Recover as the Faust app does, and set `restored_count` to the number of records that it has read."""
        end_offset = self.changelog[-1].offset + 1 if self.changelog else 0
        self.table.invalidate()
        self.table.assign_partitions({0}, {0: range(end_offset)})
        self.state = self.table.get_partition(0)
        records = [record for record in self.changelog if record.offset > self.state.changelog_offset]
        self.restored_count = len(records)
        try:
            self.table.restore_partition(0, records, end_offset - 1)
        except InvalidStateError:
            self.recover_partition()
            return
        self.producer.written_offsets[self.changelog_partition] = range(end_offset, end_offset)
        self.processor.begin_epoch(1, time.time())

    async def write_checkpoint(self):
        records = await super().write_checkpoint()
        first_offset = self.changelog[-1].offset + 1 if self.changelog else 0
        self.changelog += [
            make_consumer_record(offset, value, key) for offset, (key, value, _) in enumerate(records, first_offset)
        ]
        return records

    async def send_event(self, session_id, record_time=1, user_id=None):
        """Process and checkpoint the next event and its profile update. Return the length of its session."""
        offset = 1 + (max(self.state.applied_offsets.values(), default=0) >> 10)
        value = json.dumps({"session_id": session_id, "item_id": "item", "user_id": user_id}).encode()
        self.process_records(self.topics.events, [make_consumer_record(offset, value, record_time=record_time)])
        forwarded = self.producer.pop_records(self.topics.forwarded)
        self.process_records(self.topics.forwarded, [make_consumer_record(offset, each[1]) for each in forwarded])
        await self.write_checkpoint()
        return self.pop_responses()[-1]["session_length"]

    async def run_maintenance(self):
        await self.maintenance.run_scans()
        await self.write_checkpoint()
        for _ in range(2):  # a compaction is followed by a flush
            await self.maintenance.flush_databases()

    def flush_database(self):
        assert self.state.save_changes()
        assert self.state.database.flush_writes()

    def get_session_lengths(self):
        return {key: session.length for key, session in self.state.sessions.items()}

    def stop(self):
        self.table.release_partitions(set())

    def kill(self):
        """Leave the files as they are now, without what a stop would flush."""
        path = self.state.database.path
        backup_path = shutil.copytree(path, path.with_name("backup"))
        self.table.invalidate()
        self.stop()
        shutil.rmtree(path)
        backup_path.rename(path)


def compact_records(records):
    """Return what compaction leaves of consumer `records`, once their tombstones have expired."""
    last_offsets = {record.key: record.offset for record in records}
    return [each for each in records[:-1] if each.value and last_offsets[each.key] == each.offset] + records[-1:]


def corrupt_table_files(root):
    """Change a byte in the first block of each table file, which RocksDB does not read when it opens the file."""
    for path in root.rglob("*.sst"):
        with path.open("r+b") as file:
            file.seek(20)
            file.write(bytes([file.peek()[0] ^ 1]))


@contextmanager
def limit_file_size(max_bytes):
    """Make this process's writes fail beyond `max_bytes` of a file, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def disable_compression():
    """Let a test search the files for ids."""
    with patch("rocksdict.DBCompressionType", wraps=rocksdict.DBCompressionType) as compression_type:
        compression_type.lz4 = rocksdict.DBCompressionType.none
        yield


def list_files_containing(root, text):
    names = []
    for path in filter(Path.is_file, root.rglob("*")):
        with suppress(FileNotFoundError):  # a running worker has replaced it
            if text.encode() in path.read_bytes():
                names.append(path.name)
    return names
