"""Builds a `Vocabulary` from training sessions and side features."""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
import polars as pl

from nextpick.data.chunked_frames import AnyFrame, to_chunked_frame
from nextpick.features.pseudonyms import hash_user_id
from nextpick.features.rating_range import RatingRange, fit_rating_range
from nextpick.features.user_history import iter_attribute_pairs
from nextpick.features.vocabulary import Vocabulary
from nextpick.records.events import parse_context
from nextpick.records.metadata import SideFeatures

MAX_EVENT_TYPES = 32
MAX_CONTEXT_FIELDS = 16
MAX_VALUES_PER_FIELD = 100
MIN_VALUE_COUNT = 5
MAX_USER_ATTRIBUTES = 1000
MIN_RATED_FRACTION = 0.5  # If fewer events have a rating, history values are event weights instead.


def build_vocabulary(sessions: AnyFrame, inherited: Vocabulary | None = None) -> Vocabulary:
    """Index the items, event types and contexts. `inherited` entries keep their indices, so its weights stay valid."""
    sessions, inherited = to_chunked_frame(sessions), inherited or Vocabulary([], [], [], has_timestamps=False)
    items = dict.fromkeys([*inherited.items, *sessions.count_values("item_id")["item_id"]])
    event_types = dict.fromkeys([*inherited.event_types, *_sort_counts(sessions.count_values("event_type"))])
    pair_counts: Counter[tuple[str, str]] = Counter()
    # A context may hold a value that is unique to its event, so only a sample of a large log is counted.
    for context, count in _sort_counts(sessions.sample_values("context").value_counts()).items():
        pair_counts.update(dict.fromkeys(parse_context(context), count))
    values_per_field: Counter[str] = Counter()
    context_pairs = dict.fromkeys(inherited.context)
    frequent_pairs = (pair for pair, count in pair_counts.most_common() if count >= MIN_VALUE_COUNT)
    for field, value in dict.fromkeys([*inherited.context, *frequent_pairs]):
        if field in values_per_field or len(values_per_field) < MAX_CONTEXT_FIELDS:
            values_per_field[field] += 1
            if values_per_field[field] <= MAX_VALUES_PER_FIELD:
                context_pairs[field, value] = None
    has_timestamps = inherited.has_timestamps or sessions.sum_values(pl.col("timestamp").count()) > 0
    return Vocabulary(list(items), list(event_types)[:MAX_EVENT_TYPES], list(context_pairs), has_timestamps)


def add_side_features(
    vocabulary: Vocabulary,
    sessions: AnyFrame,
    side_features: SideFeatures,
    levels: Sequence[str],
    user_key: bytes = b"",
) -> Vocabulary:
    """Return `vocabulary` with users, user attributes, item coordinates, event `levels` and rating statistics."""
    sessions = to_chunked_frame(sessions)
    user_ids = [*sessions.count_values("user_id")["user_id"].drop_nulls(), *side_features.users]
    pair_counts = Counter(pair for user in side_features.users.values() for pair in iter_attribute_pairs(user))
    items = (side_features.items.get(item_id, {}) for item_id in vocabulary.items)
    coordinates = [(item["lat"], item["lon"]) if {"lat", "lon"} <= item.keys() else None for item in items]
    rating_range = fit_rating_range(sessions.sample_values("rating").to_numpy())
    valid_ratings = sessions.select(select_valid_ratings(rating_range).drop_nulls())
    ratings = valid_ratings.sample_values("rating").to_numpy()
    return msgspec.structs.replace(
        vocabulary,
        users=list(dict.fromkeys([*vocabulary.users, *(hash_user_id(user_id, user_key) for user_id in user_ids)])),
        coordinates=coordinates if any(coordinates) else [],
        attributes=[pair for pair, count in pair_counts.most_common(MAX_USER_ATTRIBUTES) if count >= MIN_VALUE_COUNT],
        levels=list(levels),
        has_ratings=valid_ratings.height >= MIN_RATED_FRACTION * sessions.height,
        default_rating=float(np.quantile(ratings, 0.5, method="higher")) if len(ratings) else 0,
        mean_rating=float(ratings.mean()) if len(ratings) else 1,
        rating_range=rating_range,
    )


def select_valid_ratings(rating_range: RatingRange | None) -> pl.Expr:
    """Return the column `rating`, with null in place of NaN and of each value outside `rating_range`."""
    rating = pl.col("rating").fill_nan(None)
    return pl.when(rating.is_between(*rating_range)).then(rating) if rating_range else rating


def count_outlier_ratings(events: AnyFrame, rating_range: RatingRange) -> int:
    return int(to_chunked_frame(events).sum_values(~pl.col("rating").drop_nans().is_between(*rating_range)))


def _sort_counts(counts: pl.DataFrame) -> dict[str, int]:
    """Return the `count` of each non-null value in the first column, most frequent first."""
    return dict(counts.drop_nulls().sort("count", counts.columns[0], descending=[True, False]).iter_rows())
