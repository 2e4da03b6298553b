import torch

from nextpick.models.early_stopping import train_with_early_stopping


def test_initial_weights_are_restored_if_no_epoch_beats_their_score():
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    model.bias.fill_(0.5)
    epochs = (model.bias.fill_(score) for score in (0.25, 0.375, 1))
    best_score = train_with_early_stopping(model, epochs, model.bias.item, patience=2, min_gain=0, best_score=0.5)
    assert best_score == model.bias.item() == 0.5


def test_gain_below_min_gain_is_kept_but_stops_training():
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    epochs = (model.bias.fill_(score) for score in (100, 101, 200))
    assert train_with_early_stopping(model, epochs, model.bias.item, patience=1, min_gain=0.05) == 101
