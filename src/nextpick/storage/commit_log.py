"""Append-only logs of versioned JSON entries, one file each."""

import logging
from collections.abc import Iterator

import msgspec

from nextpick.storage.object_store import CorruptDataError, ObjectStore, StoreError

log = logging.getLogger(__name__)


class _FormatHeader(msgspec.Struct):
    format: int


def decode_versioned[T](content: bytes, struct_type: type[T], max_format: int, source: str) -> T:
    """Decode JSON whose `format` is from 1 to `max_format`. `source` names the file in errors."""
    try:
        version = msgspec.json.decode(content, type=_FormatHeader).format
        if not 1 <= version <= max_format:
            raise StoreError(
                f"{source} has format {version}; this nextpick reads up to format {max_format}. Upgrade it."
            )
        return msgspec.json.decode(content, type=struct_type)
    except (msgspec.DecodeError, ValueError) as error:
        raise CorruptDataError(f"{source} is corrupt: {error}") from None


class CommitLog[T]:
    """Entries numbered from 1 without gaps. Of the writers that append the same number, exactly one succeeds."""

    def __init__(self, store: ObjectStore, directory: str, entry_type: type[T], max_format: int) -> None:
        self._store, self._directory, self._entry_type, self._max_format = store, directory, entry_type, max_format

    def get_last_number(self) -> int:
        stems = (name.removesuffix(".json") for name in self._store.list_directory(self._directory))
        return max((int(stem) for stem in stems if stem.isdigit()), default=0)

    def read_entry(self, number: int) -> T | None:
        content = self._store.read_file(path := self._get_path(number))
        return None if content is None else decode_versioned(content, self._entry_type, self._max_format, path)

    def read_entries_after(self, number: int) -> Iterator[T]:
        while (entry := self.read_entry(number := number + 1)) is not None:
            yield entry

    def append_entry(self, number: int, entry: T) -> bool:
        """Write `entry` as `number`. Return False if another writer has already written that number."""
        if not self._store.create_file(path := self._get_path(number), msgspec.json.encode(entry)):
            return False
        try:
            self._store.update_change_token()
        except StoreError as error:  # The entry is committed, so the append must not be reported as failed.
            log.warning("Workers will read %s only at their next periodic check: %s", path, error)
        return True

    def _get_path(self, number: int) -> str:
        return f"{self._directory}/{number:08}.json"
