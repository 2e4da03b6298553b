"""A local copy of the items topic, from which updates are merged."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from aiokafka import ConsumerRecord

from nextpick.records.events import MAX_ID_LENGTH
from nextpick.records.item_updates import TOMBSTONE
from nextpick.records.partial_items import get_partial_header

CACHE_KIB = 32 * 1024  # SQLite creates its temporary file once the table exceeds this
_WITHDRAWN_TOPIC_PARTITION = -1

_SCHEMA = f"""
    PRAGMA cache_size = -{CACHE_KIB};
    PRAGMA journal_mode = OFF;
    CREATE TABLE records (
        key BLOB, partition INTEGER, timestamp INTEGER, value BLOB, header BLOB, PRIMARY KEY (key, partition)
    );
"""


class StoredItem(NamedTuple):
    value: bytes | None  # the latest one; TOMBSTONE if the item is withdrawn, and None if it has no record
    partial_header: bytes | None  # of the latest record; None if it is whole
    # Producers with different partitioners leave one key in several partitions, which are compacted separately.
    contents_by_partition: dict[int, tuple[bytes, bytes | None]]  # the value and the partial header


NO_ITEM = StoredItem(None, None, {})


class ItemTable:
    """The latest record of each key in each partition, in a temporary database so that memory use is bounded."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def clear(self) -> None:
        with self._database:
            self._database.execute("DELETE FROM records")

    def put_records(self, records: Iterable[ConsumerRecord], withdrawn_topic: str) -> None:
        """Store `records`. One of `withdrawn_topic` counts as a tombstone older than any record of the items topic."""
        rows = (
            (record.key, _WITHDRAWN_TOPIC_PARTITION, -2, TOMBSTONE, None)  # a record with no timestamp has -1
            if record.topic == withdrawn_topic
            else (
                record.key,
                record.partition,
                record.timestamp or 0,
                record.value or TOMBSTONE,
                get_partial_header(record.headers),
            )
            for record in records
            if record.key and len(record.key.decode(errors="replace")) <= MAX_ID_LENGTH
        )
        with self._database:
            self._database.executemany(
                "INSERT INTO records VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE "
                "SET timestamp = excluded.timestamp, value = excluded.value, header = excluded.header",
                rows,
            )

    def get_items(self, keys: Sequence[bytes]) -> dict[bytes, StoredItem]:
        """Return the items of those `keys` that have a record. SQLite allows 32,766 `keys`."""
        placeholders = ",".join("?" * len(keys))
        query = f"SELECT key, timestamp, partition, value, header FROM records WHERE key IN ({placeholders})"
        items: dict[bytes, StoredItem] = {}
        for key, _, partition, value, header in sorted(self._database.execute(query, keys), key=itemgetter(1, 2)):
            contents_by_partition = items[key].contents_by_partition if key in items else {}
            if partition != _WITHDRAWN_TOPIC_PARTITION:
                contents_by_partition[partition] = value, header
            items[key] = StoredItem(value, header, contents_by_partition)
        return items

    def iter_listed_keys(self) -> Iterator[bytes]:
        """Yield each key that is not withdrawn, once for each partition that holds it."""
        return (key for (key,) in self._database.execute("SELECT key FROM records WHERE length(value) > 0"))
