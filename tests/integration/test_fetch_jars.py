import sys
from importlib.resources import files

import pytest

from nextpick.demo.local_broker import fetch_jars
from nextpick.errors import NextpickError
from nextpick.utils.processes import find_free_port, run_child_process


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")


def test_unreachable_repository_error_names_flag():
    with pytest.raises(NextpickError, match=r"(?s)Could not fetch.*--maven-url"):
        fetch_jars(f"http://127.0.0.1:{find_free_port()}")


def test_jar_with_wrong_checksum_is_rejected(tmp_path):
    _, maven_path = files("nextpick").joinpath("kafka-jars.txt").read_text().splitlines()[1].split()
    (jar := tmp_path / maven_path).parent.mkdir(parents=True)
    jar.write_text("not a jar")
    command = [sys.executable, "-um", "http.server", "--bind", "127.0.0.1", port := find_free_port()]
    with run_child_process(command, tmp_path / "mirror.log", cwd=tmp_path) as mirror:
        mirror.wait_for_output("Serving")
        with pytest.raises(NextpickError, match="does not match the known hash"):
            fetch_jars(f"http://127.0.0.1:{port}")
