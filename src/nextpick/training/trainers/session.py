"""Trains and exports a sequence model that is not recurrent."""

from copy import deepcopy
from itertools import batched

import numpy as np
import polars as pl
import torch

from nextpick.data.sequences import encode_sessions, index_item_counts
from nextpick.data.splits import ValidationSplit
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.export.index_tuning import tune_search_plans
from nextpick.export.parity import check_session_parity, retrieve_parity_lists
from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.export.session_graphs import build_session_graph
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.base import create_model
from nextpick.models.sequential.shards import build_shards
from nextpick.models.sequential.windows import SessionWindows
from nextpick.models.session.model import SessionModel, check_session_model
from nextpick.models.session.trainer import SessionTrainer
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.encoders.base import EncoderInputs
from nextpick.serving.loaded_release import load_component
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.training.job import TrainingJob
from nextpick.training.params import parse_component_params
from nextpick.training.trainers.base import ExportedComponent

SAMPLE_EVENT_COUNT = 2000  # validation events for the parity check and for index tuning
QUERY_BATCH_SIZE = 256


class SessionComponentTrainer:
    """A `ComponentTrainer`, which always trains from scratch."""

    def __init__(self, job: TrainingJob, split: ValidationSplit, index: VocabularyIndex, device: str) -> None:
        """`job` must have exactly one model."""
        [self._model_name] = job.feed.models
        self._split, self._index = split, index
        overrides = parse_component_params(job.feed, job.feed.models).model_overrides[self._model_name]
        self.model: SessionModel = create_model(self._model_name, index.vocabulary, **overrides)
        check_session_model(self.model, index.vocabulary)
        self.metrics: dict[str, float] = {}
        item_counts = index_item_counts(split.train.count_values("item_id"), index)
        self._trainer = SessionTrainer(self.model.to(device), item_counts, job.settings.seed, job.on_progress)
        self._validation_windows = self._build_windows(split.validation)

    def fit(self) -> None:
        ndcg = self._trainer.fit(build_shards(self._split.train, self._index), self._validation_windows)
        self.metrics = {"validation_ndcg": ndcg}

    def fine_tune(self) -> None:
        self._trainer.fine_tune(self._validation_windows)

    def export_component(self, tune_index: bool) -> ExportedComponent:
        model, spec = deepcopy(self.model).cpu().eval(), ComponentSpec(models=[self._model_name])
        files = ArtifactBundle({artifacts.SESSION_GRAPH: build_session_graph(model, self._index.vocabulary)})
        files[artifacts.FLOAT_SEARCH_GRAPH] = build_float_search_graph()
        with torch.no_grad():
            embeddings = model.get_item_embeddings().detach().numpy()
        files.write_array(artifacts.ITEM_EMBEDDINGS, np.ascontiguousarray(embeddings, np.float32))

        component, sample = load_component(spec, files, self._index), self._split.validation.head(SAMPLE_EVENT_COUNT)
        chunks = batched(build_next_item_cases(sample).queries, QUERY_BATCH_SIZE, strict=False)
        queries = np.concatenate([component.encoder.encode_queries(EncoderInputs(each)).embeddings for each in chunks])
        served_queries = SearchBatch.from_embeddings(queries)
        check_session_parity(
            model, retrieve_parity_lists(self._build_windows(sample), component.retriever, served_queries)
        )
        if tune_index:
            spec.search_plans = tune_search_plans(files, queries)
        return ExportedComponent(spec, files)

    def _build_windows(self, sessions: pl.DataFrame) -> SessionWindows:
        return SessionWindows(encode_sessions(sessions, self._index))
