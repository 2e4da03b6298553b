"""The offline gate: compares a candidate with the live release and with baselines, on sessions that none has seen."""

from dataclasses import dataclass, field
from functools import cached_property
from math import sqrt

import numpy as np
import polars as pl

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_labels import EventLabels, build_event_labels
from nextpick.data.session_chunks import collect_newest_sessions, count_sessions
from nextpick.data.splits import (
    MAX_VALIDATION_SESSIONS,
    ValidationSplit,
    select_testable_sessions,
    split_for_validation,
)
from nextpick.errors import ReleaseRejected
from nextpick.evaluation.baselines import compute_trending_items
from nextpick.evaluation.basket_cases import build_basket_cases
from nextpick.evaluation.cases import NextItemCases, RankingCases, build_next_item_cases
from nextpick.evaluation.confidence_intervals import Doubles, estimate_mean
from nextpick.evaluation.predictions import predict_ratings, rank_with_popularity, rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.releases.artifacts import Release
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.utils.arrays import Floats, Ints

# Two training runs of one model on the same events differ by about this fraction, so a smaller loss is accepted.
TOLERANCE = 0.02
CUTOFF = 20
MAX_CASE_COUNT = 20_000  # Above it, targets are sampled, since those of one session are correlated anyway.
BASELINE_NAMES = {"live": "the live release", "popular": "popularity", "mean": "the mean rating"}


@dataclass
class GateVerdict:
    """A candidate's metrics, and a description of its failure against each baseline that it is worse than."""

    metrics: dict[str, float]
    failures: dict[str, str] = field(default_factory=dict)

    def raise_on_failure(self) -> None:
        if self.failures:
            raise ReleaseRejected(next(iter(self.failures.values())))


def split_by_time(
    sessions: ChunkedFrame, live: Release | None, min_session_count: int, is_positive: pl.Expr | None = None
) -> ValidationSplit:
    """Hold out the newer half of the sessions that began after the data of `live`, or at least `min_session_count`.

    The candidate trains on the older half, so that it can learn something that `live` has not.
    """
    if not live:
        return split_for_validation(sessions, is_positive)
    data = live.manifest.data
    is_unseen = (pl.col("entry").min() > data.history_entry) & (pl.col("moment").min() >= (data.end_time or 0))
    unseen = select_testable_sessions(sessions.filter(is_unseen.over("session")).materialize(), is_positive)
    if (unseen_count := count_sessions(unseen)) <= min_session_count:
        return ValidationSplit(sessions, unseen.collect())
    fraction, max_count = max(0.5, min_session_count / unseen_count), max(min_session_count, MAX_VALIDATION_SESSIONS)
    return ValidationSplit(sessions, collect_newest_sessions(unseen, fraction, max_count))


