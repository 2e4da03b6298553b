"""The same list for every user: each item's user count, in which older interactions weigh less."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.hyperparameters import Positive, Range, SearchSpace


class PopularConfig(HistoryConfig, frozen=True):
    half_life: Positive = 50_000  # in entries, as for the trending items

    search_space = SearchSpace(half_life=Range(1000, 10_000_000, log=True))


class Popular(HistoryModel):
    config = PopularConfig()
    popularity: Tensor

    def __init__(self, data: Interactions, config: PopularConfig) -> None:
        super().__init__(data, config)
        self.register_buffer("popularity", torch.zeros(data.shape[1], 1))

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        counts = np.bincount(data.items, 0.5 ** (data.ages * len(data) / self.config.half_life), data.shape[1])
        self.popularity[:, 0] = torch.from_numpy(counts / counts.max())
        yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return torch.ones_like(histories.values[:, :1])

    def get_item_embeddings(self) -> Tensor:
        return self.popularity
