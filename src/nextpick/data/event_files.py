"""Reads event files as frames of EVENT_FRAME_SCHEMA."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl

from nextpick.data.file_parts import describe_line
from nextpick.data.id_cells import (
    build_id_errors,
    clear_placeholder_ids,
    clear_placeholders,
    expand_item_lists,
)
from nextpick.data.order_cells import ORDER_COLUMN_NAMES, find_order_columns, parse_order_amounts
from nextpick.data.tables import CHUNK_RECORDS, CHUNK_ROWS, LINE_COLUMN, ReadOptions, Table, open_table
from nextpick.data.timestamps import TimestampParser
from nextpick.errors import NextpickError, UsageError
from nextpick.records import events as event_records
from nextpick.records.events import DEFAULT_EVENT_TYPE, EVENT_FIELDS, ID_FIELDS, MAX_CONTEXT_LENGTH
from nextpick.records.mapping import (
    CONTEXT_PREFIX,
    LINE_COUNT,
    TIMESTAMP_OFFSET,
    UNIT_PRICE,
    EventMapping,
    FieldExtractor,
    FieldPath,
    JoinedPath,
    is_event_field,
)

log = logging.getLogger(__name__)

EVENT_FRAME_SCHEMA = pl.Schema(  # the fields of `Event` in their order, and then `arrived`
    {
        "item_id": pl.String,
        "event_type": pl.String,
        "timestamp": pl.Float64,  # epoch seconds; null if the file has none
        "context": pl.String,  # a JSON object
        **dict.fromkeys(["event_id", "session_id", "user_id"], pl.String),
        "rating": pl.Float64,
        **dict.fromkeys(["recommendation_id", "order_id"], pl.String),
        **dict.fromkeys(["quantity", "value"], pl.Float64),
        "arrived": pl.Float64,  # when Kafka received the event, or when its file was read
    }
)
# The sort key of events. Capping it at the arrival time keeps an event with a skewed clock from sorting as the newest.
EFFECTIVE_TIME = pl.min_horizontal("timestamp", "arrived")
CONTEXT_COLUMNS = "hour", "weekday", "weather", "device", "place", "market"
MISSING_IDS_REASON = "lack an item_id, or both session_id and user_id"

_TEXT_FIELDS = *EVENT_FIELDS, UNIT_PRICE, LINE_COUNT
_TEXT_SCHEMA = pl.Schema({LINE_COLUMN: pl.Int64, **dict.fromkeys([*_TEXT_FIELDS, "error"], pl.String)})
_EXPECTED_FORMATS = {
    "rating": "a finite number",
    "context": f"a JSON object of at most {MAX_CONTEXT_LENGTH} characters",
}


class ValidatedChunk(NamedTuple):
    events: pl.DataFrame
    ignored_types: pl.Series  # the event type of each row that the mapping ignores
    missing_id_lines: pl.Series  # the line number of each row without the required ids
    errors: pl.DataFrame  # the line number and error message of each invalid row
    unread_columns: Sequence[str] = ()  # the named columns from which no field is read


@dataclass(frozen=True)
class EventFile:
    path: Path
    mapping: Mapping[str, str] = field(default_factory=dict)  # from --map: the file's source path for each field
    columns: Sequence[str] = ()  # the column names, if the file has no header
    settings_mapping: EventMapping = field(default_factory=EventMapping)  # applied where its paths exist in the file
    optional_fields: Collection[str] = ()  # the fields of `mapping` that another file of the same command has
    options: ReadOptions = field(default_factory=ReadOptions)

    def open_table(self, header_names: Collection[str]) -> AbstractContextManager[Table]:
        return open_table(self.path, header_names, self.columns, self.options)

    def describe_line(self, line_number: int) -> str:
        return describe_line(self.path, line_number)

    def serialize_options(self) -> str:
        """Return, as JSON, all that decides how the content is read. The history stores it with each import."""
        # Imports compare this text, so a setting that does not apply to files, or has its default, is omitted.
        settings_mapping = {name: getattr(self.settings_mapping, name) for name in ("fields", "types", "ignore")}
        options = [] if self.options == ReadOptions() else [self.options]
        return msgspec.json.encode([self.mapping, self.columns, settings_mapping, *options], order="sorted").decode()

    def read_events(self) -> pl.DataFrame:
        return pl.concat(self.iter_chunks())

    def iter_chunks(self) -> Iterator[pl.DataFrame]:
        """Yield the events in file order, in bounded chunks. Rows without ids are skipped; invalid rows raise."""
        event_count = ignored_count = skipped_count = 0
        first_line = 0  # of the skipped rows
        for chunk in self.validate_rows():
            for line_number, error in chunk.errors.iter_rows():
                raise NextpickError(f"{self.path}, {self.describe_line(line_number)}: {error}.")
            skipped_count += len(chunk.missing_id_lines)
            first_line = first_line or next(iter(chunk.missing_id_lines), 0)
            event_count, ignored_count = event_count + chunk.events.height, ignored_count + len(chunk.ignored_types)
            yield chunk.events
        if not event_count:
            reason = f": all {ignored_count} are of ignored types" if ignored_count else ""
            reason = f": {skipped_count} rows {MISSING_IDS_REASON}" if skipped_count else reason
            raise NextpickError(f"{self.path} holds no events{reason}.")
        if skipped_count:
            message = "%s: skipped %d rows that %s; first on %s"
            log.warning(message, self.path, skipped_count, MISSING_IDS_REASON, self.describe_line(first_line))

    def validate_rows(self) -> Iterator[ValidatedChunk]:
        """Like `iter_chunks`, but reports invalid rows instead of raising."""
        for name in self.mapping:
            if not is_event_field(name) and name not in self.optional_fields:
                raise UsageError(f"--map cannot set {name!r}. Fields: {', '.join(EVENT_FIELDS)}, context.NAME.")
        with self._open_event_table() as table:
            field_paths = self._resolve_field_paths(table)
            has_nested_paths = any(len(path) > 1 for paths in field_paths.values() for path in _list_operands(paths))
            is_flat = table.rows is not None and not has_nested_paths and not field_paths.get(TIMESTAMP_OFFSET)
            iter_text = partial(_iter_text_from_columns if is_flat else _iter_text_from_records, table, field_paths)
            parser = TimestampParser(lambda: (rows["timestamp"] for rows in iter_text()), self.options.time_format)
            read_columns = {path[0] for paths in field_paths.values() for path in _list_operands(paths)}
            unread_columns = [name for name in table.column_names if name not in read_columns and name.isprintable()]
            for rows in iter_text():
                chunk = self._validate_chunk(clear_placeholder_ids(expand_item_lists(rows)), parser)
                yield chunk._replace(unread_columns=unread_columns)

    def _open_event_table(self) -> AbstractContextManager[Table]:
        item_sources = self.mapping.get("item_id", ""), self.settings_mapping.fields.get("item_id", "")
        return self.open_table(("item_id", *item_sources))

    def _resolve_field_paths(self, table: Table) -> dict[str, list[FieldPath]]:
        """Return each field's paths: from `mapping`, else from `settings_mapping`, else the column of its name."""
        mapped = {name: source for name, source in self.settings_mapping.fields.items() if table.resolve_paths(source)}
        if any(name != source and not name.startswith(CONTEXT_PREFIX) for name, source in mapped.items()):
            mapped |= {name: "" for name, source in self.settings_mapping.fields.items() if not source}
        mapped |= {name: "" for name in ORDER_COLUMN_NAMES if self.settings_mapping.fields.get(name) == ""}
        for name, source in self.mapping.items():
            if is_event_field(name) and table.resolve_paths(source):
                mapped[name] = source
            elif name not in self.optional_fields:
                raise table.build_missing_column_error(source, name)
        defaults = {name: name for name in EVENT_FIELDS if name not in ORDER_COLUMN_NAMES}
        if mapped.get("context") != "":
            defaults |= {CONTEXT_PREFIX + name: name for name in CONTEXT_COLUMNS}
            defaults |= {name: name for name in table.column_names if name.startswith(CONTEXT_PREFIX)}
        field_paths = {name: table.resolve_paths(source) for name, source in (defaults | mapped).items()}
        if not field_paths["item_id"]:
            raise table.build_missing_column_error("item_id", "item_id")
        if not field_paths["session_id"] and not field_paths["user_id"]:
            raise table.build_missing_column_error("session_id or user_id", "session_id")
        field_paths = {name: paths for name, paths in field_paths.items() if paths or name in mapped}
        return find_order_columns(table, field_paths) | field_paths

    def _validate_chunk(self, rows: pl.DataFrame, timestamp_parser: TimestampParser) -> ValidatedChunk:
        source_types = rows["event_type"].fill_null(DEFAULT_EVENT_TYPE)
        type_mapping = {name: self.settings_mapping.map_event_type(name) for name in source_types.unique()}
        renamed_types = {name: event_type for name, event_type in type_mapping.items() if name != event_type}
        event_types = source_types.replace(renamed_types) if renamed_types else source_types
        is_parsed = rows["error"].is_null()
        is_ignored = is_parsed & event_types.is_null()
        has_ids = rows["item_id"].is_not_null() & (rows["session_id"].is_not_null() | rows["user_id"].is_not_null())
        missing_id_lines = rows[LINE_COLUMN].filter(is_parsed & ~is_ignored & ~has_ids)
        rows = rows.with_columns(event_type=event_types).filter(~is_parsed | (~is_ignored & has_ids))

        ratings = rows["rating"].str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        contexts = {text: _normalize_context(text) for text in rows["context"].drop_nulls().unique()}
        converted = {
            "timestamp": timestamp_parser.parse_timestamps(rows["timestamp"]),
            "rating": ratings.set(~ratings.is_finite().fill_null(False), None),
            "context": rows["context"].replace(contexts) if contexts else rows["context"],
        }
        amounts = parse_order_amounts(rows)
        errors = [
            pl.when(converted[name].is_null() & rows[name].is_not_null()).then(
                pl.format(f"cannot read {name} '{{}}'. Expected {expected_format}", pl.col(name).str.head(60))
            )
            for name, expected_format in _EXPECTED_FORMATS.items()
            if converted[name].null_count() > rows[name].null_count()
        ] + [*build_id_errors(rows), *map(pl.lit, amounts.errors)]
        if converted["timestamp"].null_count() > rows["timestamp"].null_count():
            reasons = timestamp_parser.describe_errors(rows["timestamp"])
            errors.insert(0, pl.when(converted["timestamp"].is_null()).then(reasons))
        rows = rows.with_columns(**converted, arrived=time.time(), error=pl.coalesce("error", *errors))
        rows = rows.with_columns(quantity=amounts.quantity, value=amounts.value)
        events = rows.filter(pl.col("error").is_null()).select(EVENT_FRAME_SCHEMA.names())
        invalid_rows = rows.select(LINE_COLUMN, "error").drop_nulls()
        return ValidatedChunk(events, source_types.filter(is_ignored), missing_id_lines, invalid_rows)


