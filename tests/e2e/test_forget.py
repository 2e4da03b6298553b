"""The `forget` command, and its effect on the history, the topics and running workers."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import polars as pl
import pytest

from nextpick.cli.forget import PROPAGATION_SECONDS
from nextpick.client import Client
from nextpick.data.event_files import EventFile
from nextpick.recommender import Recommender
from nextpick.storage.history_imports import import_file
from nextpick.streams.ingest.metadata_topics import read_side_features
from nextpick.streams.worker.tasks.store_poller import STORE_POLL_SECONDS
from nextpick.utils.processes import find_free_port
from tests.support.deployment import Deployment, read_metric, wait_until
from tests.support.event_history import SHARED_DEVICE_CSV, open_history, read_item_ids
from tests.support.history_sink import SKU_MAPPING, copy_events, create_events_topic, get_item_ids, make_settings
from tests.support.s3_mock import run_mock_s3
from tests.support.synthetic_events import START_TIME

RETAINED_ITEM_IDS = ["second account", "unrelated session"]  # after the erasure of the user `erased`


def import_events(deployment):
    (path := deployment.directory / "events.csv").write_text(SHARED_DEVICE_CSV)
    import_file(open_history(deployment.store), EventFile(path))
    return path


def get_recommendations(worker, **parameters):
    with urlopen(f"{worker.url}/v1/recommendations?{urlencode(parameters)}") as response:
        return json.load(response)


def get_session_length(worker, session_id):
    return get_recommendations(worker, session_id=session_id)["session_length"]


def test_forget_rejects_missing_store(deployment):
    assert "no store at" in deployment.run_command("forget", "u", exit_code=1).stderr
    assert not Path(deployment.store).exists()


async def test_forget_erases_user_from_worker_release_topics_and_history(deployment, save_releases, for_you_release):
    save_releases(deployment.store, for_you_release)
    (deployment.directory / "nextpick.toml").write_text("[feeds.for_you]")
    worker = deployment.start_worker()
    events = [
        {"session_id": session_id, "user_id": user_id, "item_id": "item-20", "timestamp": START_TIME}
        for session_id, user_id in [("s", None), ("s", "user-2"), ("t", "user-3")]
    ]
    deployment.send_events(events)
    with Client(brokers=deployment.brokers, prefix=deployment.prefix) as client:
        client.send_users({"user_id": "user-2", "age": 30}, {"user_id": "user-3", "friends": ["user-2", "user-4"]})
    deployment.read_recommendations(deployment.create_consumer("recommendations.for_you"), 3)

    def get_worker_state():
        """Return the length of each session, and whether each user's list is personalized."""
        responses = [get_recommendations(worker, user_id=user_id, feed="for_you") for user_id in ("user-2", "user-3")]
        session_lengths = [get_session_length(worker, session_id) for session_id in "st"]
        return session_lengths, [response["model"] != "popular" for response in responses]

    assert get_worker_state() == ([2, 1], [True, True])
    report = deployment.run_command("forget", "user-2").stdout
    assert "2 events of theirs and of 1 linked sessions" in report and "1 friend lists" in report
    wait_until(lambda: get_worker_state() == ([0, 1], [False, True]))
    assert Recommender.load(deployment.store, "for_you").recommend(user_id="user-2").model == "popular"
    side_features = await read_side_features(make_settings(deployment))
    assert side_features.users == {"user-3": {"user_id": "user-3", "friends": ["user-4"]}}

    # Replayed events must not restore the user.
    deployment.send_events(events[:2])
    wait_until(lambda: read_metric(worker, "erased_total") == 2)
    worker.stop()
    changelog = {record.key(): record.value() for record in deployment.create_consumer("sessions").consume(1000, 2)}
    compacted_content = b"".join(key + value for key, value in changelog.items() if value)
    assert b"user-3" in compacted_content and b"user-2" not in compacted_content
    assert read_item_ids(deployment.store) == ["item-20"]


def test_forget_erases_many_users(deployment):
    import_events(deployment)
    assert "4 events of theirs and of 2 linked sessions" in deployment.run_command("forget", "erased", "other").stdout
    assert read_item_ids(deployment.store) == ["unrelated session"]


def test_forget_erases_anonymous_session(deployment):
    import_events(deployment)
    assert "1 events of 1 sessions" in deployment.run_command("forget", "--session", "unrelated").stdout
    assert read_item_ids(deployment.store) == ["anonymous", "logged in", "private session", "second account"]


def test_forget_session_fails_if_logged_in_events_remain(deployment):
    import_events(deployment)
    result = deployment.run_command("forget", "--session", "shared", exit_code=1)
    assert "events of the users 'erased', 'other'" in result.stderr and "Gone" not in result.stdout
    assert read_item_ids(deployment.store) == ["logged in", "private session", "second account", "unrelated session"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [(["unrelated"], "with --session"), (["--session", "erased"], "without --session")],
)
def test_forget_rejects_id_of_other_type(deployment, arguments, expected_error):
    import_events(deployment)
    result = deployment.run_command("forget", *arguments, exit_code=1)
    assert expected_error in result.stderr and "Gone" not in result.stdout
    assert not Path(deployment.store, "erasures").exists()


