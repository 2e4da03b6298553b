"""Merges the variants of each group into one item, so that every model learns from all their events."""

from collections.abc import Iterable, Mapping

import polars as pl

from nextpick.data.chunked_frames import AnyFrame, ChunkedFrame
from nextpick.data.session_chunks import count_sessions_by_value
from nextpick.records.item_groups import GroupMember, get_group_id
from nextpick.records.metadata import Metadata

VARIANT_COLUMN = "variant_id"  # the `item_id` that an event had before the merge
_COUNT_SCHEMA = {"item_id": pl.String, "previous_count": pl.Int64}


def collect_group_ids(items: Mapping[str, Metadata]) -> dict[str, str]:
    """Return the group id of each of `items` that has one."""
    return {item_id: group_id for item_id, item in items.items() if (group_id := get_group_id(item))}


def select_representatives(
    sessions: AnyFrame, items: Mapping[str, Metadata], previous_counts: Iterable[tuple[str, int]] = ()
) -> dict[str, str]:
    """Return, for each of `items` that has a group, the variant that represents the group in the vocabulary.

    It is the variant in the most `sessions`, unless `previous_counts`, the session count of each item of the live
    release, has any. Then a warm start keeps its embedding, and the gate can compare the two releases.
    """
    if not (group_ids := collect_group_ids(items)):
        return {}
    variants = (
        pl.DataFrame({"item_id": list(group_ids), "group_id": list(group_ids.values())})
        .join(pl.DataFrame(list(previous_counts), _COUNT_SCHEMA, orient="row"), "item_id", "left")
        .join(count_sessions_by_value(sessions, "item_id"), "item_id", "left")
        .sort("previous_count", "count", "item_id", descending=[True, True, False], nulls_last=True)
    )
    return dict(variants.select("item_id", representative=pl.col("item_id").first().over("group_id")).iter_rows())


def merge_variants(events: pl.DataFrame, representatives: Mapping[str, str]) -> pl.DataFrame:
    """Replace each `item_id` with its representative, and add VARIANT_COLUMN. Merged `events` are returned as is."""
    if not representatives or VARIANT_COLUMN in events.columns:
        return events
    return events.with_columns(pl.col("item_id").replace(representatives), pl.col("item_id").alias(VARIANT_COLUMN))


def merge_chunk_variants(events: ChunkedFrame, representatives: Mapping[str, str]) -> ChunkedFrame:
    return (
        events.map_chunks(lambda chunk: merge_variants(chunk, representatives)).materialize()
        if representatives
        else events
    )


def count_variant_sessions(sessions: ChunkedFrame, items: Mapping[str, Metadata]) -> dict[str, GroupMember]:
    """Return the group and the session count of each of `items` that `merge_variants` has merged in `sessions`."""
    if VARIANT_COLUMN not in sessions.schema:
        return {}
    counts = dict(count_sessions_by_value(sessions, VARIANT_COLUMN).iter_rows())
    group_ids = collect_group_ids(items)
    return {item_id: GroupMember(group_id, counts.get(item_id, 0)) for item_id, group_id in group_ids.items()}


def add_distinct_items(item_ids: list[str], items: Mapping[str, Metadata]) -> list[str]:
    """Return `item_ids`, followed by the other `items`, except those whose group is there already."""
    group_ids, selected = collect_group_ids(items), dict.fromkeys(item_ids)
    used_group_ids = set(map(group_ids.get, item_ids))
    for item_id in items:
        if (group_id := group_ids.get(item_id)) is None or group_id not in used_group_ids:
            selected[item_id] = None
            used_group_ids.add(group_id)
    return list(selected)
