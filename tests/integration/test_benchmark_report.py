"""The benchmarks run in subprocesses, because they import `tests.support` and tests never import them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def run_python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=REPOSITORY, capture_output=True, text=True)


@pytest.fixture
def results_directory(tmp_path):
    return shutil.copytree(REPOSITORY / "benchmarks" / "results", tmp_path / "results")


def test_page_and_plot_match_results():
    result = run_python("-m", "benchmarks.report", "--check")
    assert result.returncode == 0, result.stderr


def test_changed_result_makes_page_stale(results_directory):
    entries = json.loads((path := results_directory / "faults.json").read_text())
    entries["random"]["values"]["violations"]["unanswered"] += 1
    path.write_text(json.dumps(entries))
    result = run_python("-m", "benchmarks.report", "--check", "--results", results_directory)
    assert result.returncode == 1 and "is stale" in result.stderr


def test_run_replaces_only_its_own_entries(results_directory):
    entries = json.loads((path := results_directory / "canaries.json").read_text())
    path.write_text(json.dumps(entries | {"other": entries["hit rate 0.5"]}))
    result = run_python("-m", "benchmarks.canaries", "--runs", 1, "--results", results_directory)
    assert result.returncode == 0, result.stderr
    updated = json.loads(path.read_text())
    assert updated["other"] == entries["hit rate 0.5"]
    assert updated["hit rate 0.5"]["values"]["worse_rollback_count"] <= 1
    assert updated["hit rate 0.5"]["environment"].keys() == {"hardware", "date", "commit", "versions"}


def test_every_benchmark_imports():
    modules = [path.stem for path in (REPOSITORY / "benchmarks").glob("[a-z]*.py")] + ["faults.__main__"]
    result = run_python("-c", "; ".join(f"import benchmarks.{module}" for module in modules))
    assert result.returncode == 0, result.stderr
