"""Stores each user's most recent items in the release of a feed based on sessions, for the user's home page."""

import msgspec
import numpy as np
import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_labels import EventLabels
from nextpick.data.sequences import SESSION_USER_ID, lookup_item_indices
from nextpick.data.session_chunks import POSITION
from nextpick.features.user_history import RECENT_ITEM_COUNT
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.releases.artifacts import USER_HISTORIES, VOCABULARY, ArtifactBundle

MAX_USER_COUNT = 1_000_000  # the most recently active; each takes about 200 bytes in a worker


def add_recent_items(
    files: ArtifactBundle, sessions: ChunkedFrame, labels: EventLabels, index: VocabularyIndex
) -> None:
    """Add the users of `sessions` to `files`, in the layout of user histories, so that erasure covers them too.

    If the vocabulary already has users, a model has a row for each, so no others are added.
    """
    if not sessions.sum_values(pl.col("user_id").count()):
        return
    events = sessions.select("item_id", "moment", user_id=SESSION_USER_ID, is_positive=labels.is_positive)
    events = events.with_row_index(POSITION).filter(pl.col("user_id").is_not_null())
    recent_events = events.partition_by(pl.col("user_id")).map_chunks(_select_recent_events).materialize()
    user_ids = recent_events.select("user_id", "moment", POSITION).reduce_chunks(_select_recent_users)["user_id"]
    vocabulary = msgspec.json.decode(files[VOCABULARY], type=Vocabulary)
    if vocabulary.users:
        user_indices = index.get_user_indices(user_ids.to_list())
    else:
        users, user_indices = list(map(index.hash_user_id, user_ids)), np.arange(1, len(user_ids) + 1)
        vocabulary = msgspec.structs.replace(vocabulary, users=users, has_user_inputs=False)
        files[VOCABULARY] = msgspec.json.encode(vocabulary)
    users_by_id = pl.DataFrame({"user_id": user_ids, "user": user_indices})

    def index_events(chunk: pl.DataFrame) -> pl.DataFrame:
        chunk = chunk.join(users_by_id, "user_id", maintain_order="left")
        return chunk.select("user", item=pl.Series(lookup_item_indices(chunk["item_id"], index), dtype=pl.Int32))

    recent = recent_events.map_chunks(index_events).filter((pl.col("user") > 0) & (pl.col("item") > 0)).collect()
    recent = recent.sort("user", maintain_order=True)
    row_count, histories = len(vocabulary.users) + 1, ArtifactBundle()
    histories.write_array("starts.npy", recent["user"].to_numpy().searchsorted(np.arange(row_count + 1)))
    histories.write_array("items.npy", recent["item"].to_numpy())
    value = max(1, vocabulary.default_rating * vocabulary.has_ratings)
    histories.write_array("values.npy", np.full(recent.height, value, np.float32))
    for name in "attributes.npy", "friends.npy":
        histories.write_array(name, np.zeros((row_count, 1), np.int32))
    files.add_directory(USER_HISTORIES, histories)


def _select_recent_events(events: pl.DataFrame) -> pl.DataFrame:
    """Return, newest first, each user's last event on each of their recent items, unless that event is negative."""
    return (
        events.sort("moment", POSITION, descending=True)
        .unique(["user_id", "item_id"], keep="first", maintain_order=True)
        .filter("is_positive")
        .filter(pl.int_range(pl.len()).over("user_id") < RECENT_ITEM_COUNT)
    )


def _select_recent_users(events: pl.DataFrame) -> pl.DataFrame:
    newest_first = events.sort("moment", POSITION, descending=True)
    return newest_first.unique("user_id", keep="first", maintain_order=True).head(MAX_USER_COUNT)
