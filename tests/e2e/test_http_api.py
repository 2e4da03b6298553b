"""Two workers on a real broker: the HTTP API, a second feed, rule reloading and the items topic."""

import json
import signal

import jsonschema
import pytest
from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import AdminClient

from nextpick.errors import UsageError
from nextpick.recommender import Recommender
from tests.support.deployment import LIBRDKAFKA_PARTITIONER, Deployment, read_metric, wait_until
from tests.support.http_api import get_recommendations, request_json
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata, get_taste

BASE_SETTINGS = "[feeds.for_you]\n"
SESSION_COUNT = 8


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, save_releases, ascending_release, for_you_release):
    with Deployment(brokers, tmp_path_factory.mktemp("http_api")) as deployment:
        save_releases(deployment.store, ascending_release)
        save_releases(deployment.store, for_you_release)
        (deployment.directory / "nextpick.toml").write_text(BASE_SETTINGS)
        deployment.run_command("topics")
        deployment.send_items({f"item-{number}": build_item_metadata(number) for number in range(ITEM_COUNT)})
        yield deployment


@pytest.fixture(scope="module")
def workers(deployment):
    """Two workers with two partitions each."""
    workers = [deployment.start_worker(wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_for_output("Worker ready")
    wait_until(lambda: all(worker.read_output().rpartition("partitions")[2].count(",") == 1 for worker in workers))
    return workers


@pytest.fixture(scope="module")
def streamed_records(deployment, workers):
    """The last record of each session `h<n>`, which has viewed the items n and n + 1."""
    events = [
        {"session_id": f"h{number}", "item_id": f"item-{number + step}", "event_id": f"h{number}-{step}"}
        for step in (0, 1)
        for number in range(SESSION_COUNT)
    ]
    return send_sequentially(deployment, "recommendations", events)[SESSION_COUNT:]


def send_sequentially(deployment, topic, events):
    """Return the record on `topic` for each event. Waiting for it before the next event fixes their order."""
    consumer, records = deployment.create_consumer(topic), []
    for event in events:
        deployment.send_events([event], LIBRDKAFKA_PARTITIONER)
        while (record := deployment.read_recommendations(consumer, 1)[0])["event_id"] != event["event_id"]:
            pass
        records.append(record)
    return records


def get_item_ids(worker, **parameters):
    return get_recommendations(worker, **parameters)["items"]


def test_every_worker_matches_streamed_record_and_requests_change_no_state(workers, streamed_records):
    for number, record in enumerate(streamed_records):
        session_id, last_item_id = record["session_id"], f"item-{number + 1}"
        for worker in workers:
            for last_event in {}, {"item_id": last_item_id}, {"item_id": last_item_id, "event_id": record["event_id"]}:
                response = get_recommendations(worker, session_id=session_id, **last_event)
                assert response.keys() == record.keys()
                assert (response["items"], response["session_length"]) == (record["items"], 2)
            response = get_recommendations(worker, session_id=session_id, item_id=last_item_id, event_id="later")
            assert response["session_length"] == 3
            response = get_recommendations(worker, session_id=session_id, item_id="item-40", count=3)
            assert (response["items"][0], len(response["items"]), response["session_length"]) == ("item-41", 3, 3)


def test_basket_with_rules_is_same_by_get_and_post(workers):
    basket, rules = ["item-11", "item-12"], {"where": {"price": {"min": 10}}, "at_most": {"brand": 2}}
    status, response = request_json(workers[0], "/v1/recommendations", {"items": basket, "rules": rules})
    assert (status, response["items"][0], len(response["items"])) == (200, "item-13", 6)
    assert get_item_ids(workers[1], items=basket, rules=json.dumps(rules)) == response["items"]


def test_response_matches_recommender(deployment, workers):
    assert get_item_ids(workers[0], item_id="item-7") == Recommender.load(deployment.store).recommend(["item-7"]).items


def test_recommender_rejects_other_feed(deployment):
    with pytest.raises(UsageError, match="has the feed next"):
        Recommender.load(deployment.store).recommend(["item-7"], feed="for_you")


def test_explained_response_has_titles_and_matches_openapi_schema(workers):
    response = get_recommendations(workers[0], item_id="item-7", explain="true")
    assert response["titles"][0] == build_item_metadata(8)["title"]
    assert response["why"][0][0]["title"] == build_item_metadata(7)["title"]
    _, document = request_json(workers[0], "/openapi.json")
    jsonschema.validate(response, {"$ref": "#/components/schemas/RecommendationResponse"} | document)


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_text"),
    [
        ("/v1/recommendations?count=0", None, 400, "count"),
        ("/v1/recommendations?sesion_id=s", None, 400, "sesion_id"),
        ("/v1/recommendations?feed=nope", None, 404, "for_you"),
        ("/v1/recommendations?rules=price<3", None, 400, "JSON"),
        ("/v1/recommendations", {"items": ["a"] * 201}, 400, "200"),
        ("/v1/events", [{"session_id": "s", "item_id": "a"}, {"item_id": "a"}], 400, "Event 2"),
        ("/v1/events", [{"session_id": "s", "item_id": "a"}] * 1001, 413, "1000"),
    ],
)
def test_invalid_request_is_rejected_with_cause(workers, path, body, expected_status, expected_text):
    status, response = request_json(workers[0], path, body)
    assert status == expected_status and expected_text in response["error"]


def test_cross_origin_post_is_forbidden(workers):
    event = {"session_id": "s", "item_id": "a"}
    status, _ = request_json(workers[0], "/v1/events", event, Origin="http://elsewhere.example")
    assert status == 403


def test_foreign_host_header_is_forbidden(workers):
    status, _ = request_json(workers[0], "/v1/recommendations", Host="elsewhere.example")
    assert status == 403


def test_events_without_item_are_skipped_and_counted(workers):
    events = [
        {"session_id": "searching", "event_type": "search"},
        {"session_id": "searching", "item_id": "item-1"},
        {"session_id": "searching", "item_id": "undefined"},
        {"session_id": "null", "item_id": "item-1"},
    ]
    assert request_json(workers[0], "/v1/events", events) == (202, {"accepted": 1, "skipped": 3})


def test_posted_events_reach_session_and_metrics(workers):
    events = [{"session_id": "posted", "item_id": item_id} for item_id in ("item-1", "unknown", "item-2")]
    assert request_json(workers[0], "/v1/events", events) == (202, {"accepted": 3})
    wait_until(lambda: get_recommendations(workers[1], session_id="posted")["session_length"] == 3)
    for name in 'unknown_items_total{feed="next"}', "latency_seconds_count", "batch_size_sum", "judged_clicks_total":
        wait_until(lambda name=name: sum(read_metric(worker, name) for worker in workers), description=name)


def test_metrics_report_provider_and_release_age(workers):
    assert read_metric(workers[0], 'execution_provider{provider="CPUExecutionProvider"}') == 1
    assert read_metric(workers[0], "release_age_seconds") > 0


def test_user_feed_follows_user_across_devices_and_workers(deployment, workers):
    events = [
        {"session_id": f"{device}{n}", "user_id": user_id, "item_id": item_id, "event_id": f"{n}{item_id}"}
        for n in range(4)
        for device, user_id, item_id in [
            ("phone", None, f"item-{10 * n}"),
            ("phone", f"u{n}", f"login{n}"),
            ("desktop", f"u{n}", f"home{n}"),
        ]
    ]
    for n, record in enumerate(send_sequentially(deployment, "recommendations.for_you", events)[2::3]):
        assert (record["feed"], record["session_id"], get_taste(record["items"][0])) == ("for_you", f"desktop{n}", n)
        for worker in workers:
            assert get_item_ids(worker, user_id=f"u{n}", feed="for_you") == record["items"]
            other_account = get_recommendations(worker, session_id=f"phone{n}", user_id="other", feed="for_you")
            assert other_account["model"] == "popular"


def test_rules_reload_from_settings_file_unless_invalid(deployment, workers):
    def get_prices():
        item_ids = (item_id for worker in workers for item_id in get_item_ids(worker, item_id="item-3"))
        return {int(item_id.removeprefix("item-")) for item_id in item_ids}

    settings_path = deployment.directory / "nextpick.toml"
    settings_path.write_text(BASE_SETTINGS + "[feeds.next]\nrules.where.price.min = 57")
    wait_until(lambda: get_prices() == {57, 58, 59})
    invalid_tables = "[feeds.next]\nrules.where.price.least = 1", "[feed.next]\nrules.pins = []"
    for error_count, table in enumerate(invalid_tables, 1):
        settings_path.write_text(BASE_SETTINGS + table)
        wait_until(lambda expected=error_count: workers[0].read_output().count("Keeping the rules") == expected)
        assert get_prices() == {57, 58, 59}
    settings_path.write_text(BASE_SETTINGS + "[feeds.next]\nrules.at_most = { brnad = 1, brand = 9 }")
    workers[0].wait_for_output("rules on brnad, which no item has")
    settings_path.write_text(BASE_SETTINGS)
    wait_until(lambda: all("item-4" in get_item_ids(worker, item_id="item-3") for worker in workers))
    # The `at_most` rule also allows item-4, but limits the length of a list.
    wait_until(lambda: all(len(get_item_ids(worker, item_id="item-3", count=50)) == 50 for worker in workers))


def test_catalogue_changes_reach_every_worker_and_withdrawal_survives_compaction(deployment, workers):
    def get_items_after(worker, number):
        """The release ranks item `number` + 1 first. The training data does not determine the other ranks."""
        return get_item_ids(worker, item_id=f"item-{number}", count=40)

    for worker in workers:
        assert [get_items_after(worker, number)[0] for number in (20, 21)] == ["item-21", "item-22"]
    deployment.send_items(
        {
            "item-21": build_item_metadata(21, available=False),
            "item-22": None,
            "new": {"item_id": "new", "title": build_item_metadata(20)["title"]},
            "invalid": {"price": "text"},
        }
    )
    for worker in workers:
        wait_until(lambda worker=worker: "new" in get_items_after(worker, 20))
        for number in 20, 21, 22:
            item_ids = set(get_items_after(worker, number))
            assert not {"item-21", "item-22"} & item_ids and len(item_ids) == 40
        assert get_items_after(worker, 22)[0] == "item-23"
    [dead_letter] = deployment.read_records(deployment.create_consumer("dead-letters"), 1)
    assert b"price" in dict(dead_letter.headers())["reason"]
    deployment.read_records(deployment.create_consumer("withdrawn"), 1)

    # Deleting all records removes the tombstone, as compaction eventually would.
    admin = AdminClient({"bootstrap.servers": deployment.brokers})
    deployment.configure_topic("items", {"cleanup.policy": "delete"})
    topic_end = TopicPartition(f"{deployment.prefix}.items", 0, OFFSET_END)
    wait_until(lambda: not next(iter(admin.delete_records([topic_end]).values())).exception())
    new_worker = deployment.start_worker()
    assert get_items_after(new_worker, 20)[0] == "item-21"
    assert "item-22" not in get_items_after(new_worker, 20) + get_items_after(new_worker, 21)
    deployment.send_items({"item-22": build_item_metadata(22)})
    wait_until(lambda: get_items_after(new_worker, 21)[0] == "item-22")
    new_worker.stop()


def test_unavailable_owner_causes_flagged_fallback(workers, streamed_records):
    running_worker, suspended_worker = workers

    def request_all_sessions():
        return [get_recommendations(running_worker, session_id=record["session_id"]) for record in streamed_records]

    wait_until(lambda: not any("fallback" in response for response in request_all_sessions()))
    suspended_worker.process.send_signal(signal.SIGSTOP)
    try:
        outcomes = {("fallback" in response, response["model"]) for response in request_all_sessions()}
    finally:
        suspended_worker.process.send_signal(signal.SIGCONT)
    assert outcomes == {(True, "popular"), (False, "gru+carnn")}