class Gate:
    """Evaluates candidates on the validation sessions of `split`. Cases and baselines are computed at first use."""

    def __init__(
        self, split: ValidationSplit, live: Release | None, feed: Feed, settings: Settings, is_enforced: bool = True
    ) -> None:
        """Unless the gate `is_enforced`, a candidate fails only by being worse than the mean rating."""
        self._split, self._live, self._feed, self._settings = split, live, feed, settings
        self._is_enforced = is_enforced

    def evaluate_candidate(self, candidate: Release) -> GateVerdict:
        """Compare `candidate` with each baseline, whose metrics have a prefix, as in `live_mrr@20`."""
        # A rating model is not trained to predict the next item, so it is ranked only to replace a model that is.
        replaces_ranking_model = self._live and not self._live.manifest.predicts_ratings
        compares_ranks = not candidate.manifest.predicts_ratings or replaces_ranking_model
        ranks = rank_with_release(self._cases, candidate, self._settings)
        verdict, case_scores = GateVerdict(summarize_ranks(ranks)), _compute_case_scores(ranks)
        for baseline, baseline_ranks in self._baseline_ranks.items():
            baseline_metrics = summarize_ranks(baseline_ranks)
            for metric, baseline_scores in _compute_case_scores(baseline_ranks).items():
                verdict.metrics[f"{baseline}_{metric}"] = baseline_metrics[metric]
                if compares_ranks and not (baseline == "popular" and self._feed.ranks_by_similarity):
                    self._compare_metric(verdict, baseline, metric, baseline_scores - case_scores[metric], self._cases)
        if candidate.manifest.predicts_ratings:
            self._compare_ratings(verdict, LoadedRelease(candidate, self._settings))
        return verdict

    @cached_property
    def _labels(self) -> EventLabels:
        return build_event_labels(self._split.sessions, self._settings)

    @cached_property
    def _cases(self) -> RankingCases:
        if self._feed.based_on == "cart":
            return build_basket_cases(self._split.split_for_gate(self._settings.gate_sessions).test)
        return self._build_cases(predicts_ratings=False)

    def _build_cases(self, predicts_ratings: bool) -> NextItemCases:
        calibration, test = self._split.split_for_gate(self._settings.gate_sessions)
        earlier_sessions = pl.concat([self._split.collect_user_events(test), calibration])
        is_eligible = self._labels.get_target_filter(predicts_ratings)
        is_sampled = pl.int_range(pl.len()).shuffle(seed=0) < MAX_CASE_COUNT + test["session"].n_unique()
        return build_next_item_cases(
            test, earlier_sessions=earlier_sessions, target_filter=is_sampled, is_eligible=is_eligible
        )

    @cached_property
    def _baseline_ranks(self) -> dict[str, Ints]:
        ranks = {"live": rank_with_release(self._cases, self._live, self._settings)} if self._live else {}
        ranking = compute_trending_items(self._split.train.filter(self._labels.is_positive))
        return ranks | {"popular": rank_with_popularity(self._cases, ranking, self._settings, self._feed)}

    def _compare_ratings(self, verdict: GateVerdict, candidate: LoadedRelease) -> None:
        cases, settings = self._build_cases(predicts_ratings=True), self._settings
        # The candidate's vocabulary decides which targets are outliers, so that all are scored on the same cases.
        targets = cases.get_target_values(candidate, settings).astype(np.float64)
        if np.isnan(targets).all():
            return
        if not np.isfinite(candidate_ratings := predict_ratings(candidate, cases, settings)).all():
            raise ReleaseRejected("its predicted ratings are NaN or infinite")
        squared_errors = np.square(candidate_ratings - targets)
        verdict.metrics["rmse"] = _compute_rmse(squared_errors)
        baseline_ratings: dict[str, Floats | float] = {}
        if self._live and self._live.manifest.predicts_ratings:
            baseline_ratings["live"] = predict_ratings(LoadedRelease(self._live, settings), cases, settings)
        baseline_ratings["mean"] = _compute_mean_rating(self._split.train, candidate.index, self._labels)
        for baseline, ratings in baseline_ratings.items():
            if np.isfinite(ratings).all():  # Outliers may have corrupted a live release that was trained in format 1.
                baseline_errors = np.square(ratings - targets)
                verdict.metrics[f"{baseline}_rmse"] = _compute_rmse(baseline_errors)
                self._compare_metric(verdict, baseline, "rmse", squared_errors - baseline_errors, cases)

    def _compare_metric(
        self, verdict: GateVerdict, baseline: str, metric: str, losses: Doubles, cases: RankingCases
    ) -> None:
        """Record a failure if `metric` is worse than the baseline's by over TOLERANCE, and significantly so.

        `losses` holds how much worse the candidate is on each case, or NaN for a case that is not scored.
        """
        value, baseline_value = verdict.metrics[metric], verdict.metrics[f"{baseline}_{metric}"]
        shortfall = value - baseline_value if metric == "rmse" else baseline_value - value
        if shortfall > TOLERANCE * baseline_value and (self._is_enforced or baseline == "mean"):
            # A session is one observation, because its cases are correlated.
            mean_loss = estimate_mean(losses, cases.cluster_indices)
            if mean_loss.value > mean_loss.margin:
                comparison = f"worse than {BASELINE_NAMES[baseline]} on {(~np.isnan(losses)).sum()} held-out cases"
                verdict.failures.setdefault(
                    baseline, f"{comparison}: {metric} {value:.4f} against {baseline_value:.4f}"
                )


def check_validation_error(metrics: dict[str, float]) -> None:
    """Raise `ReleaseRejected` if the `metrics` from fitting a rating model are worse than those of the mean rating.

    This also covers a training run that holds out no sessions, and so has no gate.
    """
    for stage in "validation", "tuned":
        if f"{stage}_rmse" not in metrics:
            continue
        rmse, mean_rmse, rating_count = (metrics[f"{stage}_{key}"] for key in ("rmse", "mean_rmse", "rating_count"))
        relative_standard_error = 1 / sqrt(2 * rating_count)
        if not rmse <= mean_rmse * (1 + TOLERANCE + relative_standard_error):
            raise ReleaseRejected(
                f"worse than the mean rating on {rating_count:.0f} ratings: "
                f"{stage}_rmse {rmse:.4f} against {mean_rmse:.4f}"
            )


def _compute_case_scores(ranks: Ints) -> dict[str, Doubles]:
    """Return each case's contribution to each ranking metric that the gate compares."""
    hits = (ranks <= CUTOFF).astype(np.float64)
    return {f"recall@{CUTOFF}": hits, f"mrr@{CUTOFF}": hits / ranks}


def _compute_rmse(squared_errors: Doubles) -> float:
    return round(sqrt(np.nanmean(squared_errors)), 5)


def _compute_mean_rating(sessions: ChunkedFrame, index: VocabularyIndex, labels: EventLabels) -> float:
    """Return the mean of the values that a rating model learns from `sessions`: ratings, or else event weights."""
    if index.vocabulary.has_ratings:
        return index.vocabulary.mean_rating
    events = sessions.filter(labels.is_positive).select("session", "item_id", level=labels.level)
    pairs = events.map_chunks(lambda chunk: chunk.group_by("session", "item_id").max())
    return pairs.sum_values(pl.col("level")) / pairs.height
