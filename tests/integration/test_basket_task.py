"""`evaluate` and `tune` in the task `basket`."""

import json
import signal
import tomllib

import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from tests.support.event_history import write_event_file
from tests.support.synthetic_events import generate_ring_rows
from tests.support.synthetic_orders import FEED, generate_order_rows


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # The commands would replace pytest's handlers.
    monkeypatch.chdir(tmp_path)
    write_event_file(tmp_path / "orders.csv", generate_order_rows())
    write_event_file(tmp_path / "views.csv", generate_ring_rows(1))


def run_command(command_line):
    return CliRunner().invoke(nextpick, command_line.split())


def test_evaluate_compares_the_feed_with_baselines():
    leaderboard = json.loads(run_command("evaluate --events orders.csv --task basket --k 3 --json").stdout)
    recalls = {name: row["recall@3"] for name, row in leaderboard.items()}
    assert recalls.keys() == {FEED, "popular", "cooccurrence"}
    assert recalls[FEED] > 0.8 and recalls["popular"] < 0.3


def test_evaluate_refuses_a_log_without_purchases():
    result = run_command("evaluate --events views.csv --task basket")
    assert result.exit_code == 1 and "has no purchases" in f"{result.output}{result.exception}"


def test_tune_infers_the_task_and_prints_params(caplog):
    caplog.set_level("INFO")
    result = run_command(f"tune --events orders.csv --models {FEED} --trials 2")
    assert "Task basket" in result.stderr + caplog.text
    assert "damping" in tomllib.loads(result.stdout)["feeds"][FEED]["params"]["itemprob"]