def _list_operands(paths: Sequence[FieldPath]) -> list[FieldPath]:
    """Return `paths`, with each joined path replaced by its parts."""
    return [part for path in paths for part in (path[0].parts if isinstance(path[0], JoinedPath) else [path])]


def _list_id_columns(field_paths: Mapping[str, list[FieldPath]]) -> set[str]:
    return {str(path[0]) for name in ID_FIELDS for path in _list_operands(field_paths.get(name, []))}


def _select_path(table: Table, path: FieldPath, field_name: str) -> pl.Expr:
    if isinstance(path[0], JoinedPath):
        operands = (table.select_text(str(part[0]), dates_as_text=True) for part in path[0].parts)
        return pl.concat_str(operands, separator=" ")
    return table.select_text(str(path[0]), field_name == "item_id")


def _iter_text_from_columns(table: Table, field_paths: Mapping[str, list[FieldPath]]) -> Iterator[pl.DataFrame]:
    """Yield frames of _TEXT_SCHEMA. This vectorised path requires that each field path is a whole column."""
    null = pl.lit(None, pl.String)
    values = {}
    for name, paths in field_paths.items():
        alternatives = [_select_path(table, path, name) for path in paths]
        if name in ID_FIELDS:
            alternatives[:-1] = (clear_placeholders(cells, name) for cells in alternatives[:-1])
        values[name] = pl.coalesce(*alternatives, null)
    fields = {name: values.get(name, null) for name in _TEXT_FIELDS}
    if context := [values[name].alias(name.removeprefix(CONTEXT_PREFIX)) for name in values if name not in fields]:
        fields["context"] = _merge_json_objects(fields["context"], pl.struct(context).struct.json_encode())
    columns = {str(path[0]) for paths in field_paths.values() for path in _list_operands(paths)}
    # Concatenated exports repeat their header. Such a row is counted with those that lack an item_id.
    id_paths = {name: field_paths[name] for name in ("item_id", "session_id", "user_id") if field_paths.get(name)}
    is_header = pl.all_horizontal(fields[name].eq_missing(str(paths[0][0])) for name, paths in id_paths.items())
    fields["item_id"] = pl.when(~is_header).then(fields["item_id"])
    for frame in table.iter_frames(columns, _list_id_columns(field_paths), CHUNK_ROWS):
        rows = frame.lazy().select(LINE_COLUMN, **fields, error=null).collect()
        if rows["item_id"].has_nulls():
            rows = rows.filter(~pl.col(LINE_COLUMN).is_in(table.blank_lines.implode()))
        yield rows


