"""How a worker joins its consumer group: its environment, its timeout and its feeds. Runs on real Apache Kafka."""

from nextpick.utils.processes import find_free_port
from tests.support.deployment import Deployment, read_metric, wait_until


def test_faust_environment_variables_have_no_effect(brokers, tmp_path, monkeypatch):
    variables = {
        "APP_VERSION": "1.4.2",
        "BROKER_URL": f"kafka://127.0.0.1:{find_free_port()}",
        "CONSUMER_AUTO_OFFSET_RESET": "latest",
        "DJANGO_SETTINGS_MODULE": "shop.settings",
        "F_LOOP": "missing",
        "F_STRICT": "1",
        **dict.fromkeys(["WEB_PORT", "FAUST_WEB_PORT"], "tcp://127.0.0.1:80"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with Deployment(brokers, tmp_path) as deployment:
        worker = deployment.start_worker()
        deployment.send_events([{"session_id": "s", "item_id": "a"}])
        assert deployment.read_recommendations(deployment.create_consumer(), 1)[0]["session_length"] == 1
        assert "Django" not in worker.read_output()


def test_group_timeout_reaches_the_broker(deployment):
    # The broker's group.max.session.timeout.ms is 30 minutes. Faust's default request timeout is 90 s.
    worker = deployment.start_command("worker", "--group-timeout", "1h")
    assert worker.process.wait(60) == 1
    assert "Kafka refuses a group_timeout of 3600 s" in worker.read_output()


def test_rolling_change_of_feeds_drops_no_response(deployment):
    def check_all_events_are_answered(name):
        events = [
            {"session_id": f"s{n}", "user_id": f"u{n}", "item_id": "a", "event_id": f"{name}{n}"} for n in range(40)
        ]
        deployment.send_events(events)
        pending_ids = {event["event_id"] for event in events}
        while pending_ids:
            pending_ids -= {deployment.read_recommendations(consumer, 1)[0]["event_id"]}

    old_worker = deployment.start_worker()
    (deployment.directory / "nextpick.toml").write_text("[feeds.for_you]\n")
    new_worker = deployment.start_worker()
    consumer = deployment.create_consumer("recommendations.for_you")
    check_all_events_are_answered("mixed")
    old_worker.wait_for_output(
        "stands by with no partitions: its feeds [next] differ from the group's [for_you (by user), next]"
    )
    assert [read_metric(worker, "feeds_mismatch") for worker in (old_worker, new_worker)] == [1, 1]

    old_worker.process.terminate()
    assert old_worker.process.wait(60) == 0
    wait_until(lambda: read_metric(new_worker, "feeds_mismatch") == 0)
    check_all_events_are_answered("upgraded")
