"""RecBole's CDAE, with its own data loader and training step."""

from pathlib import Path

import numpy as np
import torch
from protocol import PeerModel, run_protocol
from recbole.config import Config
from recbole.data import create_dataset
from recbole.data.dataloader import UserDataLoader
from recbole.model.general_recommender.cdae import CDAE
from recbole.trainer import Trainer
from recbole.utils import init_seed

GRID = [
    {"learning_rate": rate, "train_batch_size": 256, "hid_activation": activation, "reg_weight_2": l2_weight}
    for rate, activation in [(0.01, "sigmoid"), (0.03, "sigmoid"), (0.01, "tanh")]
    for l2_weight in (50, 200)
]
FIXED_CONFIG = {
    "data_path": ".",
    "load_col": {"inter": ["user_id", "item_id"]},
    "eval_args": {"split": {"RS": [1, 0, 0]}},
    "train_neg_sample_args": None,
    "use_gpu": False,
}


def create_model(interactions, hyperparameters, epoch_count):
    rows = "".join(f"{user}\t{item}\n" for user, item in zip(*interactions.nonzero(), strict=True))
    Path("positives").mkdir(exist_ok=True)
    Path("positives/positives.inter").write_text("user_id:token\titem_id:token\n" + rows)
    config = Config(CDAE, "positives", config_dict=FIXED_CONFIG | hyperparameters)
    init_seed(0, True)
    data = create_dataset(config).build()[0]
    loader, model = UserDataLoader(config, data, None, shuffle=True), CDAE(config, data)
    trainer = Trainer(config, model)
    users, items = (data.field2id_token[field][1:].astype(int) for field in ("user_id", "item_id"))

    def fit(should_stop):
        for epoch in range(epoch_count):
            trainer._train_epoch(loader, epoch)
            if should_stop():
                break

    @torch.no_grad()
    def compute_scores():
        scores, all_users = np.full(interactions.shape, -np.inf), torch.arange(data.user_num)
        scores[np.ix_(users, items)] = model.eval()(model.get_rating_matrix(all_users), all_users)[1:, 1:].numpy()
        return scores

    return PeerModel(fit, compute_scores)


if __name__ == "__main__":
    run_protocol(create_model, GRID, max_epochs=300, patience=30, validation_interval=5)
