"""Collaborative topic regression (Wang and Blei 2011): an item is its topic proportions plus an offset."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np
import torch
from sklearn.decomposition import LatentDirichletAllocation
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.models.common.anchored_factorization import AnchoredConfig, AnchoredFactorization
from nextpick.models.common.item_features import count_words
from nextpick.models.common.sparse_matrix import (
    find_nonempty_rows,
)
from nextpick.models.hyperparameters import Count


class CtrConfig(AnchoredConfig, frozen=True):
    default_epochs: Count = 10
    patience: Count = 2
    lda_epochs: Count = 5
    lda_max_documents: Count = 80_000  # over all epochs; online LDA has converged by then, however many there are
    lda_batch_size: Count = 256
    lda_iterations_per_document: Count = 30


class Ctr(AnchoredFactorization):
    """The topics are learned once, from the text alone, by online LDA. An item that has no text has a zero anchor."""

    config = CtrConfig()
    topic_proportions: Tensor

    def __init__(self, data: Interactions, config: CtrConfig) -> None:
        super().__init__(data, config)
        self._word_counts = count_words(data.item_metadata)
        self.register_buffer("topic_proportions", torch.zeros_like(self.item_factors))

    def iter_anchors(self, has_entries: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
        config, counts = self.config, self._word_counts
        if not self.topic_proportions.any() and len(documents := find_nonempty_rows(counts)):
            lda = LatentDirichletAllocation(
                config.embedding_dim,
                batch_size=config.lda_batch_size,
                total_samples=len(documents),
                max_doc_update_iter=config.lda_iterations_per_document,
                random_state=int(rng.integers(1 << 31)),
            )
            order = np.concatenate([rng.permutation(documents) for _ in range(config.lda_epochs)])
            proportions = lda.partial_fit(counts[order[: config.lda_max_documents]]).transform(counts[documents])
            self.topic_proportions[documents] = torch.from_numpy(proportions).to(self.topic_proportions)
        return repeat(self.topic_proportions)
