"""Trains and exports a collaborative or hybrid model."""

from copy import deepcopy

import numpy as np
import torch

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.config.model_names import is_plugin_name
from nextpick.config.model_specs import get_model_spec
from nextpick.data.interactions import Interactions
from nextpick.export.history_graphs import build_query_graph, build_rescore_graph
from nextpick.export.index_tuning import tune_search_plans
from nextpick.export.parity import check_history_parity
from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.base import HistoryModel, check_history_model, create_model
from nextpick.models.common.neighbours import NeighbourModel
from nextpick.models.common.validation import measure_tuned_error
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.encoders.history import HistoryEncoder
from nextpick.serving.encoders.neighbours import NeighbourEncoder
from nextpick.serving.loaded_release import load_component
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.serving.retrieval.neighbour_retriever import NeighbourTable
from nextpick.training.job import TrainingJob
from nextpick.training.params import parse_component_params
from nextpick.training.trainers.base import ExportedComponent
from nextpick.training.user_rows import check_user_table

PARITY_USER_COUNT, INDEX_TUNING_USER_COUNT = 32, 512


def select_training_entries(model_name: str, data: Interactions, negative_below: float | None) -> Interactions:
    """Drop the negative entries, except that a model that predicts ratings keeps every rating."""
    if get_model_spec(model_name).load_class().predicts_ratings:
        is_selected = data.values > NEGATIVE_EVENT_VALUE
    else:
        is_selected = data.values >= ((negative_below or 0) if data.has_ratings else 0)
        if data.is_negative is not None:
            is_selected &= ~data.is_negative
    return data if is_selected.all() else data.select_entries(is_selected)


class HistoryComponentTrainer:
    """A `ComponentTrainer`. `train_data` is `all_data` without the validation sessions."""

    def __init__(
        self, job: TrainingJob, train_data: Interactions, all_data: Interactions, index: VocabularyIndex, device: str
    ) -> None:
        """`job` must have exactly one model."""
        [self._model_name] = job.feed.models
        self._job, self._train_data, self._index = job, train_data, index
        self._all_data = select_training_entries(self._model_name, all_data, index.vocabulary.negative_below)
        overrides = parse_component_params(job.feed, job.feed.models).model_overrides[self._model_name]
        self.model: HistoryModel = create_model(self._model_name, self._all_data, **overrides).to(device)
        if is_plugin_name(self._model_name):
            check_history_model(self.model, self._all_data)
        self.metrics: dict[str, float] = {}

    def fit(self) -> None:
        data = select_training_entries(self._model_name, self._train_data, self._index.vocabulary.negative_below)
        self.metrics = self.model.fit(data, self._job.settings.seed, self._job.on_progress)

    def fine_tune(self) -> None:
        self.model.fine_tune(self._all_data, self._job.settings.seed, self._job.on_progress)
        if self.model.predicts_ratings:
            self.metrics |= measure_tuned_error(self.model, self._all_data, self._job.settings.seed)

    @torch.no_grad()
    def export_component(self, tune_index: bool) -> ExportedComponent:
        model, data, name = deepcopy(self.model).cpu().eval(), self._all_data, self._model_name
        spec = ComponentSpec(models=[name], metadata_inputs=list(get_model_spec(name).metadata_inputs))
        if model.predicts_ratings:
            spec.rating_range = float(data.values.min()), float(data.values.max())
        elif data.has_ratings:
            spec.positive_from = self._index.vocabulary.negative_below or 0
        files = ArtifactBundle()
        if isinstance(model, NeighbourModel) and model.is_sum_of_similarities:
            tables = model.neighbours, model.similarities, model.popularity[0]
            NeighbourTable(*(table.numpy() for table in tables)).write_files(files)
        else:
            files[artifacts.QUERY_GRAPH] = build_query_graph(model)
        if is_plugin_name(name) and (table_name := get_model_spec(name).user_embeddings):
            check_user_table(name, files[artifacts.QUERY_GRAPH], table_name, len(data.friends))
            spec.user_embeddings = table_name
        if model.uses_rescoring:
            files[artifacts.RESCORE_GRAPH] = build_rescore_graph(model)
        if (embeddings := model.get_item_embeddings()) is not None:
            files.write_array(artifacts.ITEM_EMBEDDINGS, np.ascontiguousarray(embeddings.detach().numpy(), np.float32))
            files[artifacts.FLOAT_SEARCH_GRAPH] = build_float_search_graph()

        component = load_component(spec, files, self._index)
        assert isinstance(component.encoder, HistoryEncoder | NeighbourEncoder)
        encode_histories = component.encoder.encode_histories
        users = np.random.default_rng(0).permutation(np.unique(data.users))[:INDEX_TUNING_USER_COUNT]
        chunks = np.split(users, range(PARITY_USER_COUNT, len(users), PARITY_USER_COUNT))
        histories = data.get_batch(chunks[0])
        served_queries = SearchBatch.from_embeddings(encode_histories(histories))
        check_history_parity(model, histories, component.retriever, served_queries)
        if tune_index and embeddings is not None:
            queries = np.concatenate([encode_histories(data.get_batch(chunk)) for chunk in chunks])
            spec.search_plans = tune_search_plans(files, queries)
        return ExportedComponent(spec, files)
