"""The arguments that deploy/install-cpu.sh passes to uv, and the packages that it omits."""

import os
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import pytest

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
EXCLUDES_PATH = DEPLOY_DIRECTORY / "cpu-excludes.txt"


@pytest.mark.parametrize(
    ("lookup_status", "variables", "expected_options"),
    [(0, {}, ["--torch-backend", "cpu"]), (2, {}, []), (0, {"TORCH_BACKEND": ""}, [])],
    ids=["index is reachable", "index is unreachable", "index is disabled"],
)
def test_cpu_build_of_torch_is_used_only_if_available(tmp_path, lookup_status, variables, expected_options):
    mock_uv = tmp_path / "uv"
    mock_uv.write_text(f'#!/bin/sh\n[ "$2" = compile ] && exit {lookup_status}\nprintf "%s\\n" "$@"\n')
    mock_uv.chmod(0o755)
    environment = {"PATH": os.environ["PATH"], "UV": str(mock_uv)} | variables
    output = subprocess.check_output([DEPLOY_DIRECTORY / "install-cpu.sh", ".[all]"], env=environment, text=True)
    expected = ["pip", "install", *expected_options, "--excludes", str(EXCLUDES_PATH), "onnxruntime", ".[all]"]
    assert output.splitlines() == expected


def test_torch_links_no_library_of_an_omitted_package():
    installed = {each.name: each for each in distributions()}
    omitted = [installed[name] for name in EXCLUDES_PATH.read_text().splitlines() if name in installed]
    omitted_paths = {
        Path(each.locate_file(file)).resolve() for each in omitted for file in each.files if ".so" in file.name
    }
    extension = installed["torch"].locate_file("torch/lib/libtorch_python.so")
    linked_paths = {Path(word).resolve() for word in subprocess.check_output(["ldd", extension], text=True).split()}
    assert any(path.name == "libtorch_cpu.so" for path in linked_paths)
    assert not linked_paths & omitted_paths
