"""Validation of a sequence network on a fixed sample of held-out cases."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.features.sequence import ITEM_COLUMN
from nextpick.models.layers import require_finite
from nextpick.models.sequential.network import SequenceNetwork, score_all_items
from nextpick.models.sequential.windows import SessionWindows
from nextpick.releases.manifest import DEFAULT_COUNT
from nextpick.utils.ranking import compute_ndcg

SAMPLED_CASE_COUNT = 8192
ENCODING_BATCH_SIZE = 1024
MAX_SCORES_PER_BATCH, MIN_SCORING_BATCH_SIZE = 1 << 22, 64
TIE_TOLERANCE = 1e-5


@torch.no_grad()
def iter_case_scores(
    network: SequenceNetwork, windows: SessionWindows, case_count: int = SAMPLED_CASE_COUNT
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield batches of scores [cases, items], with their targets [cases, 1] and recent items [cases, steps]."""
    embeddings, rng = network.get_normalized_embeddings(), np.random.default_rng(0)
    require_finite(*network.state_dict().values())
    sample = np.flatnonzero(rng.random(len(windows)) < case_count / int(windows.case_counts.sum()))
    for batch in map(windows.get_batch, windows.make_batches(sample, ENCODING_BATCH_SIZE, rng)):
        arrays = *batch, batch.get_recent_items()
        inputs, is_case, targets, recent_items = (torch.from_numpy(array).to(embeddings.device) for array in arrays)
        queries = network.encode_sequences(embeddings[inputs[..., ITEM_COLUMN]], inputs)[is_case]
        batch_size = max(MIN_SCORING_BATCH_SIZE, MAX_SCORES_PER_BATCH // len(embeddings))
        for rows in torch.arange(len(queries)).split(batch_size):
            scores = score_all_items(queries[rows], embeddings, recent_items[rows])
            scores[:, 0] = -torch.inf
            yield scores, targets[rows, None], recent_items[rows]


def evaluate_network(network: SequenceNetwork, windows: SessionWindows) -> float:
    """Return the NDCG of the next item at `DEFAULT_COUNT`."""
    batches = iter_case_scores(network.eval(), windows)
    ranks = torch.cat([scores.gt_(scores.gather(1, targets) + TIE_TOLERANCE).sum(1) for scores, targets, _ in batches])
    is_hit = ranks.cpu().numpy()[:, None] == np.arange(DEFAULT_COUNT)
    return float(compute_ndcg(is_hit, np.ones(len(is_hit), np.int64)).mean())
