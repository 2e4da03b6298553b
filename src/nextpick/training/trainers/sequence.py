"""Trains and exports the sequence models that share one item embedding table."""

from copy import deepcopy
from itertools import batched

import numpy as np
import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.sequences import encode_sessions, index_item_counts
from nextpick.data.session_chunks import count_sessions
from nextpick.data.splits import ValidationSplit
from nextpick.errors import ReleaseRejected
from nextpick.evaluation.cases import NextItemCases, build_next_item_cases
from nextpick.export.index_tuning import tune_search_plans
from nextpick.export.parity import check_sequence_parity, retrieve_parity_lists
from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.export.sequence_graphs import build_step_graph
from nextpick.features.transitions import TransitionTable
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.models.sequential.calibration import Calibration, EventStatistics
from nextpick.models.sequential.event_sequences import build_event_sequences
from nextpick.models.sequential.network import ITEM_EMBEDDINGS_KEY, SequenceNetwork
from nextpick.models.sequential.shards import build_shards
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.models.sequential.windows import SessionWindows
from nextpick.models.spilling import copy_to_disk
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle, Release
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.encoders.base import EncoderInputs
from nextpick.serving.loaded_release import load_component
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.serving.retrieval.fixed_point import to_fixed_point, to_float32
from nextpick.training.job import TrainingJob
from nextpick.training.params import parse_component_params
from nextpick.training.trainers.base import ExportedComponent
from nextpick.training.weight_files import decode_weights, encode_weights
from nextpick.utils.arrays import Floats
from nextpick.utils.spilling import spill_array

SAMPLE_EVENT_COUNT = 10_000  # validation events for the parity check and for index tuning
QUERY_BATCH_SIZE = 1000
CALIBRATION_KEY = "calibration"  # in weights.npz


