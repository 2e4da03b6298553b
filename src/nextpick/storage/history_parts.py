"""The history's Parquet files."""

import io
import logging
from collections.abc import Container, Iterable

import polars as pl

from nextpick.data.event_files import EFFECTIVE_TIME, EVENT_FRAME_SCHEMA
from nextpick.storage.history_log import Part
from nextpick.storage.object_names import generate_name
from nextpick.storage.object_store import ObjectStore, StoreError

log = logging.getLogger(__name__)

PARTS_DIRECTORY = "history/parts"

# The Kafka record that an event came from, and whether a mapping decoded it. These are null for imported events.
SOURCE_SCHEMA = pl.Schema({"partition": pl.String, "offset": pl.Int64, "mapped": pl.Boolean})
# `entry` is the log entry that added the event. Null stands for `Part.last_entry`.
PART_SCHEMA = pl.Schema({**EVENT_FRAME_SCHEMA, "entry": pl.Int32(), **SOURCE_SCHEMA})


class PartFiles:
    """Reads and writes the files in `directory`, whether or not the log references them."""

    def __init__(self, store: ObjectStore, directory: str, schema: pl.Schema) -> None:
        self._store, self._directory, self._schema = store, directory, schema

    def read_file(self, name: str) -> bytes | None:
        return self._store.read_file(f"{self._directory}/{name}")

    def read_events(self, name: str) -> pl.DataFrame | None:
        """Return the rows of the file `name` in the schema, or None if it does not exist."""
        return None if (content := self.read_file(name)) is None else self.decode_events(content)

    def decode_events(self, content: bytes) -> pl.DataFrame:
        return _add_missing_columns(pl.read_parquet(content), self._schema)

    def write_parts(self, frames: Iterable[pl.DataFrame], entry_number: int = 0) -> list[Part]:
        """Write a part for each non-empty frame, or none after an error. `entry_number` is the default `entry`."""
        parts: list[Part] = []
        try:
            for events in frames:
                if events.height:
                    parts.append(self._write_part(_add_missing_columns(events, self._schema), entry_number))
        except BaseException:
            self.discard_parts(parts)
            raise
        return parts

    def list_unreferenced_files(self, referenced_names: Container[str]) -> list[str]:
        names = []
        for name in self._store.list_directory(self._directory):
            if name.startswith("."):  # A killed writer leaves its temporary directory in a local store.
                names += [f"{name}/{child}" for child in self._store.list_directory(f"{self._directory}/{name}")]
            elif name not in referenced_names:
                names.append(name)
        return names

    def delete_file(self, name: str) -> None:
        self._store.delete_path(f"{self._directory}/{name}")

    def discard_files(self, names: Iterable[str]) -> None:
        """Delete unreferenced files. A failure is only logged, since `expire_events` and `erase_ids` try again."""
        for name in names:
            try:
                self.delete_file(name)
            except StoreError as error:
                log.error("Could not delete the history's obsolete part %s: %s", name, error)

    def discard_parts(self, parts: Iterable[Part]) -> None:
        self.discard_files(part.name for part in parts)

    def _write_part(self, events: pl.DataFrame, entry_number: int) -> Part:
        start_time, end_time = events.select(start=EFFECTIVE_TIME.min(), end=EFFECTIVE_TIME.max()).row(0)
        first_entry, last_entry = events.select(first=pl.col("entry").min(), last=pl.col("entry").max()).row(0)
        offsets = events.group_by("partition").agg(lowest=pl.col("offset").min(), highest=pl.col("offset").max())
        part = Part(
            name=f"{generate_name()}.parquet",
            event_count=events.height,
            start_time=start_time,
            end_time=end_time,
            has_timestamps=events["timestamp"].is_not_null().any(),
            last_entry=last_entry or entry_number,
            first_entry=first_entry or 0,
            offset_ranges={name: (lowest, highest) for name, lowest, highest in offsets.drop_nulls().iter_rows()},
        )
        events.write_parquet(buffer := io.BytesIO())
        if not self._store.create_file(f"{self._directory}/{part.name}", buffer.getvalue()):
            raise StoreError(f"The history already has another part with the name {part.name}.")
        return part


def _add_missing_columns(events: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    return events.select(
        pl.col(name) if name in events.columns else pl.lit(None, dtype).alias(name) for name, dtype in schema.items()
    )
