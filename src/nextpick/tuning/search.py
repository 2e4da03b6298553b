"""Searches one feed's hyperparameters with Optuna. Each trial trains a release as `train` would, and scores it."""

import logging
from math import isfinite
from typing import NamedTuple

import optuna
import polars as pl
from optuna.trial import TrialState

from nextpick.config.event_types import EventTypes
from nextpick.config.feeds import Feed
from nextpick.errors import NextpickError, UsageError
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.splits import Task, TrainTestSplit, split_events
from nextpick.training.candidate import build_release
from nextpick.training.job import InsufficientDataError, TrainingJob
from nextpick.tuning.search_space import FeedSearchSpace
from nextpick.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

RANDOM_TRIAL_COUNT = 6  # After these, the sampler draws from what the earlier trials suggest.


class TrialResult(NamedTuple):
    number: int  # from 1; the first trial has the defaults
    feed: Feed  # with the trial's params
    score: float


def split_for_tuning(
    task: Task, events: pl.DataFrame, session_timeout: float, event_types: EventTypes | None = None
) -> TrainTestSplit:
    """Drop the events that `evaluate` would test on, and then split the rest in the same way."""
    train = split_events(task, events, None, session_timeout, event_types).train
    return split_events(task, train.sort("position").select(events.columns), None, session_timeout, event_types)


class HyperparameterSearch:
    """`results` holds each successful trial as soon as it ends, so an interrupted search keeps them."""

    def __init__(self, name: str, feed: Feed, evaluator: Evaluator) -> None:
        """The test cases of `evaluator` are the validation data."""
        self.name, self._evaluator, self._space = name, evaluator, FeedSearchSpace(feed)
        if not self._space.distributions:
            raise UsageError(f"{name} has nothing to tune. Declare a search_space in the config of its model.")
        self._is_rating = evaluator.task == "rating"
        self.metric = "rmse" if self._is_rating else f"ndcg@{max(evaluator.cutoffs)}"
        self.results: list[TrialResult] = []

    def get_best_result(self) -> TrialResult:
        """Return the best of `results`, and the earliest among equals."""
        return min(self.results, key=lambda result: result.score if self._is_rating else -result.score)

    def run_trials(self, trial_count: int, on_progress: ProgressCallback) -> None:
        """Try the defaults, then the configured params if they differ, and then the sampler's suggestions."""
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=self._evaluator.settings.seed, n_startup_trials=RANDOM_TRIAL_COUNT)
        study = optuna.create_study(sampler=sampler, direction="minimize" if self._is_rating else "maximize")
        study.enqueue_trial(self._space.default_values)
        if self._space.configured_values != self._space.default_values:
            study.enqueue_trial(self._space.configured_values)
        for number in range(1, trial_count + 1):
            trial, label = study.ask(self._space.distributions), f"{self.name}: trial {number} of {trial_count}"
            feed, fraction = self._space.apply_values(trial.params), (number - 1) / trial_count
            try:
                score = self._score_feed(feed, _prefix_progress(on_progress, label, fraction))
            except InsufficientDataError:
                raise  # No other value would help.
            except Exception as error:
                log.warning("%s failed with %s: %s", label, feed.params, str(error)[:300] or type(error).__name__)
                study.tell(trial, state=TrialState.FAIL)
            else:
                self.results.append(TrialResult(number, feed, score))
                log.info("%s has %s %.4f; the best is %.4f", label, self.metric, score, self.get_best_result().score)
                study.tell(trial, score)

    def _score_feed(self, feed: Feed, on_progress: ProgressCallback) -> float:
        evaluator = self._evaluator
        job = TrainingJob(self.name, feed, evaluator.side_features, evaluator.settings, on_progress)
        release = evaluator.load_release(build_release(job, evaluator.split.train))
        on_progress("scoring", 0)
        if not isfinite(score := evaluator.score_release(release).metrics[self.metric].value):
            raise NextpickError(f"{self.metric} is {score}")
        return score


def _prefix_progress(on_progress: ProgressCallback, label: str, fraction: float) -> ProgressCallback:
    """Return a callback that shows a trial's stages, while the bar shows the `fraction` of the whole search."""
    return lambda stage, stage_fraction: on_progress(f"{label} ({stage})", fraction)
