"""Maps items to products, so that a click on one variant earns credit for the purchase of another."""

import logging
from collections.abc import Mapping

import polars as pl

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.releases.artifacts import MERGED_ITEMS, Release, load_files, load_manifest
from nextpick.releases.rollouts import RolloutLog
from nextpick.reporting.visitors import hash_ids
from nextpick.storage.object_store import CorruptDataError, ObjectStore

log = logging.getLogger(__name__)

type GroupIds = Mapping[str, str | None]  # by item id; None for an item that has left its group


def read_release_group_ids(store: ObjectStore) -> dict[str, str]:
    """Return the groups in the live release, which has those of `train --items` and of withdrawn variants."""
    try:
        if (release_id := RolloutLog(store, DEFAULT_FEED).read_state().live) is None:
            return {}
        manifest = load_manifest(store, DEFAULT_FEED, release_id)
        release = Release(manifest, load_files(store, manifest, manifest.checksums.keys() & {MERGED_ITEMS}))
    except CorruptDataError as error:
        log.warning("The report uses only the group ids in the items topic: %s", error)
        return {}
    return {item_id: member.group_id for item_id, member in release.read_merged_items().items()}


def add_products(actions: pl.DataFrame, group_ids: GroupIds) -> pl.DataFrame:
    """Add `product` to `actions`, whose ids are hashed: the item's group, or else the item."""
    columns = {"item_id": list(group_ids), "group_id": list(group_ids.values())}
    groups = pl.DataFrame(columns, dict.fromkeys(columns, pl.String)).select(hash_ids(*columns)).drop_nulls()
    return actions.with_columns(product=pl.col("item_id").replace(groups["item_id"], groups["group_id"]))
