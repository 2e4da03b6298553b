"""ONNX Runtime backends. The device is chosen once, at load, and verified by running a graph on it."""

import ctypes
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike
from onnxruntime.datasets import get_example

from nextpick.config.settings import Device
from nextpick.errors import NextpickError
from nextpick.utils.arrays import Ints

log = logging.getLogger(__name__)

# The `nextpick` package disables telemetry before the import. This covers a program that imported ONNX Runtime first.
onnxruntime.disable_telemetry_events()

CUDA_DRIVER_LIBRARY = "libcuda.so.1"
# The libraries that ONNX Runtime's CUDA provider links, apart from the driver's.
CUDA_PROVIDER_LIBRARIES = "libcublas.so.13", "libcublasLt.so.13", "libcudart.so.13", "libcurand.so.10"
# The provider loads it on first use, so it starts without it, and then fails on a release's graphs.
CUDNN_LIBRARY = "libcudnn.so.9"
# The device files through which Linux and WSL expose a GPU.
GPU_DEVICE_PATHS = Path("/dev/nvidiactl"), Path("/dev/dxg")

type InferenceSession = onnxruntime.InferenceSession
type OrtValue = onnxruntime.OrtValue


class DeviceRows(NamedTuple):
    """The `rows` of an array in device memory."""

    values: OrtValue
    rows: Ints


@dataclass(frozen=True)
class Backend:
    """Everything in serving that depends on the device."""

    provider: str
    device_type: str
    uses_host_memory: bool
    step_batch_size: int  # sessions that one run of a recurrent step advances
    score_buffer_bytes: int  # for the scores of one chunk of a brute-force search
    provider_options: tuple[tuple[str, str], ...] = ()

    def open_session(self, graph: bytes) -> InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # a worker uses one core; more cores take more workers
        options.enable_mem_pattern = False  # the batch size changes with every fetch
        options.log_severity_level = 3
        providers = [(self.provider, dict(self.provider_options))]
        session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
        if session.get_providers()[0] != self.provider:
            raise NextpickError(f"ONNX Runtime could not start {self.provider}. Install the extra `cuda`.")
        return session

    def to_device(self, values: np.ndarray) -> OrtValue:
        """Copy `values` to the device or, with host memory, share them."""
        return onnxruntime.OrtValue.ortvalue_from_numpy(values, self.device_type)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> OrtValue:
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self.device_type)

    def bind_output(
        self, binding: onnxruntime.IOBinding, name: str, dtype: DTypeLike, shape: tuple[int, ...], address: int
    ) -> None:
        """Make the graph write the output `name` to `address` on the device, which may lie within a larger array."""
        binding.bind_output(name, self.device_type, 0, dtype, shape, address)


# A CPU's batch must stay in its cache, and a GPU's must amortize the transfer.
CPU = Backend("CPUExecutionProvider", "cpu", uses_host_memory=True, step_batch_size=384, score_buffer_bytes=48 << 20)
CUDA = Backend(
    "CUDAExecutionProvider",
    "cuda",
    uses_host_memory=False,
    step_batch_size=8192,
    score_buffer_bytes=1 << 30,
    provider_options=(("use_tf32", "0"),),  # TF32 would reorder close scores, and a GPU must rank as a CPU does
)


def select_backend(device: Device) -> Backend:
    if device == "cpu":
        return CPU
    if not (error := _find_cuda_error()):
        return CUDA
    if device == "cuda":
        raise NextpickError(f"--device is cuda, but CUDA does not work on this host: {error}")
    warn_cpu_fallback(error)
    return CPU


@cache
def warn_cpu_fallback(reason: str) -> None:
    """Log, once for each `reason`, why `--device auto` uses the CPU. Logs nothing on a host without a GPU."""
    if _can_load_library(CUDA_DRIVER_LIBRARY) or any(path.exists() for path in GPU_DEVICE_PATHS):
        log.warning("This host has a GPU, but --device auto falls back to the CPU: %s", reason)


@cache
def _find_cuda_error() -> str | None:
    """ONNX Runtime lists CUDA whether or not it works, so run a graph on it."""
    missing_libraries = []
    try:
        ctypes.CDLL(CUDA_DRIVER_LIBRARY)
        onnxruntime.preload_dlls()
        onnxruntime.set_default_logger_severity(3)  # The CUDA kernel of ScatterND warns at every load.
        # ONNX Runtime only prints the name of a missing library, so its exception would lack the reason.
        missing_libraries = [name for name in (*CUDA_PROVIDER_LIBRARIES, CUDNN_LIBRARY) if not _can_load_library(name)]
        ctypes.CDLL(CUDNN_LIBRARY)
        session = CUDA.open_session(Path(get_example("mul_1.onnx")).read_bytes())
        [graph_input] = session.get_inputs()
        session.run(None, {graph_input.name: np.ones(graph_input.shape, np.float32)})
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        return (
            f"cannot load {', '.join(missing_libraries)}. Install the extra `cuda`."
            if missing_libraries
            else str(error)
        )
    return None


def _can_load_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True
