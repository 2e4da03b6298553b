"""Scores releases on one task and one split of an event log."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import nan

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from nextpick.config.settings import Settings
from nextpick.data.event_labels import build_event_labels
from nextpick.data.item_groups import merge_variants, select_representatives
from nextpick.errors import NextpickError
from nextpick.evaluation.baselines import predict_with_biases, predict_with_transitions
from nextpick.evaluation.basket_cases import build_basket_cases
from nextpick.evaluation.cases import (
    ItemTable,
    NextItemCases,
    RankingCases,
    build_last_item_cases,
    build_next_item_cases,
    build_topn_cases,
)
from nextpick.evaluation.confidence_intervals import Doubles
from nextpick.evaluation.item_statistics import ItemStatistics
from nextpick.evaluation.metric_set import MetricSet
from nextpick.evaluation.predictions import predict_lists, predict_ratings
from nextpick.evaluation.ranking_auc import compute_target_aucs
from nextpick.evaluation.ranking_metrics import compute_ranking_metrics
from nextpick.evaluation.rating_cases import RatingCases, build_rating_cases
from nextpick.evaluation.rating_metrics import compute_rating_metrics
from nextpick.evaluation.splits import Task, TrainTestSplit
from nextpick.evaluation.stream import StreamReplay
from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import Release
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.runtime import select_backend
from nextpick.utils.arrays import Ints


class Evaluator:
    """Holds the test cases, so that every feed is scored on the same ones."""

    def __init__(
        self,
        task: Task,
        split: TrainTestSplit,
        side_features: SideFeatures,
        settings: Settings,
        cutoffs: Sequence[int],
        min_prefix: int = 1,
    ) -> None:
        # The models learn each group of variants as one item, so a hit on any sibling counts.
        representatives = select_representatives(split.train, side_features.items)
        split = TrainTestSplit(*(merge_variants(events, representatives) for events in split))
        self.task, self.split, self.side_features, self.settings = task, split, side_features, settings
        self.cutoffs, self._backend = cutoffs, select_backend(settings.device)
        self.cases = self._build_cases(min_prefix)

    @cached_property
    def item_statistics(self) -> ItemStatistics:
        return ItemStatistics(self.cases.item_table, self.split.train, self.side_features)

    def load_release(self, release: Release) -> LoadedRelease:
        return LoadedRelease(release, self.settings, self._backend)

    def score_release(self, release: LoadedRelease) -> MetricSet:
        if isinstance(self.cases, RatingCases):
            return _score_ratings(self.cases, predict_ratings(release, self.cases, self.settings))
        lists = predict_lists(self.cases, release, self.settings, max(self.cutoffs))
        return self.score_lists(lists, compute_target_aucs(self.cases, release, self.settings))

    def score_lists(self, lists: Ints, target_aucs: Doubles | None = None) -> MetricSet:
        """Score `lists` [cases, max(cutoffs)] of indices into `cases.item_table`, in a ranking task."""
        assert isinstance(self.cases, RankingCases)
        target_aucs = np.full(len(self.cases.target_items), nan) if target_aucs is None else target_aucs
        return compute_ranking_metrics(self.cases, lists, target_aucs, self.item_statistics, self.cutoffs)

    def score_stream(self, feed_name: str, release: LoadedRelease, has_ranker: bool) -> MetricSet:
        """Score the lists that a worker publishes for the test events, in the task `stream`."""
        return self._score_replay(self._replay.predict_with_feed(feed_name, release, self.side_features, has_ranker))

    def score_baseline(self) -> MetricSet:
        """Score the baseline that needs no release: biases for ratings, and transition counts for lists."""
        if isinstance(self.cases, RatingCases):
            return _score_ratings(self.cases, predict_with_biases(self.cases.ratings))
        events = self.split.train.filter(build_event_labels(self.split.train, self.settings).is_positive)
        if self.task == "stream":
            return self._score_replay(self._replay.predict_with_counting(events))
        return self.score_lists(predict_with_transitions(events, self.cases, max(self.cutoffs)))

    @cached_property
    def _replay(self) -> StreamReplay:
        assert isinstance(self.cases, NextItemCases)
        return StreamReplay(self.split.test, self.cases, self.settings, max(self.cutoffs))

    def _score_replay(self, lists: Ints) -> MetricSet:
        return replace(self.score_lists(lists), hourly_metrics=self._replay.summarize_hours(lists, self.cutoffs))

    def _build_cases(self, min_prefix: int) -> RankingCases | RatingCases:
        if self.task == "rating":
            return build_rating_cases(self.split, self.settings)
        train_item_ids, test_item_ids = (events["item_id"].unique(maintain_order=True) for events in self.split)
        item_table = ItemTable([*train_item_ids, *self.side_features.items], test_item_ids)
        if self.task == "basket":
            if not (basket_cases := build_basket_cases(self.split.test, item_table)):
                raise NextpickError("No test order has two or more items, so there is nothing to predict.")
            return basket_cases
        labels = build_event_labels(self.split.train, self.settings, self.split.test)
        if self.task == "last":
            return build_last_item_cases(self.split, item_table, labels)
        if self.task == "topn":
            return build_topn_cases(self.split, item_table, labels)
        cases = build_next_item_cases(
            self.split.test, min_prefix, self.split.train, item_table, pl.col("is_target"), labels.is_positive
        )
        if not cases:
            raise NextpickError(f"No test session has more than {min_prefix} event(s), so there is nothing to predict.")
        return cases


def _score_ratings(cases: RatingCases, predicted: ArrayLike) -> MetricSet:
    cluster_indices = cases.cluster_indices[cases.target_cases]
    return compute_rating_metrics(cases.target_values, np.asarray(predicted, float), cluster_indices, cases.threshold)
