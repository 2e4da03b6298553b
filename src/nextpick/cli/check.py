"""`nextpick check`: a dry run over a file or a topic."""

import asyncio
import dataclasses
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click
import msgspec
from msgspec.structs import replace

from nextpick.cli.file_options import FileOpener, with_event_file_options
from nextpick.cli.options import EXISTING_FILE, with_settings
from nextpick.config.settings import Duration, Settings
from nextpick.errors import NextpickError, UsageError
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import BadEvent, to_wire_fields
from nextpick.records.mapping import is_event_field
from nextpick.records.metadata import EntityType, decode_key, parse_metadata_record

if TYPE_CHECKING:
    import polars as pl

    from nextpick.data.event_files import EventFile

RECORD_TYPES = "events", "items", "users", "links"
MAX_EXAMPLES = 3
MAX_LISTED_VALUES = 20
# Reasons that differ only in a quoted value or a number are counted together.
_VARIABLE_TEXT = re.compile(r"'[^']*'|\d+")


@click.command()
@click.argument("file", type=EXISTING_FILE, required=False)
@click.option("--topic", metavar="T", help="Check this topic's newest records.")
@click.option("--as", "record_type", type=click.Choice(RECORD_TYPES), default="events", help="The type of the records.")
@click.option("--max", "max_count", type=click.IntRange(1), default=10_000, metavar="N", help="Records per partition.")
@click.option("--items", "items_path", type=EXISTING_FILE, help="The catalogue in which to look up item ids.")
@with_settings("brokers", "format", "registry_url", "security_protocol")
@with_event_file_options
def check(
    settings: Settings,
    open_file: FileOpener,
    file: Path | None,
    topic: str | None,
    record_type: str,
    max_count: int,
    items_path: Path | None,
) -> None:
    """Show what would be read from a file or a topic, what would be refused, and why. Changes nothing."""
    if bool(file) == bool(topic) or (topic and record_type == "links"):
        raise UsageError("Name either a FILE or a --topic. Links come only in files.")
    if items_path and record_type != "events":
        raise UsageError("--items applies only to a check of events.")
    report, source = ValidationReport(record_type), open_file(file or Path())
    if items_path:  # A --map of an item's field may be meant for the catalogue alone.
        item_fields = [name for name in source.mapping if name == "item_id" or not is_event_field(name)]
        source = dataclasses.replace(source, optional_fields=item_fields)
    if topic:
        asyncio.run(_check_topic(_apply_field_mapping(settings, source), topic, max_count, report))
    elif record_type == "events":
        _check_event_file(source, report)
    else:
        _check_metadata_file(source, report)
    if report.item_counts:
        catalogue_file = open_file(items_path) if items_path else None
        report.catalogue_summary = _compare_with_catalogue(report.item_counts, settings, catalogue_file, bool(topic))
    for line in report.format_lines(str(file or topic)):
        click.echo("".join(filter(str.isprintable, line)))
    if file and report.refused:
        raise NextpickError(f"A command that reads {file} would stop at its first refused row.")
    if not report.valid_count:
        raise NextpickError(f"{file or topic} holds no {record_type} that can be read.")


@dataclass
class ValidationReport:
    record_type: str
    valid_count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    fields: Counter[str] = field(default_factory=Counter)
    event_types: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)  # by event type
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    refused: Counter[str] = field(default_factory=Counter)  # by reason
    first_occurrences: dict[str, str] = field(default_factory=dict)  # by reason
    time_range: tuple[float, ...] = ()
    merged_row_count: int = 0
    unread_columns: list[str] = field(default_factory=list)
    item_counts: Counter[str] = field(default_factory=Counter)  # events by item id
    catalogue_summary: str = ""

    def add_valid_record(self, record: dict[str, Any]) -> None:
        self.valid_count += 1
        self.fields.update(record.keys())
        if len(self.examples) < MAX_EXAMPLES:
            self.examples.append(record)
        if self.record_type == "events":
            self.event_types[record["event_type"]] += 1
            self.item_counts[record["item_id"]] += 1
            if "timestamp" in record:
                self._extend_time_range(record["timestamp"])

    def add_event_frame(self, events: pl.DataFrame) -> None:
        """Like `add_valid_record` for each row of `events`."""
        from nextpick.streams.kafka.sending import iter_event_records

        self.valid_count += events.height
        self.fields += Counter({column.name: column.count() for column in events.drop("arrived")})
        self.examples += iter_event_records(events.head(MAX_EXAMPLES - len(self.examples)))
        self.event_types.update(dict(events.group_by("event_type", maintain_order=True).len().iter_rows()))
        self.item_counts.update(events["item_id"].to_list())
        if len(timestamps := events["timestamp"].drop_nulls()):
            self._extend_time_range(cast(float, timestamps.min()), cast(float, timestamps.max()))

    def add_invalid_records(self, counter: Counter[str], location: str, reason: str, count: int = 1) -> None:
        counter[key := _VARIABLE_TEXT.sub("", reason)] += count
        self.first_occurrences.setdefault(key, f"{location}: {reason}")

    def format_lines(self, source: str) -> Iterator[str]:
        unread = {"ignored": self.ignored, "left out": self.skipped, "refused": self.refused}
        totals = [f"{counter.total()} {name}" for name, counter in unread.items() if counter or name == "refused"]
        yield f"{source}: {self.valid_count} {self.record_type} would be read, {', '.join(totals)}"
        for title, counts in (
            ("Fields", self.fields),
            ("Event types", self.event_types),
            ("Ignored types", self.ignored),
        ):
            if counts:
                yield f"{title}: " + ", ".join(f"{name} ({n})" for name, n in counts.most_common(MAX_LISTED_VALUES))
        if self.unread_columns:
            yield f"Unread columns: {', '.join(self.unread_columns)}"
        if self.merged_row_count:
            yield f"Variant rows merged into their items: {self.merged_row_count}"
        if self.catalogue_summary:
            yield f"Catalogue: {self.catalogue_summary}"
        if self.time_range:
            yield "Times: " + " to ".join(f"{datetime.fromtimestamp(time, UTC):%FT%TZ}" for time in self.time_range)
        for example in self.examples:
            yield f"  {msgspec.json.encode(example).decode()[:400]}"
        for title, counts in ("Left out", self.skipped), ("Refused", self.refused):
            for key, count in counts.most_common(MAX_LISTED_VALUES):
                yield f"{title} {count}, first at {self.first_occurrences[key]}"

    def _extend_time_range(self, *timestamps: float) -> None:
        self.time_range = min(*self.time_range, *timestamps, inf), max(*self.time_range, *timestamps, -inf)


