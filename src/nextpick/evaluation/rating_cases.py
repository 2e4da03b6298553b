"""The test cases of the task `rating`."""

import logging
from dataclasses import dataclass

import numpy as np
import polars as pl

from nextpick.config.settings import Settings
from nextpick.data.event_labels import build_event_labels
from nextpick.data.vocabulary import MIN_RATED_FRACTION, count_outlier_ratings, select_valid_ratings
from nextpick.errors import NextpickError
from nextpick.evaluation.cases import Cases, ItemTable, build_user_queries
from nextpick.evaluation.splits import TIME_ORDER, TrainTestSplit
from nextpick.features.rating_range import fit_rating_range

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RatingCases(Cases):
    """Each user is one query. A target's value is their latest rating of the item, or else its highest event weight."""

    ratings: TrainTestSplit  # `user_key`, `item_id` and `value`; the test rows are the targets
    threshold: float  # the lowest value that counts as positive

    def __len__(self) -> int:
        """Return the number of ratings to predict."""
        return len(self.target_values)


def has_ratings(events: pl.DataFrame) -> bool:
    return events["rating"].count() >= MIN_RATED_FRACTION * events.height


def build_rating_cases(split: TrainTestSplit, settings: Settings) -> RatingCases:
    is_rated, rating_range = has_ratings(split.train), fit_rating_range(split.train["rating"].to_numpy())
    if is_rated and (outlier_count := count_outlier_ratings(split.test, rating_range)):
        log.warning("Left out %d test ratings outside the range %g to %g", outlier_count, *rating_range)
    split = TrainTestSplit(*(events.with_columns(select_valid_ratings(rating_range)) for events in split))
    labels = build_event_labels(split.train, settings, split.test)
    highest_level = pl.when(~labels.is_negative_pair).then(pl.col("level").max())
    value, pair = pl.col("rating").drop_nulls().last() if is_rated else highest_level, ["user_key", "item_id"]
    train, test = (
        events.with_columns(level=labels.level).sort(TIME_ORDER).group_by(pair).agg(value=value).drop_nulls().sort(pair)
        for events in split
    )
    if train["value"].n_unique() < 2 or test.is_empty():
        raise NextpickError(
            "The task `rating` needs ratings that differ, or several event types, in both training and test. "
            "Name their column with --map rating=COLUMN, or use --task topn."
        )
    item_table, user_keys = ItemTable(test["item_id"]), test["user_key"].unique(maintain_order=True)
    return RatingCases(
        item_table,
        build_user_queries(split.train, user_keys),
        cluster_indices=np.arange(len(user_keys)),
        target_cases=test["user_key"].rle_id().to_numpy().astype(np.int64),
        target_items=item_table.get_indices(test["item_id"]),
        target_values=test["value"].to_numpy(),
        ratings=TrainTestSplit(train, test),
        threshold=(is_rated and settings.positive_from) or float(train["value"].to_numpy().mean()),
    )
