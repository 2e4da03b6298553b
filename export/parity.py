"""Verifies that an exported model, run by the serving code, ranks items as it does in torch."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from nextpick.errors import ReleaseRejected
from nextpick.features.sequence import ITEM_COLUMN
from nextpick.features.transitions import TransitionTable
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryModel
from nextpick.models.sequential.network import SequenceNetwork, score_all_items
from nextpick.models.sequential.windows import SessionWindows, WindowBatch
from nextpick.models.session.model import SessionModel
from nextpick.models.session.trainer import encode_cases
from nextpick.releases.manifest import DEFAULT_COUNT
from nextpick.serving.retrieval.base import Retriever, ScoredItems, SearchBatch
from nextpick.utils.arrays import Floats, Ints, split_into_chunks

BATCH_COUNT, CASES_PER_BATCH = 8, 64
SCORING_BATCH_SIZE = 16  # cases, each with a score for every item
RANDOM_ITEM_COUNT = 64
COSINE_TOLERANCE = 1e-3  # Items whose scores differ by less are tied.
LOGIT_TOLERANCE = 5e-3  # relative to the largest score
# Relative to the largest score. Conjugate gradients amplify rounding errors, most of all for long histories.
FOLD_IN_TOLERANCE = 0.02


class ServedBatch(NamedTuple):
    windows: WindowBatch
    lists: ScoredItems  # one for each case


def retrieve_parity_lists(
    windows: SessionWindows, retriever: Retriever, served_queries: SearchBatch
) -> list[ServedBatch]:
    """Return a sample of `windows` with the lists that `retriever` finds for its cases.

    `served_queries` come from the exported graph, with one row for each event that is not the last of its session.
    """
    first_rows, rng, batches = windows.starts - windows.session_indices, np.random.default_rng(0), []
    for window_indices in windows.make_batches(np.arange(len(windows)), CASES_PER_BATCH, rng)[:BATCH_COUNT]:
        batch = windows.get_batch(window_indices)
        rows = (first_rows[window_indices, None] + np.arange(batch.is_case.shape[1]))[batch.is_case]
        batches.append(
            ServedBatch(batch, retriever.retrieve_candidates(served_queries.select_rows(rows), DEFAULT_COUNT))
        )
    return batches


@torch.no_grad()
def check_sequence_parity(
    network: SequenceNetwork,
    embeddings: torch.Tensor,
    transitions: TransitionTable,
    served_batches: Iterable[ServedBatch],
) -> None:
    """Raise `ReleaseRejected` unless `network`, with its normalized `embeddings`, gives the served items and scores."""
    for batch, served in served_batches:
        inputs, recent_items = torch.from_numpy(batch.inputs), torch.from_numpy(batch.get_recent_items())
        queries = network.encode_sequences(embeddings[inputs[..., ITEM_COLUMN]], inputs)[
            torch.from_numpy(batch.is_case)
        ]
        for cases in split_into_chunks(len(queries), SCORING_BATCH_SIZE):
            all_scores = score_all_items(queries[cases], embeddings, recent_items[cases])
            transitions.add_boosts(all_scores.numpy(), recent_items[cases].numpy())
            error = _measure_error(all_scores[:, 1:], served.item_indices[cases], served.scores[cases])
            _check_tolerance(error, COSINE_TOLERANCE)


@torch.no_grad()
def check_session_parity(model: SessionModel, served_batches: Iterable[ServedBatch]) -> None:
    """Do as `check_sequence_parity` for a `SessionModel`."""
    embeddings = model.get_item_embeddings()[1:]
    for batch, served in served_batches:
        all_scores = encode_cases(model, batch) @ embeddings.T
        error = _measure_error(all_scores, *served)
        _check_tolerance(error / max(float(all_scores.abs().max()), 1e-12), LOGIT_TOLERANCE)


@torch.no_grad()
def check_history_parity(
    model: HistoryModel, histories: UserHistoryBatch[np.ndarray], retriever: Retriever, served_queries: SearchBatch
) -> None:
    """Raise `ReleaseRejected` unless `retriever` finds the items and scores that `model` gives for `histories`.

    `served_queries` are the query graph's output for `histories`.
    """
    queries = model.encode_queries(UserHistoryBatch(*map(torch.from_numpy, histories)))
    retrieved = retriever.retrieve_candidates(served_queries, DEFAULT_COUNT).item_indices
    # A random item that outscores a retrieved one shows that retrieval has missed it.
    shape = len(retrieved), RANDOM_ITEM_COUNT
    random_items = np.random.default_rng(0).integers(1, histories.items.max(initial=1) + 1, shape)
    candidates = np.hstack([retrieved, random_items])
    expected = model.score_candidates(queries, torch.from_numpy(candidates)).numpy()
    error = np.abs(retriever.score_candidates(served_queries, candidates) - expected).max()
    if not model.uses_rescoring:  # Otherwise retrieval is approximate by design.
        retrieved_scores, random_scores = np.hsplit(expected, [retrieved.shape[1]])
        lowest_scores = np.where(retrieved > 0, retrieved_scores, np.inf).min(1, keepdims=True)
        is_unretrieved = (random_items[:, :, None] != retrieved[:, None]).all(2)
        error = (random_scores - lowest_scores).max(initial=error, where=is_unretrieved)
    _check_tolerance(error / max(np.abs(expected).max(), 1e-12), FOLD_IN_TOLERANCE)


def _measure_error(all_scores: torch.Tensor, items: Ints, served_scores: Floats) -> float:
    """Return how far the served lists' scores are from the best of `all_scores` [cases, items], which omit item 0."""
    count = min(DEFAULT_COUNT, all_scores.shape[1])
    expected = all_scores.topk(count).values.numpy()
    torch_scores = np.take_along_axis(all_scores.numpy(), items[:, :count] - 1, 1)
    return float(np.abs([torch_scores - expected, served_scores[:, :count] - expected]).max())


def _check_tolerance(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ReleaseRejected(
            f"its ONNX graphs rank differently from torch: scores differ by {error:.3g}; expected at most {tolerance}"
        )
