import numpy as np
import pytest
import torch

from nextpick.data.sequences import EncodedSessions
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.models.sequential.windows import SessionWindows
from tests.support.sequence_models import build_inputs, create_perturbed_network, encode_whole_sessions
from tests.support.synthetic_events import ignore_progress


@pytest.mark.parametrize(("events_per_item", "expected"), [(0, 1), (50, 1), (200, 0.5)])
def test_dropout_falls_with_events_per_item(events_per_item, expected):
    item_counts = np.array([0, 1, 1, 1, 1, 0]) * events_per_item
    assert SequenceTrainer(create_perturbed_network("gru"), item_counts, 0, ignore_progress).dropout_scale == expected


def test_dropout_scale_of_zero_disables_dropout():
    network, inputs = create_perturbed_network("gru"), build_inputs([[1, 2, 3]])
    expected, embeddings = encode_whole_sessions(network, inputs), network.get_normalized_embeddings()[None, 1:4]
    torch.testing.assert_close(network.train().encode_sequences(embeddings, inputs, dropout_scale=0), expected)


@pytest.mark.parametrize(
    ("event_count", "mean_session_length", "expected"), [(500_000, 5, 2), (500_000, 100, 3), (1000, 5, 3)]
)
def test_annealing_epochs_depend_on_size_and_session_length(event_count, mean_session_length, expected, monkeypatch):
    network, item_counts, stages = create_perturbed_network("gru"), np.array([0, event_count]), []
    trainer = SequenceTrainer(network, item_counts, 0, ignore_progress, mean_session_length=mean_session_length)
    monkeypatch.setattr(trainer, "train_batches", lambda stage, *arguments: stages.append(stage))
    windows = SessionWindows(EncodedSessions(build_inputs([[1, 2, 3]])[0].numpy(), np.array([0]), np.array([3])))
    trainer.fit([windows], windows)
    assert stages[-1] == f"annealing {expected}"
