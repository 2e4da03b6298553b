"""The guide's SASRec, from its source code to a worker that cannot import it."""

import shutil
from importlib.util import find_spec

import pytest

from nextpick.recommender import Recommender
from tests.support.deployment import Deployment
from tests.support.event_history import write_event_file
from tests.support.plugins import PAIR_COUNT, SASREC, generate_order_rows, write_guide_files
from tests.support.synthetic_events import START_TIME


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory):
    """It has a release of the guide's feed, and no longer has the plug-in's code."""
    with Deployment(brokers, tmp_path_factory.mktemp("plugin")) as deployment:
        write_guide_files(deployment.directory)
        write_event_file(deployment.directory / "events.csv", generate_order_rows())
        result = deployment.run_command("train", "--events", "events.csv", "--models", "attention")
        assert "Warning" not in result.stderr
        (deployment.directory / "my_models.py").unlink()
        shutil.rmtree(deployment.directory / "__pycache__", ignore_errors=True)
        yield deployment


@pytest.fixture
def recommender(deployment, monkeypatch):
    monkeypatch.chdir(deployment.directory)
    assert not find_spec("my_models")
    return Recommender.load(deployment.store, "attention")


def test_model_learns_the_order_of_earlier_items(recommender):
    cases = [(order, pair) for order in ("ab", "ba") for pair in range(PAIR_COUNT)]
    responses = recommender.recommend_many([f"{order[0]}{pair}", f"{order[1]}{pair}", "hub"] for order, pair in cases)
    assert [response.items[0] for response in responses] == [f"{order}-{pair}" for order, pair in cases]


def test_unknown_items_are_skipped(recommender):
    expected = recommender.recommend(["b1", "a1", "hub"], count=1).items
    assert recommender.recommend(["b1", "unknown", "a1", "hub"], count=1).items == expected


def test_session_of_unknown_items_falls_back_to_popularity(recommender):
    assert recommender.recommend(["unknown"]).model == "popular"


def test_session_longer_than_the_position_table_is_served(recommender):
    assert recommender.recommend(["a1", "b1"] * 45).model == SASREC


def test_check_runs_without_the_plugin(deployment):
    deployment.run_command("check", "events.csv")


@pytest.mark.parametrize("based_on_line", ['based_on = "session"', ""], ids=["session", "default"])
def test_worker_serves_without_the_plugin(brokers, deployment, tmp_path, based_on_line):
    settings_text = (deployment.directory / "nextpick.toml").read_text().replace('based_on = "session"', based_on_line)
    with Deployment(brokers, tmp_path, deployment.store) as serving:
        (serving.directory / "nextpick.toml").write_text(settings_text)
        serving.start_worker()
        serving.send_events(
            {"session_id": "s", "user_id": "u", "item_id": item_id, "timestamp": START_TIME + position}
            for position, item_id in enumerate(["b3", "a3", "hub"])
        )
        *_, record = serving.read_recommendations(serving.create_consumer("recommendations.attention"), 3)
    assert (record["model"], record["items"][0]) == (SASREC, "ba-3")
