"""A release whose graphs or retrieval disagree with torch is rejected."""

from copy import deepcopy

import pytest
import torch

from nextpick.errors import ReleaseRejected
from nextpick.export.sequence_graphs import build_step_graph
from nextpick.serving.retrieval.base import ScoredItems
from nextpick.serving.retrieval.embedding_retriever import EmbeddingRetriever
from nextpick.training.trainers import sequence
from tests.support.synthetic_events import generate_ring_events, generate_taste_events, train_release


def test_step_graph_that_differs_from_torch_is_rejected(monkeypatch):
    def build_altered_graph(network):
        altered = deepcopy(network)
        with torch.no_grad():
            altered.decay_gate.bias += 1  # This has no effect until a session's second event.
        return build_step_graph(altered)

    monkeypatch.setattr(sequence, "build_step_graph", build_altered_graph)
    with pytest.raises(ReleaseRejected, match="rank differently from torch"):
        train_release(generate_ring_events(1, session_count=60), ["gru"])


def test_retrieval_that_misses_the_best_items_is_rejected(monkeypatch):
    def skip_best_items(retriever, batch, count):
        return ScoredItems(*(array[:, 5:] for array in retrieve_candidates(retriever, batch, count + 5)))

    retrieve_candidates = EmbeddingRetriever.retrieve_candidates
    monkeypatch.setattr(EmbeddingRetriever, "retrieve_candidates", skip_best_items)
    with pytest.raises(ReleaseRejected, match="rank differently from torch"):
        train_release(generate_taste_events(60), ["als"])
