"""A feed's models during training: fitted, exported for the gate, fine-tuned, and exported as a release."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from msgspec.structs import replace

from nextpick.config.model_specs import get_model_spec
from nextpick.data.chunked_frames import AnyFrame, ChunkedFrame, to_chunked_frame
from nextpick.data.event_labels import build_event_labels
from nextpick.data.interactions import Interactions, build_interactions
from nextpick.data.item_groups import merge_chunk_variants, select_representatives
from nextpick.data.session_chunks import count_cases
from nextpick.data.splits import ValidationSplit, split_for_validation, split_without_validation
from nextpick.errors import NextpickError, ReleaseRejected
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.requirements import find_missing_data
from nextpick.releases.artifacts import Release
from nextpick.releases.manifest import Manifest
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.storage.object_names import generate_name
from nextpick.training.devices import limit_thread_count, select_torch_device
from nextpick.training.ensemble_weights import fit_ensemble_weights, select_retrieving_components
from nextpick.training.job import InsufficientDataError, TrainingJob
from nextpick.training.recent_items import add_recent_items
from nextpick.training.release_data import (
    build_job_vocabulary,
    compute_data_range,
    export_data_files,
    report_outlier_ratings,
)
from nextpick.training.session_selection import select_training_sessions
from nextpick.training.trainers.base import ComponentTrainer
from nextpick.training.trainers.history import HistoryComponentTrainer, select_training_entries
from nextpick.training.trainers.sequence import SequenceComponentTrainer
from nextpick.training.trainers.session import SessionComponentTrainer
from nextpick.training.user_rows import reads_user_rows, remove_all_users

log = logging.getLogger(__name__)

ENSEMBLE_EVENT_COUNT = 5000  # the newest validation events, on which ensemble weights are fitted


class Candidate:
    """The components of a future release. Sequence models start from the weights of `parent`, if there is one."""

    def __init__(self, job: TrainingJob, split: ValidationSplit, parent: Release | None = None) -> None:
        """Omit each model whose required data is missing, and raise `InsufficientDataError` if none remains."""
        self._split, self._parent = split, parent
        self._labels = labels = build_event_labels(split.sessions, job.settings)
        self._positive_split = split.select_events(labels.is_positive)  # all that sequence models see
        # Inherited user embeddings are indexed by the parent's pseudonyms, so new users need the same key.
        self._user_key = parent.user_key if parent else b""
        vocabulary = build_job_vocabulary(job, split.sessions, labels, parent)
        self._index = index = VocabularyIndex(vocabulary, self._user_key)
        self._train_data = self._all_data = None
        if not all(get_model_spec(name).is_sequential for name in job.feed.models):
            self._train_data = self._all_data = build_interactions(split.sessions, job.side_features, index, labels)
            if len(validation_sessions := split.validation["session"]):
                self._train_data = build_interactions(
                    split.sessions, job.side_features, index, labels, validation_sessions
                )
        missing = {name: self._find_missing_data(name) for name in job.feed.models}
        self.omitted_models_reason = "; ".join(f"{name} needs {data}" for name, data in missing.items() if data)
        if all(missing.values()):
            raise InsufficientDataError(self.omitted_models_reason)
        self._job = job.select_models([name for name in job.feed.models if not missing[name]])
        self._ensemble_weights = list(self._job.feed.weights)
        self._retrieves: list[bool] = []  # by component; all do, unless the weights are fitted
        self._data_metrics = report_outlier_ratings(job.feed_name, split.sessions, index.vocabulary)
        self.trainers: list[ComponentTrainer] = []

    def fit(self) -> Self:
        """Train each component on the sessions outside the validation set."""
        device = select_torch_device(self._job.settings.device)
        limit_thread_count()
        for model_names in self._job.feed.get_components():
            torch.manual_seed(self._job.settings.seed)
            self.trainers.append(trainer := self._create_trainer(model_names, device))
            trainer.fit()
        return self

    def export_for_evaluation(self) -> Release:
        """Export a release whose models have not seen the validation sessions. Its ensemble weights have."""
        release = self._export_release(self._split.train, self._train_data, tune_index=False)
        if self._needs_ensemble_weights():
            sessions, settings = self._split.validation.tail(ENSEMBLE_EVENT_COUNT), self._job.settings
            is_eligible = self._labels.get_target_filter(release.manifest.predicts_ratings)
            earlier_sessions = self._split.collect_user_events(sessions)
            cases = build_next_item_cases(sessions, earlier_sessions=earlier_sessions, is_eligible=is_eligible)
            loaded_release = LoadedRelease(release, settings)
            self._ensemble_weights = fit_ensemble_weights(loaded_release, cases, settings)
            self._retrieves = select_retrieving_components(loaded_release, self._ensemble_weights, cases, settings)
            self._write_ensemble_weights(release.manifest)
        return release

    def finalize_release(self) -> Release:
        """Fine-tune on the validation sessions, export the result, and tune its search index."""
        if self._needs_ensemble_weights():
            self.export_for_evaluation()
        for trainer in self.trainers:
            trainer.fine_tune()
        return self._export_release(self._split.sessions, self._all_data, tune_index=True)

    def _find_missing_data(self, model_name: str) -> str | None:
        if self._train_data is not None and not get_model_spec(model_name).is_sequential:
            min_rating = self._labels.negative_below
            if not len(data := select_training_entries(model_name, self._train_data, min_rating)):
                return f"ratings of {min_rating:g} or more (positive_from)" if min_rating else "positive events"
            return find_missing_data(model_name, data)
        if self._positive_split.validation.is_empty() or not count_cases(self._positive_split.train):
            return (
                "at least 2 sessions of two or more events "
                "(check the session ids, and that session_timeout suits these timestamps)"
            )
        return find_missing_data(model_name, self._index.vocabulary)

    def _create_trainer(self, model_names: Sequence[str], device: str) -> ComponentTrainer:
        def report_progress(stage: str, fraction: float) -> None:
            self._job.on_progress(f"{'+'.join(model_names)}: {stage}", fraction)

        job = replace(self._job.select_models(model_names), on_progress=report_progress)
        family = get_model_spec(model_names[0]).family
        if family == "session":
            return SessionComponentTrainer(job, self._positive_split, self._index, device)
        if family == "sequence":
            return SequenceComponentTrainer(job, self._positive_split, self._index, device, self._parent)
        assert self._train_data is not None and self._all_data is not None
        return HistoryComponentTrainer(job, self._train_data, self._all_data, self._index, device)

    def _needs_ensemble_weights(self) -> bool:
        is_weighted = self._job.feed.combine == "weighted" and len(self.trainers) > 1
        return is_weighted and not self._ensemble_weights and not self._split.validation.is_empty()

    def _write_ensemble_weights(self, manifest: Manifest) -> None:
        for spec, weight in zip(manifest.components, self._ensemble_weights, strict=False):
            spec.weight = weight
        for spec, retrieves in zip(manifest.components, self._retrieves, strict=False):
            spec.retrieves = retrieves

    def _export_release(self, sessions: ChunkedFrame, interactions: Interactions | None, tune_index: bool) -> Release:
        job, parent = self._job, self._parent.manifest if self._parent else None
        job.on_progress(f"{job.feed_name}: exporting", 0)
        components = [trainer.export_component(tune_index) for trainer in self.trainers]
        model_metrics = self.trainers[0].metrics if len(self.trainers) == 1 else {}
        manifest = Manifest(
            id=generate_name(),
            feed=job.feed_name,
            components=[component.spec for component in components],
            combine=job.feed.combine,
            switch_on=job.feed.switch_on,
            switch_at=job.feed.switch_at,
            params=job.feed.params,
            data=compute_data_range(sessions, job.erasure_count),
            root_id=(parent.root_id or parent.id) if parent else None,
            parent_id=parent.id if parent else None,
            metrics={name: round(value, 5) for name, value in model_metrics.items()} | self._data_metrics,
            scrubbed_erasure_count=job.erasure_count,
        )
        self._write_ensemble_weights(manifest)
        files = export_data_files(job, sessions.filter(self._labels.is_positive), interactions, self._index)
        for component in components:
            files.add_directory(component.spec.directory, component.files)
        manifest.omits_user_rows = job.omits_user_rows and reads_user_rows(manifest, files)
        if job.omits_user_rows or not reads_user_rows(manifest, files):
            remove_all_users(manifest, files)
        # A warm start requires a row in each model for each user, so none are added where they were removed.
        has_removed_users = bool(self._index.vocabulary.users) and not reads_user_rows(manifest, files)
        if job.feed.based_on == "session" and not (job.omits_user_rows or has_removed_users):
            add_recent_items(files, sessions, self._labels, self._index)
        return Release(manifest, files, self._user_key)


class FittedCandidate(NamedTuple):
    candidate: Candidate
    evaluation_release: Release | None  # None if there are no validation sessions
    omitted_models_reason: str


def fit_components(job: TrainingJob, split: ValidationSplit, parent: Release | None) -> FittedCandidate:
    """Fit the feed's models and export them for evaluation. Without a `parent`, a model that fails is omitted."""
    if parent:
        return _fit_and_export(job, split, parent)
    model_names = job.feed.models
    if isinstance(outcome := _try_models(job, split, model_names), FittedCandidate):
        return outcome
    outcomes = {name: _try_models(job, split, [name]) for name in model_names} if len(model_names) > 1 else {}
    failures = "; ".join(each for each in outcomes.values() if isinstance(each, str)) or outcome
    if usable := [name for name, each in outcomes.items() if isinstance(each, FittedCandidate)]:
        outcome = _try_models(job, split, usable) if 1 < len(usable) < len(model_names) else outcomes[usable[0]]
    if isinstance(outcome, str):
        raise ReleaseRejected(failures)
    return outcome._replace(omitted_models_reason=failures)


