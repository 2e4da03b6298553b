"""Selects the device and the thread count for training."""

import os

import faiss
import torch

from nextpick.config.settings import Device
from nextpick.errors import NextpickError
from nextpick.serving.runtime import warn_cpu_fallback


def select_torch_device(device: Device) -> str:
    if device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if device == "cuda":
        raise NextpickError("--device is cuda, but torch finds no working GPU. Use --device auto or cpu.")
    if device == "auto":
        warn_cpu_fallback("torch finds no working GPU")
    return "cpu"


def limit_thread_count() -> None:
    """Use few threads: the matrices are small, and busy-waiting threads on shared cores train many times slower."""
    if "OMP_NUM_THREADS" not in os.environ:
        thread_count = min(max(1, (os.cpu_count() or 1) // 4), torch.get_num_threads(), 4)
        torch.set_num_threads(thread_count)
        faiss.omp_set_num_threads(thread_count)
