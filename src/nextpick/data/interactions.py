"""The sparse user-item matrix, with side features, on which history models are trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.data.chunked_frames import AnyFrame, to_chunked_frame
from nextpick.data.event_labels import EventLabels
from nextpick.data.sequences import SESSION_USER_ID, lookup_item_indices
from nextpick.data.session_chunks import POSITION
from nextpick.data.vocabulary import select_valid_ratings
from nextpick.features.user_history import MAX_HISTORY_LENGTH, UserHistoryBatch
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.records.metadata import Metadata, SideFeatures
from nextpick.utils.arrays import Floats, Ints, Mask, pad_rows


@dataclass(frozen=True)
class Interactions:
    """One entry for each (user, item) pair, sorted by user and then newest first.

    User 0 and item 0 are padding and have no entries. Users 1 to `user_count` are the vocabulary's users, some of
    whom may have no entries. Each higher user index is an anonymous session.
    """

    users: Ints
    items: Ints
    values: Floats  # the latest rating if `has_ratings`, else the highest event weight, from 1
    ages: Floats  # 0 for the newest event of the log and 1 for the oldest
    shape: tuple[int, int]  # users and items, including padding
    has_ratings: bool
    item_metadata: Sequence[Metadata]  # by item index; empty for an item without metadata
    attributes: Ints  # [user_count + 1, any], as in UserHistoryBatch
    attribute_count: int  # including padding
    friends: Ints  # [user_count + 1, any]; the users whom each user trusts
    # Whether the user's last feedback on the item is negative; None if no entry is. Without a rating, such an entry has
    # the value NEGATIVE_EVENT_VALUE.
    is_negative: Mask | None = None

    def __len__(self) -> int:
        return len(self.items)

    @property
    def user_count(self) -> int:
        return len(self.friends) - 1

    @cached_property
    def starts(self) -> Ints:
        """The entries of user u are `starts[u] : starts[u + 1]`."""
        return self.users.searchsorted(np.arange(self.shape[0] + 1))

    def to_matrix(self) -> csr_array:
        return csr_array((self.values, (self.users, self.items)), self.shape)

    def select_entries(self, mask: Mask) -> Self:
        """Return the entries that `mask` selects, with the same shape and side features."""
        arrays = {name: getattr(self, name) for name in ("users", "items", "values", "ages", "is_negative")}
        return replace(self, **{name: array[mask] for name, array in arrays.items() if array is not None})

    def get_batch(self, users: Ints) -> UserHistoryBatch[np.ndarray]:
        """Return the model inputs of `users`, in the same form as at serving time."""
        starts, lengths = self.starts[users], self.starts[users + 1] - self.starts[users]
        offsets = np.arange(lengths.max(initial=1))
        mask = offsets < lengths[:, None]
        entries = (starts[:, None] + offsets) * mask
        known_users = users * (users <= self.user_count)
        items, values = self.items[entries] * mask, self.values[entries] * mask
        return UserHistoryBatch(items, values, self.attributes[known_users], self.friends[known_users])


def build_interactions(
    sessions: AnyFrame,
    side_features: SideFeatures,
    index: VocabularyIndex,
    labels: EventLabels,
    validation_sessions: pl.Series | None = None,
) -> Interactions:
    """Aggregate `sessions` by user and item. Those in `validation_sessions` keep their user rows but add no entries."""
    vocabulary, user_count = index.vocabulary, len(index.vocabulary.users)
    events = (
        to_chunked_frame(sessions)
        .map_chunks(lambda chunk: _index_events(chunk, index, labels))
        .with_row_index(POSITION)
    )
    is_anonymous_user = pl.col("user") > user_count
    anonymous_users = (
        events.select(pl.col("user").filter(is_anonymous_user).unique()).collect()["user"].sort().to_numpy()
    )
    if validation_sessions is not None:
        events = events.filter(~pl.col("session").is_in(validation_sessions.unique().implode()))
    events = events.sort_by(pl.struct("moment", "timestamp", POSITION)).with_row_index("rank")
    age = 1 - (pl.col("rank") + 1) / events.height
    by_user = (
        events.filter(pl.col("item") > 0)
        .select("user", "item", "value", "event_type", "rating", age=age)
        .sort_by(pl.col("user"))
    )
    entries = by_user.map_chunks(lambda chunk: _aggregate_pairs(chunk, vocabulary, labels)).collect()
    users = entries["user"].to_numpy().copy()
    is_anonymous = users > user_count
    users[is_anonymous] = user_count + 1 + anonymous_users.searchsorted(users[is_anonymous])
    metadata_by_pseudonym = {index.hash_user_id(user_id): user for user_id, user in side_features.users.items()}
    user_metadata = [{}, *(metadata_by_pseudonym.get(pseudonym, {}) for pseudonym in vocabulary.users)]
    return Interactions(
        users,
        entries["item"].to_numpy().copy(),
        entries["value"].to_numpy(writable=True),
        entries["age"].to_numpy(writable=True),
        shape=(user_count + 1 + len(anonymous_users), len(vocabulary.items) + 1),
        has_ratings=vocabulary.has_ratings,
        item_metadata=[{}, *(side_features.items.get(item_id, {}) for item_id in vocabulary.items)],
        attributes=pad_rows([index.get_attribute_indices(user) for user in user_metadata], np.int64),
        attribute_count=len(vocabulary.attributes) + 1,
        friends=pad_rows([index.get_friend_indices(user) for user in user_metadata], np.int64),
        is_negative=entries["is_negative"].to_numpy() if entries["is_negative"].any() else None,
    )


def _index_events(sessions: pl.DataFrame, index: VocabularyIndex, labels: EventLabels) -> pl.DataFrame:
    """Replace the ids with `item` and `user` indices, and add `value`. An anonymous session is a user of its own."""
    vocabulary, user_ids = index.vocabulary, sessions["user_id"].drop_nulls().unique().to_list()
    index_by_user_id = dict(zip(user_ids, index.get_user_indices(user_ids).tolist(), strict=True))
    return sessions.select(
        "session",
        "moment",
        "timestamp",
        "event_type",
        "rating",
        user=SESSION_USER_ID.replace_strict(index_by_user_id, default=None, return_dtype=pl.Int64),
        item=pl.Series(lookup_item_indices(sessions["item_id"], index)),
        value=select_valid_ratings(vocabulary.rating_range) if vocabulary.has_ratings else labels.level,
    ).with_columns(pl.col("user").replace(0, None).fill_null(len(vocabulary.users) + 1 + pl.col("session")))


def _aggregate_pairs(events: pl.DataFrame, vocabulary: Vocabulary, labels: EventLabels) -> pl.DataFrame:
    """Return the entries of the users of `events`, which hold all events of each user, oldest first."""
    pair_value = pl.col("value").drop_nulls().last() if vocabulary.has_ratings else pl.col("value").max()
    is_negative, value = pl.col("is_negative"), pl.col("value")
    has_no_rating = value.is_null() if vocabulary.has_ratings else pl.lit(True)
    return (
        events.group_by("user", "item")
        .agg(pair_value, pl.col("age").min(), is_negative=labels.is_negative_pair)
        .with_columns(
            value=pl.when(is_negative & has_no_rating)
            .then(NEGATIVE_EVENT_VALUE)
            .otherwise(value.fill_null(vocabulary.default_rating))
        )
        .sort("user", "age")
        .filter(pl.int_range(pl.len()).over("user") < MAX_HISTORY_LENGTH)
        .cast({"value": pl.Float32, "age": pl.Float32})
    )