def build_release(job: TrainingJob, sessions: AnyFrame) -> Release:
    """Train a release on `sessions`, with no gate."""
    return Candidate(job, split_without_gate(job, sessions)).fit().finalize_release()


def split_without_gate(job: TrainingJob, sessions: AnyFrame) -> ValidationSplit:
    """Hold out validation sessions, except for a single history model, which validates on its own held-out entries."""
    sessions = select_training_sessions(job, to_chunked_frame(sessions))
    sessions = merge_chunk_variants(sessions, select_representatives(sessions, job.side_features.items))
    if len(job.feed.models) == 1 and not get_model_spec(job.feed.models[0]).is_sequential:
        return split_without_validation(sessions)
    return split_for_validation(sessions, build_event_labels(sessions, job.settings).is_positive)


def _fit_and_export(job: TrainingJob, split: ValidationSplit, parent: Release | None = None) -> FittedCandidate:
    candidate = Candidate(job, split, parent).fit()
    release = candidate.export_for_evaluation() if split.validation.height else None
    return FittedCandidate(candidate, release, candidate.omitted_models_reason)


def _try_models(job: TrainingJob, split: ValidationSplit, model_names: Sequence[str]) -> FittedCandidate | str:
    """Fit `model_names` from scratch. Return a description of any error that other models could avoid."""
    try:
        return _fit_and_export(job.select_models(model_names), split)
    except Exception as error:
        if isinstance(error, InsufficientDataError) and len(model_names) < len(job.feed.models):
            return str(error)
        if isinstance(error, NextpickError) and not isinstance(error, ReleaseRejected):
            raise
        log.warning("%s failed: %s", "+".join(model_names), error)
        return f"{'+'.join(model_names)} failed: {str(error)[:300]}"