def _iter_text_from_records(table: Table, field_paths: Mapping[str, list[FieldPath]]) -> Iterator[pl.DataFrame]:
    """Yield frames of _TEXT_SCHEMA, with one row for each item of each record."""
    extract_fields = FieldExtractor(field_paths).extract_fields
    json_columns = {
        str(path[0])
        for name, paths in field_paths.items()
        for path in _list_operands(paths)
        if len(path) > 1 or name == "context"
    }
    records = table.iter_records(
        [path[0] for path in field_paths["item_id"]], json_columns, _list_id_columns(field_paths)
    )
    for batch in batched(records, CHUNK_RECORDS, strict=False):
        line_numbers, rows = [], []
        for line_number, record, parse_error in batch:
            for fields in extract_fields(record) if record else [{"error": parse_error}]:
                line_numbers.append(line_number)
                try:
                    rows.append({name: v if type(v) is str else _format_value(name, v) for name, v in fields.items()})
                except ValueError as error:
                    rows.append({"error": str(error)})
        columns = {name: [row.get(name) or None for row in rows] for name in (*_TEXT_FIELDS, "error")}
        yield pl.DataFrame({LINE_COLUMN: line_numbers, **columns}, _TEXT_SCHEMA)


def _format_value(name: str, value: object) -> str:
    if name in ID_FIELDS and isinstance(value, dict | list | bool) and (name, type(value)) != ("item_id", list):
        raise ValueError(f"{name} must be a string or a number, not {str(value)[:40]}")
    return msgspec.json.encode(value).decode().removesuffix(".0")


def _normalize_context(text: str) -> str | None:
    try:
        return event_records.serialize_context(event_records.parse_json(text, dict))
    except msgspec.DecodeError, ValueError:
        return None


def _merge_json_objects(first: pl.Expr, second: pl.Expr) -> pl.Expr:
    merged = first.str.strip_suffix("}") + "," + second.str.strip_prefix("{")
    return pl.when(first.is_null() | (first == "{}")).then(second).otherwise(merged)
