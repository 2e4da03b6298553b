"""The documentation names every setting, metric and alert."""

import re
from pathlib import Path

import yaml

from nextpick.config.settings import Settings
from nextpick.streams.worker.metrics import WorkerMetrics

ROOT = Path(__file__).parents[2]


def read_pages(*names):
    return "".join((ROOT / f"docs/{name}.md").read_text() for name in names)


def test_every_setting_is_documented():
    assert set(Settings.__struct_fields__) <= set(
        re.findall(r"`(\w+)`", read_pages("reference/settings", "guides/security"))
    )


def test_every_metric_is_documented():
    page = read_pages("reference/monitoring")
    names = [family.name.removeprefix("nextpick_") for family in WorkerMetrics().registry.collect()]
    assert not [name for name in names if not name.startswith("process_") and f"`{name}" not in page]


def test_every_alert_is_documented():
    rules = yaml.safe_load((ROOT / "deploy/chart/files/alerts.yml").read_text())["groups"][0]["rules"]
    assert not [rule["alert"] for rule in rules if f"`{rule['alert']}`" not in read_pages("reference/monitoring")]
