"""Cornac's NeuMF, on its torch backend."""

import numpy as np
from cornac.data import Dataset
from cornac.models import NeuMF
from protocol import PeerModel, run_protocol

GRID = [
    {"num_factors": 8, "layers": (64, 32, 16, 8), "lr": 0.01, "batch_size": 1024},
    {"num_factors": 16, "layers": (64, 32, 16), "lr": 0.005, "batch_size": 1024, "reg": 1e-6},
]


def create_model(interactions, hyperparameters, epoch_count):
    data = Dataset.from_uir([(user, item, 1.0) for user, item in zip(*interactions.nonzero(), strict=True)], seed=0)
    model = NeuMF(
        **hyperparameters, num_epochs=epoch_count, backend="pytorch", early_stopping={}, verbose=False, seed=0
    )

    def fit(should_stop):
        model.early_stop = lambda *_: should_stop()
        model.fit(data)

    def compute_scores():
        scores, items = np.full(interactions.shape, -np.inf), np.array(list(data.iid_map))
        for user, index in data.uid_map.items():
            scores[user, items] = model.score(index)
        return scores

    return PeerModel(fit, compute_scores)


if __name__ == "__main__":
    run_protocol(create_model, GRID, max_epochs=20, patience=3)
