"""implicit's alternating least squares."""

from contextlib import suppress
from itertools import product

from implicit.cpu.als import AlternatingLeastSquares
from protocol import PeerModel, run_protocol

GRID = [
    {"factors": factors, "regularization": regularization, "alpha": alpha}
    for factors, regularization, alpha in product((32, 64, 128), (10, 20, 40, 80), (2, 4, 8, 16))
]


class EarlyStop(Exception):
    pass


def create_model(interactions, hyperparameters, epoch_count):
    model = AlternatingLeastSquares(**hyperparameters, iterations=epoch_count, num_threads=1, random_state=0)

    def fit(should_stop):
        def on_epoch_end(*_):
            if should_stop():
                raise EarlyStop

        with suppress(EarlyStop):
            model.fit(interactions, show_progress=False, callback=on_epoch_end)

    return PeerModel(fit, lambda: model.user_factors @ model.item_factors.T)


if __name__ == "__main__":
    run_protocol(create_model, GRID, max_epochs=20, patience=3)
