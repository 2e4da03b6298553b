"""Runs ONNX Runtime's real CUDA provider with no GPU, in a child process whose CUDA libraries are mocks.

Kernels compute nothing there. What is real is the provider's choice of kernels, its memory arenas and its copies.
"""

import ctypes
import multiprocessing
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime

from nextpick.serving.runtime import CUDA, CUDA_DRIVER_LIBRARY, CUDNN_LIBRARY

CUDA_PROVIDER_PATH = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
MOCK_SOURCE_PATH = Path(__file__).with_name("mock_cuda.c")


class MockCudaCounters(NamedTuple):
    """In bytes. The copies are totals since the process started."""

    allocated: int
    host_to_device: int
    device_to_host: int
    device_to_device: int


def run_with_mock_cuda(function, *arguments):
    """Return `function(*arguments)` from the child process, where `CUDA` works and torch cannot be imported."""
    return _start_child_process().submit(function, *arguments).result()


def read_mock_cuda_counters():
    """It must be called in the child process."""
    library = ctypes.CDLL(CUDA_DRIVER_LIBRARY)
    copied_bytes = (ctypes.c_size_t * 4).in_dll(library, "copied_bytes")
    return MockCudaCounters(ctypes.c_size_t.in_dll(library, "allocated_bytes").value, *copied_bytes[1:])


def find_ops_without_cuda_kernel(serialized_graph):
    """Return the operators of `serialized_graph` that run on the CPU, for their opset version, types or attributes.

    ONNX Runtime computes on shapes there by choice, so those operators are omitted.
    """
    model = onnx.load_from_string(serialized_graph)
    data_values, shape_nodes = {value.name for value in model.graph.input}, set()
    for index, node in enumerate(model.graph.node):
        node.name = str(index)
        if node.op_type == "Shape" or data_values.isdisjoint(node.input):
            shape_nodes.add(node.name)
        else:
            data_values.update(node.output)
    cpu_nodes = run_with_mock_cuda(_list_cpu_nodes, model.SerializeToString())
    return {op_type for name, op_type in cpu_nodes if name not in shape_nodes}


def _list_cpu_nodes(serialized_graph):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(serialized_graph, options, [CUDA.provider], enable_fallback=False)
    assert session.get_providers()[0] == CUDA.provider
    subgraphs = (each for each in session.get_provider_graph_assignment_info() if each.ep_name != CUDA.provider)
    return [(node.name, node.op_type) for subgraph in subgraphs for node in subgraph.get_nodes()]


@cache
def _start_child_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load_mock_cuda)


def _load_mock_cuda():
    """Define every CUDA function that the provider imports or looks up, ahead of the real libraries."""
    symbols = subprocess.check_output(["readelf", "--dyn-syms", "--wide", CUDA_PROVIDER_PATH], text=True)
    names = set(re.findall(r"UND (_*cu\w+)", symbols))
    names |= {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", CUDA_PROVIDER_PATH.read_bytes())}
    no_ops = "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in sorted(names))
    with tempfile.TemporaryDirectory() as directory:
        for library in CUDA_DRIVER_LIBRARY, CUDNN_LIBRARY:
            path = f"{directory}/{library}"
            command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", path, MOCK_SOURCE_PATH]
            subprocess.run([*command, "-x", "c", "-"], input=no_ops, text=True, check=True)
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    onnxruntime.preload_dlls(cudnn=False)
