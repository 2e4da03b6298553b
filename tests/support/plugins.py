"""The example of docs/guides/custom-models.md, and events that only a model of order can predict."""

import random
import re
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest

from nextpick.config import model_specs
from tests.support.synthetic_events import START_TIME

GUIDE_PATH = Path(__file__).parents[2] / "docs/guides/custom-models.md"
SASREC = "my_models:SasRec"
PAIR_COUNT = 8


def read_guide_blocks(language):
    return [dedent(block) for block in re.findall(rf"```{language}\n(.*?) *```", GUIDE_PATH.read_text(), re.DOTALL)]


def write_guide_files(directory):
    (directory / "my_models.py").write_text(read_guide_blocks("python")[0])
    (directory / "nextpick.toml").write_text(read_guide_blocks("toml")[0])


def generate_order_rows(session_count=600):
    """Yield sessions `aN, bN, hub, ab-N` and `bN, aN, hub, ba-N`.

    Neither the last item nor the set of items determines the fourth event; only the order does.
    """
    rng = random.Random(0)
    for index in range(session_count):
        pair, order = rng.randrange(PAIR_COUNT), rng.choice(["ab", "ba"])
        for position, item_id in enumerate([f"{order[0]}{pair}", f"{order[1]}{pair}", "hub", f"{order}-{pair}"]):
            yield {"session_id": f"s{index}", "item_id": item_id, "timestamp": START_TIME + 10 * index + position}


@contextmanager
def enter_plugin_directory(directory):
    """Work in `directory`, and afterwards forget the plug-ins that were imported from it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        try:
            yield directory
        finally:
            model_specs._load_plugin_spec.cache_clear()
            for path in directory.glob("*.py"):
                sys.modules.pop(path.stem, None)
