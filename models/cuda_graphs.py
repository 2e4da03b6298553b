"""Feeds a GPU without waiting for it: asynchronous copies, and CUDA graphs, which launch many kernels in one call."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

SIZE_BITS = 3  # significant bits of a rounded size, which then exceeds the size by less than a quarter

type _Shapes = tuple[tuple[int, ...], ...]


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all of the GPU's earlier work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def round_up_size(size: int) -> int:
    return size + -size % (1 << max(0, size.bit_length() - SIZE_BITS))


class GraphedFunction:
    """Holds a CUDA graph of one function for each set of argument shapes.

    The function must only update tensors in place, and must neither read a tensor's values nor copy from the host.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[_Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        self._seen_shapes: set[_Shapes] = set()

    def run_function(self, function: Callable[..., None], arrays: Sequence[np.ndarray]) -> None:
        """Call `function` with `arrays` as tensors, or replay that call."""
        shapes = tuple(values.shape for values in arrays)
        if shapes in self._graphs:
            graph, arguments = self._graphs[shapes]
            for argument, values in zip(arguments, arrays, strict=True):
                argument.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)
            graph.replay()
            return
        arguments = [copy_to_device(values, self._device) for values in arrays]
        if shapes not in self._seen_shapes:
            # An ordinary call creates the optimizer state and the libraries' handles, which a capture cannot.
            self._seen_shapes.add(shapes)
            function(*arguments)
            return
        # One graph runs at a time and leaves no result in its memory, so all can share a pool.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), self._pool, capture_error_mode="thread_local"):
            function(*arguments)
        self._graphs[shapes] = graph, arguments
        graph.replay()

    @cached_property
    def _pool(self) -> torch.cuda._POOL_HANDLE:
        return torch.cuda.graph_pool_handle()
