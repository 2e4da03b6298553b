"""Keeps large tensors out of memory while they are not in use."""

import torch
from torch import Tensor

from nextpick.utils.spilling import spill_array

MIN_SPILLED_BYTES = 1 << 25


def copy_to_disk(values: Tensor) -> Tensor:
    """Return a copy of `values`, as in `spill_array`. A small tensor, or one on a GPU, is only cloned."""
    is_spilled = values.is_cpu and not values.is_sparse and values.nbytes >= MIN_SPILLED_BYTES
    return torch.from_numpy(spill_array(values.numpy())) if is_spilled else values.clone()