def _apply_field_mapping(settings: Settings, source: EventFile) -> Settings:
    """Return `settings` with the --map options of `source` added to their mapping."""
    fields = {
        name: path
        for name, path in source.mapping.items()
        if is_event_field(name) or name not in source.optional_fields
    }
    try:
        mapping = replace(settings.mapping, fields=settings.mapping.fields | fields)
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    return replace(settings, mapping=mapping)


def _check_event_file(file: EventFile, report: ValidationReport) -> None:
    from nextpick.data.event_files import MISSING_IDS_REASON

    for chunk in file.validate_rows():
        report.unread_columns = list(chunk.unread_columns)
        report.add_event_frame(chunk.events)
        report.ignored.update(chunk.ignored_types)
        if len(lines := chunk.missing_id_lines):
            report.add_invalid_records(
                report.skipped, file.describe_line(lines[0]), f"rows that {MISSING_IDS_REASON}", len(lines)
            )
        for line_number, reason in chunk.errors.iter_rows():
            report.add_invalid_records(report.refused, file.describe_line(line_number), reason)


def _check_metadata_file(file: EventFile, report: ValidationReport) -> None:
    from nextpick.data.metadata_files import RowType, validate_metadata_rows

    for row in validate_metadata_rows(file, cast(RowType, report.record_type.removesuffix("s"))):
        if row.error:
            report.add_invalid_records(report.refused, file.describe_line(row.line_number), row.error)
        elif row.record:
            report.add_valid_record(row.record)
        else:
            report.merged_row_count += 1


def _compare_with_catalogue(
    item_counts: Counter[str], settings: Settings, file: EventFile | None, uses_kafka: bool
) -> str:
    """Describe the ids in `item_counts` that the catalogue lacks. It is `file`, or else the items topic."""
    from nextpick.data.metadata_files import read_side_features

    if file:
        catalogue_ids = set(read_side_features(file, None, None).items)
    elif uses_kafka or settings.brokers != Settings().brokers or click.get_current_context().params["brokers"]:
        try:
            catalogue_ids = asyncio.run(_read_catalogue_ids(settings))
        except NextpickError as error:
            return f"not compared. {error}"
    else:
        return "not compared. Set --items FILE, or --brokers to read the items topic"
    if not catalogue_ids:
        return "not compared, because the items topic is empty"
    unknown_counts = Counter({item_id: n for item_id, n in item_counts.items() if item_id not in catalogue_ids})
    examples = ", ".join(item_id for item_id, _ in unknown_counts.most_common(MAX_EXAMPLES))
    return (
        f"lacks {len(unknown_counts)} of {len(item_counts)} item ids ({len(unknown_counts) / len(item_counts):.1%}), "
        f"which are in {unknown_counts.total() / item_counts.total():.1%} of the events"
    ) + (f". Most frequent: {examples}" if examples else "")


async def _read_catalogue_ids(settings: Settings) -> set[str]:
    """Return the ids on the items topic. Unlike the worker's reader, this neither creates it nor waits for a broker."""
    from nextpick.streams.kafka.consumers import read_latest_records
    from nextpick.streams.kafka.topics import Topics

    item_ids: set[str] = set()
    settings, topic = replace(settings, broker_timeout=Duration(0)), Topics.from_settings(settings).items
    async for record in read_latest_records(settings, topic, sys.maxsize):
        with suppress(BadEvent):
            item_id = decode_key(record.key) or parse_metadata_record(None, record.value, "item").entity_id
            (item_ids.add if record.value else item_ids.discard)(item_id)
    return item_ids


async def _check_topic(settings: Settings, topic: str, max_count: int, report: ValidationReport) -> None:
    from nextpick.streams.kafka.consumers import read_latest_records

    # The schema registry's subject derives from the name of the events topic.
    decode = make_event_decoder(replace(settings, events_topic=topic), lambda name: report.ignored.update([name]))
    entity_type = cast(EntityType, report.record_type.removesuffix("s"))
    async for record in read_latest_records(settings, topic, max_count):
        try:
            if report.record_type == "events":
                for event in decode(record.value, record.timestamp / 1000, record.headers):
                    report.add_valid_record(to_wire_fields(event))
            elif metadata := parse_metadata_record(record.key, record.value, entity_type).metadata:
                report.add_valid_record(metadata)
            else:
                report.ignored["tombstone"] += 1
        except BadEvent as error:
            location = f"partition {record.partition}, offset {record.offset}"
            report.add_invalid_records(report.refused, location, str(error))