class SequenceComponentTrainer:
    """A `ComponentTrainer`. It starts from the weights of `parent` if that has a component with the same models."""

    def __init__(
        self, job: TrainingJob, split: ValidationSplit, index: VocabularyIndex, device: str, parent: Release | None
    ) -> None:
        self._job, self._split, self._index = job, split, index
        self.metrics: dict[str, float] = {}
        params = parse_component_params(job.feed, job.feed.models)
        self.network = SequenceNetwork(index.vocabulary, job.feed.models, params.network, params.model_overrides)
        weights = _load_parent_weights(parent, ComponentSpec(models=list(job.feed.models)).directory)
        if weights:
            self.network.load_weights(weights)
        self.network.to(device)
        self._parent_history_entry = parent.manifest.data.history_entry if parent and weights else None
        self._inherited_calibration = weights.get(CALIBRATION_KEY)
        self._validation_windows = self._build_windows(split.validation)
        item_counts = index_item_counts(split.train.count_values("item_id"), index)
        mean_session_length = split.train.height / count_sessions(split.train)
        inherited_count = len(weights.get(ITEM_EMBEDDINGS_KEY, ()))
        self._trainer = SequenceTrainer(
            self.network,
            item_counts,
            job.settings.seed,
            job.on_progress,
            inherited_count,
            params.trainer,
            mean_session_length,
        )

    def fit(self) -> None:
        train = self._trainer.fit if self._parent_history_entry is None else self._trainer.fit_incrementally
        train(build_shards(self._split.train, self._index, self._parent_history_entry), self._validation_windows)
        # Its initialization draws from torch's generator, so creating it earlier would change the dropout masks.
        self._calibration = Calibration(self._inherited_calibration, self._split.is_temporal)
        self._statistics = self._compute_statistics(self._split.train)  # of the events that the network is trained on
        if self._parent_history_entry is None:
            self._calibrate_scores(self._split.split_for_gate(self._job.settings.gate_sessions).calibration)
        self._calibration.apply_to(self.network, self._statistics)

    def fine_tune(self) -> None:
        self._calibrate_scores(self._split.validation)
        self.network.reset_calibration()
        self._trainer.fine_tune(self._validation_windows)
        self._statistics = self._compute_statistics(self._split.sessions)
        self._calibration.apply_to(self.network, self._statistics)

    def export_component(self, tune_index: bool) -> ExportedComponent:
        spec, sample = ComponentSpec(models=self.network.model_names), self._split.validation.head(SAMPLE_EVENT_COUNT)
        network = (self.network if self.network.item_embeddings.is_cpu else deepcopy(self.network).cpu()).eval()
        exported, cases = ExportedComponent(spec, files := ArtifactBundle()), build_next_item_cases(sample)
        transitions = self._export_transitions(network, files)
        self._export_network(network, files)
        queries = self._verify_files(network, transitions, exported, cases, self._build_windows(sample))
        del transitions  # This frees the pages that the parity check read, before the search index is built.
        if tune_index:
            target_items = cases.index_targets(self._index)
            spec.search_plans = tune_search_plans(files, queries.embeddings, queries.session_items, target_items)
        return exported

    def _export_transitions(self, network: SequenceNetwork, files: ArtifactBundle) -> TransitionTable:
        """Write the transition table to `files`, and return it on disk, since the parity check reads few rows."""
        table = self._calibration.build_transition_table(network, self._statistics)
        spilled_table = TransitionTable(spill_array(table.successors), spill_array(table.boosts))
        files.write_array(artifacts.SUCCESSORS, table.successors)
        files.write_array(artifacts.SUCCESSOR_BOOSTS, to_fixed_point(table.boosts))
        return spilled_table

    def _export_network(self, network: SequenceNetwork, files: ArtifactBundle) -> None:
        weights = network.get_weights()
        if not all(np.isfinite(values).all() for values in weights.values()):
            raise ReleaseRejected("its weights are NaN or infinite")
        # Serving needs unit-length embeddings. Their norms are stored too, so that a warm start can restore them.
        weights[ITEM_EMBEDDINGS_KEY] = network.get_embedding_norms().numpy()
        weights[CALIBRATION_KEY] = self._calibration.get_weights()
        files[artifacts.WEIGHTS] = encode_weights(weights)
        files[artifacts.STEP_GRAPH] = build_step_graph(network)
        files[artifacts.FLOAT_SEARCH_GRAPH] = build_float_search_graph()
        files.write_array(artifacts.ITEM_EMBEDDINGS, to_fixed_point(network.get_normalized_embeddings().numpy()))

    def _verify_files(
        self,
        network: SequenceNetwork,
        transitions: TransitionTable,
        exported: ExportedComponent,
        cases: NextItemCases,
        windows: SessionWindows,
    ) -> SearchBatch:
        """Check the parity of `exported` with `network`, and return the queries of `cases` as serving encodes them."""
        # Serving, index tuning and the gate hold their own copies of the table, so these wait on disk.
        embeddings = copy_to_disk(network.get_normalized_embeddings())
        network.item_embeddings.data = copy_to_disk(network.item_embeddings)
        component = load_component(exported.spec, exported.files, self._index)
        chunks = batched(cases.queries, QUERY_BATCH_SIZE, strict=False)
        encoded = [component.encoder.encode_queries(EncoderInputs(chunk)) for chunk in chunks]
        query_embeddings = np.concatenate([chunk.embeddings for chunk in encoded])
        queries = SearchBatch.from_embeddings(
            query_embeddings, np.concatenate([chunk.session_items for chunk in encoded])
        )
        served_batches = retrieve_parity_lists(windows, component.retriever, queries)
        del component
        check_sequence_parity(network, embeddings, transitions, served_batches)
        return queries

    def _calibrate_scores(self, sessions: pl.DataFrame) -> None:
        if sessions.height:
            self._calibration.fit(self.network.eval(), self._statistics, self._build_windows(sessions))

    def _build_windows(self, sessions: pl.DataFrame) -> SessionWindows:
        return SessionWindows(encode_sessions(sessions, self._index))

    def _compute_statistics(self, sessions: ChunkedFrame) -> EventStatistics:
        events = build_event_sequences(sessions, self._index)
        return self._calibration.compute_statistics(events, len(self.network.item_embeddings))


def _load_parent_weights(parent: Release | None, directory: str) -> dict[str, Floats]:
    if not parent or not (files := parent.files.get_directory(directory)):
        return {}
    weights = decode_weights(files[artifacts.WEIGHTS])
    weights[ITEM_EMBEDDINGS_KEY] = weights[ITEM_EMBEDDINGS_KEY] * to_float32(
        files.read_array(artifacts.ITEM_EMBEDDINGS)
    )
    return weights
