"""One partition's RocksDB database. This is the only module that uses rocksdict."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import rocksdict

log = logging.getLogger(__name__)

BLOCK_CACHE_BYTES = 32 << 20  # for all partitions
WRITE_BUFFER_BYTES = 4 << 20
_LABEL_KEY = b"label"


class InvalidStateError(Exception):
    """The local files of a partition are corrupt or stale, so it must be rebuilt from the changelog."""


class PartitionDatabase:
    """Each write is atomic. A crash loses the writes since the last flush, which the changelog has, so there is no WAL.

    rocksdict raises plain `Exception`s, whose messages begin with RocksDB's status.
    """

    def __init__(self, path: Path, label: str, lock_file: BinaryIO) -> None:
        """Open `path`, emptied unless it was written under `label`. Raise OSError if it cannot be created."""
        self.path, self._label, self._lock_file = path, label.encode(), lock_file
        self.is_valid = True
        self.is_failing = False  # a write has failed, so the database only serves reads until it is opened again
        self._is_closed = False
        self._thread_lock = Lock()  # held while another thread uses the database
        self._write_options = rocksdict.WriteOptions()
        self._write_options.disable_wal = True  # type: ignore[method-assign, assignment]  # the stub is wrong
        self._write_options.no_slowdown = True  # a write fails rather than block the event loop
        if not (path.exists() and self._open_existing()):
            self._create()

    def read_value(self, key: bytes) -> bytes | None:
        try:
            return self._rocksdb.get(key)
        except Exception as error:
            raise self.invalidate(str(error)) from None

    def read_range(self, start_key: bytes, stop_key: bytes, max_count: int) -> list[tuple[bytes, bytes]]:
        """Return at most `max_count` (key, value) pairs, from `start_key` until before `stop_key`."""
        pairs: list[tuple[bytes, bytes]] = []
        try:
            iterator = self._rocksdb.iter()
            iterator.seek(start_key)
            while len(pairs) < max_count and iterator.valid() and (key := iterator.key()) < stop_key:
                pairs.append((key, iterator.value()))
                iterator.next()
            iterator.status()
        except Exception as error:
            iterator = None  # the traceback would otherwise keep the database open
            raise self.invalidate(str(error)) from None
        return pairs

    def write_changes(self, changes: Iterable[tuple[bytes, bytes | None]]) -> bool:
        """Write all of `changes`, in which None deletes a key, or none of them. Return whether they were written."""
        if self.is_failing or not self.is_valid:
            return False
        try:
            batch = rocksdict.WriteBatch(raw_mode=True)
            batch.put(_LABEL_KEY, self._label)
            for key, value in changes:
                if value is None:
                    batch.delete(key)
                else:
                    batch.put(key, value)
            self._rocksdb.write(batch, self._write_options)
        except Exception as error:
            self._report_write_error(error)
            return False
        return True

    def flush_writes(self, should_compact: bool = False) -> bool:
        """Make the writes durable, and return whether that succeeded. It blocks, so call it on another thread.

        With `should_compact`, every file is rewritten without the values that were deleted or replaced.
        """
        with self._thread_lock:
            try:
                self._rocksdb.flush()
                if should_compact:
                    options = rocksdict.CompactOptions()
                    options.set_bottommost_level_compaction(rocksdict.BottommostLevelCompaction.force_optimized())
                    self._rocksdb.compact_range(None, None, options)
                    # `compact_range` reports no error, but the next write does.
                    self._rocksdb.put(_LABEL_KEY, self._label, self._write_options)
            except Exception as error:
                self._report_write_error(error)
                return False
        return not self._is_closed

    def invalidate(self, reason: str) -> InvalidStateError:
        """Make `close` delete the files. Return the error that the caller raises."""
        if self.is_valid:
            log.warning("%s will be rebuilt from the changelog: %s", self.path, reason)
        self.is_valid = False
        return InvalidStateError(f"{self.path}: {reason}")

    def clear(self) -> None:
        """Replace the database with an empty one. Raise OSError if that cannot be created."""
        self._close_rocksdb()
        self._create()

    def close(self) -> None:
        self._is_closed = True
        self._close_rocksdb()
        if not self.is_valid:
            self.delete_files()
        self._lock_file.close()

    def delete_files(self) -> None:
        """RocksDB keeps its files open, so reads still work until `close`."""
        if not self._lock_file.closed:
            shutil.rmtree(self.path, ignore_errors=True)

    def _open_existing(self) -> bool:
        try:
            self._rocksdb = rocksdict.Rdict(str(self.path), _create_options())
        except Exception as error:
            log.warning("%s will be rebuilt from the changelog: %s", self.path, error)
            return False
        with suppress(InvalidStateError):
            if self.read_value(_LABEL_KEY) == self._label:
                return True
        self._close_rocksdb()
        return False

    def _create(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)
        self.path.mkdir(0o700)
        try:
            self._rocksdb, self.is_valid = rocksdict.Rdict(str(self.path), _create_options()), True
        except Exception as error:
            raise OSError(str(error)) from None

    def _close_rocksdb(self) -> None:
        """Flush, and abort any compaction. After a failure, the files keep an earlier, consistent state."""
        with suppress(Exception):
            self._rocksdb.cancel_all_background(True)
        with self._thread_lock, suppress(Exception):
            self._rocksdb.close()

    def _report_write_error(self, error: Exception) -> None:
        message = str(error)
        if self._is_closed or message.startswith("Result incomplete"):  # RocksDB asks to wait for a compaction
            return
        if message.startswith("Corruption"):
            self.invalidate(message)
        elif not self.is_failing:
            log.error("Cannot write to %s, so its changes stay in memory: %s", self.path, message)
            self.is_failing = True


@cache
def _get_block_cache() -> rocksdict.Cache:
    return rocksdict.Cache(BLOCK_CACHE_BYTES)


def _create_options() -> rocksdict.Options:
    table_options = rocksdict.BlockBasedOptions()
    table_options.set_block_cache(_get_block_cache())
    table_options.set_bloom_filter(10, False)  # so that the lookup of a new key reads no file
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table_options)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    options.set_write_buffer_size(WRITE_BUFFER_BYTES)
    options.set_max_write_buffer_number(4)
    options.set_memtable_whole_key_filtering(True)
    options.set_memtable_prefix_bloom_ratio(0.02)
    options.set_max_bytes_for_level_base(8 * WRITE_BUFFER_BYTES)
    options.set_target_file_size_base(8 * WRITE_BUFFER_BYTES)
    # The manifest has each file's first and last key. Rewriting it at every change drops those of erased users.
    options.set_max_manifest_file_size(1)
    options.set_manifest_preallocation_size(0)
    options.set_max_file_opening_threads(1)
    options.set_stats_dump_period_sec(0)
    options.set_max_log_file_size(1 << 20)
    options.set_keep_log_file_num(1)
    return options
