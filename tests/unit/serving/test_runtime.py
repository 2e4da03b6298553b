"""ONNX Runtime's telemetry, its CUDA libraries, and the reason for a fallback to the CPU."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from nextpick.serving import runtime
from tests.support.cuda_kernels import CUDA_PROVIDER_PATH

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
PACKAGE_BY_LIBRARY = {
    "libcublas.so.13": "nvidia-cublas",
    "libcublasLt.so.13": "nvidia-cublas",
    "libcudart.so.13": "nvidia-cuda-runtime",
    "libcurand.so.10": "nvidia-curand",
}


def list_requirements(package, extra):
    """List what `package[extra]` directly requires on this platform, or nothing if `package` is not installed."""
    lines = []
    if package == "nextpick":
        lines = PROJECT["optional-dependencies"].get(extra, [])
    else:
        with suppress(PackageNotFoundError):
            lines = requires(package) or []
    return [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate({"extra": extra})]


def resolve_packages(extra):
    """Return the names of the packages that `nextpick[extra]` requires, transitively."""
    pending, visited = {("nextpick", extra)}, set()
    while pending:
        visited.add(node := pending.pop())
        for requirement in list_requirements(*node):
            pending |= {(requirement.name, name) for name in ("", *requirement.extras)} - visited
    return {package for package, _ in visited}


def test_import_of_onnx_runtime_writes_no_telemetry_files(tmp_path):
    # ONNX Runtime also disables telemetry when it finds a CI variable, so the child inherits almost none.
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    program = "import os, nextpick.serving.runtime; print(os.environ.get('ORT_DISABLE_TELEMETRY'))"
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert (list(tmp_path.rglob("*")), output) == ([], "1\n")


def test_library_list_matches_cuda_provider():
    dynamic_section = subprocess.check_output(["readelf", "--dynamic", CUDA_PROVIDER_PATH], text=True)
    linked_libraries = set(re.findall(r"\[(lib(?:cu|nv)\S+)\]", dynamic_section))
    assert linked_libraries == {runtime.CUDA_DRIVER_LIBRARY, *runtime.CUDA_PROVIDER_LIBRARIES}
    assert PACKAGE_BY_LIBRARY.keys() == set(runtime.CUDA_PROVIDER_LIBRARIES)


@pytest.mark.parametrize("extra", ["cuda", "train", "all"])
def test_extra_installs_cuda_provider_libraries(extra):
    assert set(PACKAGE_BY_LIBRARY.values()) - resolve_packages(extra) == set()


@pytest.fixture
def simulate_missing_libraries(monkeypatch):
    """Return a function after which only the named libraries fail to load, and the CUDA provider fails to start."""

    def simulate(*missing_libraries):
        def load_library(name):
            if name in missing_libraries:
                raise OSError(f"{name}: cannot open shared object file")

        def open_session(backend, graph):
            raise RuntimeError(f"Failed to create {backend.provider}")

        monkeypatch.setattr(runtime.ctypes, "CDLL", load_library)
        monkeypatch.setattr(runtime.onnxruntime, "preload_dlls", lambda: None)
        monkeypatch.setattr(runtime.Backend, "open_session", open_session)
        monkeypatch.setattr(runtime, "GPU_DEVICE_PATHS", ())
        for name in "_find_cuda_error", "warn_cpu_fallback":  # Bypass their caches.
            monkeypatch.setattr(runtime, name, getattr(runtime, name).__wrapped__)

    return simulate


@pytest.mark.parametrize("library", ["libcurand.so.10", "libcudnn.so.9"])
def test_auto_device_logs_missing_library_on_gpu_host(simulate_missing_libraries, caplog, library):
    simulate_missing_libraries(library)
    assert runtime.select_backend("auto") == runtime.CPU
    assert f"falls back to the CPU: cannot load {library}." in caplog.text


def test_auto_device_logs_nothing_without_gpu(simulate_missing_libraries, caplog):
    simulate_missing_libraries("libcuda.so.1")
    assert runtime.select_backend("auto") == runtime.CPU
    assert not caplog.records
