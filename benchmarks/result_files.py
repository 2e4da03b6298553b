"""The results of each benchmark: a JSON file of named entries, each with the environment that it was measured in."""

import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

REPOSITORY = Path(__file__).parent.parent
RESULTS_DIRECTORY = REPOSITORY / "benchmarks" / "results"
SIGNIFICANT_DIGITS = 6


class Environment(msgspec.Struct, omit_defaults=True):
    hardware: str
    date: str
    commit: str
    versions: dict[str, str]
    conditions: str = ""  # anything else that the page must say about the measurement
    source: str = ""  # where the values came from, if no benchmark wrote the entry


class Entry(msgspec.Struct):
    environment: Environment
    values: dict[str, Any]


class ResultWriter:
    """Prints each entry and, unless `directory` is None, replaces that entry in `<benchmark>.json` there."""

    def __init__(self, benchmark: str, directory: Path | None) -> None:
        self._path = directory and directory / f"{benchmark}.json"
        self._environment = detect_environment()  # before the run, during which the working tree may change

    def write_entry(self, name: str, values: dict[str, Any], environment: Environment | None = None) -> None:
        values = _to_json_values(values)
        print(f"{name}: {msgspec.json.format(msgspec.json.encode(values), indent=0).decode()}", flush=True)
        if self._path:
            entries = read_entries(self._path) | {name: Entry(environment or self._environment, values)}
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(msgspec.json.format(msgspec.json.encode(entries), indent=2) + b"\n")


def read_entries(path: Path) -> dict[str, Entry]:
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Entry]) if path.exists() else {}


def detect_environment() -> Environment:
    jars = resources.files("nextpick").joinpath("kafka-jars.txt").read_text()
    versions = {
        "Python": platform.python_version(),
        "Kafka": re.search(r"org/apache/kafka/kafka_[\d.]+/([\d.]+)/", jars)[1],
        "ONNX Runtime": metadata.version(metadata.packages_distributions()["onnxruntime"][0]),
        "torch": metadata.version("torch"),
    }
    return Environment(_describe_cpu(), datetime.now(UTC).date().isoformat(), _describe_commit(), versions)


def _describe_cpu() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text()
    model, flags = re.search(r"model name\s*: (.*)", cpu_info), set(cpu_info.split())
    extension = " with AVX-512" if "avx512f" in flags else " with AVX2" if "avx2" in flags else ""
    cores = "virtual cores" if "hypervisor" in flags else "cores"
    return f"{os.process_cpu_count()} {cores} of {model[1] if model else platform.machine()}{extension}"


def _describe_commit() -> str:
    """Return the abbreviated commit, with `-dirty` if the package's source differs from it."""

    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True, text=True).stdout.strip()

    is_dirty = run_git("status", "--porcelain", "src", "export", "models", "streams")
    return (run_git("rev-parse", "--short", "HEAD") or "unknown") + ("-dirty" if is_dirty else "")


def _to_json_values(value: Any) -> Any:
    """Convert the NumPy scalars in `value` to Python numbers, and round its floats."""
    if isinstance(value, dict):
        return {key: _to_json_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_values(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