def test_forget_fails_for_unknown_id_on_every_run(deployment):
    import_events(deployment)
    for _ in range(2):
        result = deployment.run_command("forget", "erased", "typo", exit_code=1)
        assert "No user matches 'typo'." in result.stderr and "Gone" not in result.stdout
    assert read_item_ids(deployment.store) == RETAINED_ITEM_IDS


def test_forget_fails_on_denied_delete_and_rerun_completes(brokers, tmp_path):
    with run_mock_s3() as s3, Deployment(brokers, tmp_path, s3.store_url) as deployment:
        import_events(deployment)
        s3.denies_deletes = True
        for _ in range(2):
            result = deployment.run_command("forget", "erased", exit_code=1)
            assert "incomplete" in result.stderr and "Gone" not in result.stdout
        s3.denies_deletes = False
        assert "Gone" in deployment.run_command("forget", "erased").stdout
        parts = [pl.read_parquet(content) for key, content in s3.objects.items() if key.endswith(".parquet")]
    assert sorted(pl.concat(parts)["item_id"]) == RETAINED_ITEM_IDS


def test_forget_matches_user_known_only_to_release(deployment, save_releases, for_you_release):
    save_releases(deployment.store, for_you_release)
    assert "Gone" in deployment.run_command("forget", "user-2").stdout


def test_forget_erases_history_but_fails_while_kafka_is_unavailable(deployment):
    import_events(deployment)
    deployment.process_options["env"]["NEXTPICK_BROKER_TIMEOUT"] = "100ms"
    result = deployment.run_command("forget", "erased", "--brokers", f"127.0.0.1:{find_free_port()}", exit_code=1)
    assert "were not searched or cleared" in result.stderr and "Gone" not in result.stdout
    assert read_item_ids(deployment.store) == RETAINED_ITEM_IDS


async def test_forget_without_mapping_does_not_discard_other_users_events(deployment):
    create_events_topic(deployment)
    deployment.send_events([{"user_id": "erased", "item_id": "a"}, {"user_id": "other", "sku": "b"}])
    Path(deployment.store).mkdir()
    deployment.run_command("forget", "erased")
    assert get_item_ids(await copy_events(deployment, mapping=SKU_MAPPING)) == ["b"]


def test_forget_waits_longer_than_worker_poll_interval():
    assert PROPAGATION_SECONDS > 2 * STORE_POLL_SECONDS


@pytest.fixture(scope="module")
def shared_worker(brokers, tmp_path_factory):
    with Deployment(brokers, tmp_path_factory.mktemp("forget")) as deployment:
        Path(deployment.store).mkdir()
        yield deployment, deployment.start_worker()


async def test_send_of_undated_file_does_not_restore_user(shared_worker, monkeypatch):
    deployment, worker = shared_worker
    path = import_events(deployment)
    deployment.run_command("forget", "erased")
    # The sender's store does not exist, so it cannot have read the erasure.
    monkeypatch.setitem(deployment.process_options["env"], "NEXTPICK_STORE", str(deployment.directory / "missing"))
    deployment.run_command("send", path)
    # A live event without a timestamp is new data.
    deployment.send_events([{"session_id": "private", "user_id": "erased", "item_id": "live"}])
    session_ids = "shared", "private", "unrelated"
    wait_until(lambda: all(get_session_length(worker, session_id) for session_id in session_ids))
    assert [get_session_length(worker, session_id) for session_id in session_ids] == [1, 1, 1]
    assert read_metric(worker, "erased_total") == 3
    await copy_events(deployment)
    assert set(read_item_ids(deployment.store)) == {"live", *RETAINED_ITEM_IDS}


def test_worker_applies_erasure_after_store_restore(shared_worker, tmp_path):
    deployment, worker = shared_worker
    deployment.send_events({"session_id": f"of-{user_id}", "user_id": user_id, "item_id": "live"} for user_id in "ab")
    wait_until(lambda: get_session_length(worker, "of-a") and get_session_length(worker, "of-b"))
    shutil.copytree(deployment.store, tmp_path / "backup")
    deployment.run_command("forget", "a")
    wait_until(lambda: get_session_length(worker, "of-a") == 0)
    Path(deployment.store).rename(tmp_path / "replaced")
    (tmp_path / "backup").rename(deployment.store)
    deployment.run_command("forget", "b")
    wait_until(lambda: get_session_length(worker, "of-b") == 0)
    assert not {"a", "b"} & set(open_history(deployment.store).read_events()["user_id"])
