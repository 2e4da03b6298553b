import torch

from nextpick.models import spilling


def test_copy_on_disk_is_writable_and_independent(monkeypatch):
    monkeypatch.setattr(spilling, "MIN_SPILLED_BYTES", 1)
    copy = spilling.copy_to_disk(original := torch.arange(6.0).view(2, 3))
    copy[0] = 9
    assert (copy.tolist(), original[0].tolist()) == ([[9, 9, 9], [3, 4, 5]], [0, 1, 2])
