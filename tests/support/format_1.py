"""Access to the fixtures that version 0.1.0 wrote."""

import json
import shutil
from pathlib import Path

from nextpick.storage.object_store import ObjectStore

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
BLEND_RELEASE = "20270107-095534-d6a379"


def read_fixture(name):
    return [json.loads(line) for line in (FIXTURES / f"{name}.jsonl").read_text().splitlines()]


def copy_store(directory):
    """Copy the fixture's store and settings file into `directory`."""
    shutil.copytree(FIXTURES / "store", directory / "store")
    shutil.copy(FIXTURES / "nextpick.toml", directory)
    return ObjectStore(str(directory / "store"))
