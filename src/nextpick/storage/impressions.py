"""The history of impressions. It has its own log and parts, so that training never reads them."""

import io
import tempfile
from collections.abc import Iterable
from math import inf
from typing import Any, NamedTuple

import polars as pl

from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.history import History, retry_if_part_replaced
from nextpick.storage.history_log import Part
from nextpick.storage.history_parts import SOURCE_SCHEMA
from nextpick.storage.object_store import ObjectStore

IMPRESSION_FRAME_SCHEMA = pl.Schema(  # the fields of `Impression` and of its `Exposure` in their order, and `arrived`
    {
        **dict.fromkeys(["recommendation_id", "placement"], pl.String()),
        "items": pl.List(pl.String),
        **dict.fromkeys(["session_id", "user_id", "feed", "release", "market"], pl.String()),
        "timestamp": pl.Float64(),  # epoch seconds
        **dict.fromkeys(["experiment", "variant", "unit", "split", "definition_id"], pl.String()),
        "applied_time": pl.Float64(),
        "arrived": pl.Float64(),  # when Kafka received the record
    }
)
# A recommendation record has one `id` in every feed's topic, so it takes the placement too to identify a list.
_IDENTITY_COLUMNS = "recommendation_id", "placement"
_SOURCE_COLUMNS = "entry", "partition", "offset"
_RUN_COLUMNS = "experiment", "definition_id", "applied_time"


class ImpressionHistory(History):
    """What `History` and its functions call an event is here an impression. Read them with `scan_impressions`."""

    log_directory, parts_directory = "impressions/log", "impressions/parts"
    part_schema = pl.Schema({**IMPRESSION_FRAME_SCHEMA, "entry": pl.Int32(), **SOURCE_SCHEMA})


class _Revision(NamedTuple):
    name: str
    end_time: float  # of its newest impression


def scan_impressions(store: ObjectStore, since: float | None = None) -> pl.LazyFrame:
    """Return one row for each distinct impression from the epoch time `since` on, in no particular order.

    The columns are those of IMPRESSION_FRAME_SCHEMA, with `experiment_revision` in place of `definition_id` and
    `applied_time`. The frame is a snapshot: later writes to the store do not affect it.
    """
    start_time = -inf if since is None else since
    rows = _scan_parts(ImpressionHistory(store), start_time)
    duplicates, revisions = _find_duplicates(rows), _find_revisions(rows)
    rows = rows.filter(start_time <= EFFECTIVE_TIME)
    if duplicates.height:
        rows = rows.join(duplicates.lazy(), _SOURCE_COLUMNS, "anti")
    names = [name for name in IMPRESSION_FRAME_SCHEMA if name not in _RUN_COLUMNS[1:]]
    # An expression, unlike a join, costs nothing in a query that does not select it.
    revision = pl.struct(_RUN_COLUMNS).hash().replace_strict(revisions, default=None, return_dtype=pl.String)
    return rows.select(*names, experiment_revision=revision)


@retry_if_part_replaced
def _scan_parts(history: ImpressionHistory, start_time: float) -> pl.LazyFrame:
    history.refresh()
    parts = [part for part in history.state.parts.values() if part.end_time >= start_time]
    return pl.concat([pl.LazyFrame(schema=history.part_schema), *(_scan_part(history, part) for part in parts)])


def _scan_part(history: ImpressionHistory, part: Part) -> pl.LazyFrame:
    """Scan a copy of `part` in an unnamed temporary file, which takes no memory and outlives a merge of the part."""
    content = history.read_part_file(part)
    if history.has_pending_erasures:
        drop_erased_events(pl.read_parquet(content), history.erasures).write_parquet(buffer := io.BytesIO())
        content = buffer.getvalue()
    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        return pl.scan_parquet(file).with_columns(pl.col("entry").fill_null(part.last_entry))


def _find_duplicates(rows: pl.LazyFrame) -> pl.DataFrame:
    """Return the sources of the rows that repeat an earlier one. A worker's own record, with its exposure, is kept."""
    # Comparing hashes first keeps the ids of only the few repeated rows in memory.
    key = pl.struct(_IDENTITY_COLUMNS).hash()
    keys = rows.select(key).collect(engine="streaming").to_series().sort()
    repeated_keys = keys.filter(keys == keys.shift())
    if repeated_keys.is_empty():
        return pl.DataFrame()
    return (
        rows.filter(key.is_in(repeated_keys.implode()))
        .select(*_IDENTITY_COLUMNS, *_SOURCE_COLUMNS, time=EFFECTIVE_TIME, is_reported=pl.col("experiment").is_null())
        .sort("is_reported", "time", *_SOURCE_COLUMNS)
        .filter(~pl.struct(_IDENTITY_COLUMNS).is_first_distinct())
        .select(_SOURCE_COLUMNS)
        .collect(engine="streaming")
    )


def _find_revisions(rows: pl.LazyFrame) -> dict[int, str]:
    """Return the revision of each run, by the run's hash. A run is one worker's use of one definition."""
    runs = (
        rows.drop_nulls("experiment")
        .group_by(_RUN_COLUMNS)
        .agg(end_time=pl.col("timestamp").max())
        .sort("applied_time", "definition_id")
        .with_columns(key=pl.struct(_RUN_COLUMNS).hash())
        .collect(engine="streaming")
    )
    return {
        key: name
        for experiment_runs in runs.partition_by("experiment")
        for key, name in zip(experiment_runs["key"], _name_revisions(experiment_runs.to_dicts()), strict=True)
    }


def _name_revisions(runs: Iterable[dict[str, Any]]) -> Iterable[str]:
    """Yield the revision of each of one experiment's `runs`, which are in the order of their `applied_time`.

    Workers share no counter, so a return to an earlier definition is recognised here: it is a run that starts after
    another definition was applied, and after the earlier one's last impression. A restart continues a revision, and so
    does a worker that receives a change later than the others.
    """
    revisions_by_definition: dict[str, list[_Revision]] = {}
    previous_id = None
    for run in runs:
        definition_id = run["definition_id"]
        revisions = revisions_by_definition.setdefault(definition_id, [])
        if not revisions:
            revisions.append(_Revision(definition_id, -inf))
        elif definition_id != previous_id and revisions[-1].end_time < run["applied_time"]:
            revisions.append(_Revision(f"{definition_id}-{len(revisions) + 1}", -inf))
        revisions[-1] = _Revision(revisions[-1].name, max(revisions[-1].end_time, run["end_time"]))
        previous_id = definition_id
        yield revisions[-1].name
