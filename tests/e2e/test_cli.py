"""Exit codes, error messages and start-up of the commands."""

import json
import re
import subprocess
import sys

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from nextpick.utils.processes import NEXTPICK_COMMAND, find_free_port, run_child_process
from tests.support.deployment import Deployment


@pytest.fixture
def offline_deployment(tmp_path):
    """A deployment whose broker address has no listener."""
    with Deployment(f"127.0.0.1:{find_free_port()}", tmp_path) as deployment:
        yield deployment


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("worker --count none", 2, "count"),
        ("train --models gur", 2, "gru, carnn"),
        ("train --events log.csv", 1, "at least 2 sessions"),
        ("releases promote nope", 1, "no release nope"),
        ("topics", 1, "nextpick broker"),
    ],
)
def test_error_sets_exit_code_and_message(offline_deployment, command, exit_code, message):
    (offline_deployment.directory / "log.csv").write_text("session_id,item_id\ns,a\n")
    assert message in offline_deployment.run_command(*command.split(), exit_code=exit_code).stderr


def test_unavailable_broker_logs_one_message_in_either_format(offline_deployment):
    [line] = offline_deployment.run_command("topics", exit_code=1).stderr.splitlines()
    entry = json.loads(offline_deployment.run_command("topics", "--log-format", "json", exit_code=1).stderr)
    assert line.startswith("No Kafka broker answers")
    assert (entry["level"], entry["message"]) == ("ERROR", line)


def test_broker_on_used_port_names_flag(deployment):
    _, port = deployment.brokers.split(":")
    assert "--port" in deployment.run_command("broker", "--port", port, exit_code=1).stderr


def test_broker_keeps_topics_between_runs_by_default(tmp_path):
    port = find_free_port()
    command = [*NEXTPICK_COMMAND, "broker", "--port", port]
    with run_child_process(command, tmp_path / "first.log", cwd=tmp_path) as broker:
        broker.wait_for_output("Kafka ready", 300)
        admin = AdminClient({"bootstrap.servers": f"127.0.0.1:{port}"})
        admin.create_topics([NewTopic("kept", 1)])["kept"].result(60)
    with run_child_process(command, tmp_path / "second.log", cwd=tmp_path) as broker:
        broker.wait_for_output("Kafka ready", 300)
        assert "kept" in AdminClient({"bootstrap.servers": f"127.0.0.1:{port}"}).list_topics(timeout=60).topics


def test_missing_extra_is_named():
    script = "import sys; sys.modules['faust'] = None; from nextpick.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "worker"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "extra `worker`" in result.stderr


def test_rollback_imports_no_unused_library(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "nextpick", "releases", "rollback", "--store", tmp_path]
    modules = set(re.findall(r"\| +([\w.]+)$", subprocess.run(command, capture_output=True, text=True).stderr, re.M))
    assert "nextpick.releases.rollouts" in modules
    assert not modules & {"aiokafka", "numpy", "rich"}


def test_evaluation_package_imports_no_training_or_plotting_library():
    script = "import sys, nextpick.evaluation.evaluator; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "sklearn", "matplotlib"} & set(modules)
