import pytest
import torch

from nextpick.models.layers import apply_dropout


def test_dropout_zeroes_a_fraction_equal_to_its_rate():
    torch.manual_seed(0)
    assert (apply_dropout(torch.ones(100_000), 0.25, training=True) == 0).float().mean() == pytest.approx(
        0.25, abs=0.01
    )


def test_dropout_preserves_the_mean():
    torch.manual_seed(0)
    assert apply_dropout(torch.ones(100_000), 0.25, training=True).mean() == pytest.approx(1, abs=0.01)
