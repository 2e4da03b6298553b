"""Imports event files into the history, and removes imports."""

import polars as pl
from msgspec.structs import replace

from nextpick.data.event_files import EventFile
from nextpick.data.file_parts import compute_checksum
from nextpick.errors import UsageError
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.history import History, PartReplacedError, retry_if_part_replaced
from nextpick.storage.history_log import HistoryEntry, ImportRecord, Part


def import_file(history: History, file: EventFile) -> int:
    """Add the events of `file` atomically and return their number, or 0 if the history already has this import.

    An import of the same content with other options replaces the earlier one.
    """
    checksum, read_options = compute_checksum(file.path), file.serialize_options()
    parts: list[Part] = []
    applied_erasure_count = None
    while True:
        history.refresh()
        previous = history.state.imports.get(checksum)
        if previous and previous.read_options == read_options:
            history.files.discard_parts(parts)
            return 0
        # After a write conflict the parts are reused, unless a new erasure may cover their events.
        if applied_erasure_count != history.erasures.count:
            history.files.discard_parts(parts)
            chunks = (drop_erased_events(chunk, history.erasures) for chunk in file.iter_chunks())
            parts, applied_erasure_count = history.files.write_parts(chunks), history.erasures.count
        try:
            removal = _prepare_removal(history, previous) if previous else HistoryEntry()
        except PartReplacedError:
            continue
        new_parts = [replace(part, last_entry=history.state.entry_number + 1) for part in parts]
        record = ImportRecord(checksum, read_options, file.path.name)
        entry = replace(removal, added_parts=removal.added_parts + new_parts, added_import=record)
        if history.commit_entry(entry, discard_on_conflict=False):
            history.merge_parts()
            return sum(part.event_count for part in parts)
        history.files.discard_parts(removal.added_parts)


@retry_if_part_replaced
def remove_import(history: History, import_id: str) -> int:
    """Delete the events of the import `import_id`, and return their number."""
    while True:
        history.refresh()
        record = next((record for record in history.state.imports.values() if record.id == import_id), None)
        if record is None:
            raise UsageError(f"The history has no import {import_id!r}. `nextpick history stats` lists the ids.")
        entry = replace(_prepare_removal(history, record), removed_import=record.checksum)
        removed_count = history.state.count_removed_events(entry)
        if history.commit_entry(entry):
            return removed_count


def _prepare_removal(history: History, record: ImportRecord) -> HistoryEntry:
    parts = [part for part in history.state.parts.values() if part.spans_entry(record.entry_number)]
    return history.rewrite_parts(parts, lambda events: events.filter(pl.col("entry") != record.entry_number))
