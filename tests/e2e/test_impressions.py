"""Requests with a placement, from a worker's HTTP API through Kafka and the history to the report."""

import json
import random
import time
from collections import Counter

import pytest

from nextpick.client import Client
from nextpick.reporting.report import read_latest_report
from nextpick.storage.impressions import scan_impressions
from nextpick.storage.object_store import ObjectStore
from tests.support.deployment import Deployment, read_metric, wait_until
from tests.support.http_api import get_recommendations, request_json
from tests.support.synthetic_events import ITEM_COUNT

SETTINGS = """
[experiments.home_test]
placement = "home"
variants.control = { percent = 50, external = true }
variants.treatment = { percent = 50, feed = "next" }

[experiments.category_test]
placement = "category"
variants.control = { percent = 100, external = true }
variants.treatment = { percent = 0, feed = "next" }
"""
USER_COUNT = 60


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, save_releases, ascending_release):
    with Deployment(brokers, tmp_path_factory.mktemp("impressions")) as deployment:
        save_releases(deployment.store, ascending_release)
        (deployment.directory / "nextpick.toml").write_text(SETTINGS)
        yield deployment


@pytest.fixture(scope="module")
def workers(deployment):
    """The last one is running."""
    return [deployment.start_worker()]


def read_impressions(deployment, consumer, count):
    return [json.loads(record.value()) for record in deployment.read_records(consumer, count)]


def test_only_request_with_placement_is_logged(deployment, workers):
    consumer = deployment.create_consumer("impressions")
    get_recommendations(workers[-1], session_id="s", item_id="item-1")
    assert request_json(workers[-1], "/v1/recommendations?placement=product&feed=unknown")[0] == 404
    response = get_recommendations(workers[-1], session_id="s", item_id="item-1", placement="product", market="DE")
    [impression] = read_impressions(deployment, consumer, 1)
    assert impression.pop("timestamp") == pytest.approx(time.time(), abs=600)
    assert impression == {name: response[name] for name in ("items", "session_id", "feed", "release")} | {
        "recommendation_id": response["id"],
        "placement": "product",
        "market": "de",
    }
    assert ("experiment" in response, read_metric(workers[-1], "impressions_total")) == (False, 1)


def test_rank_follows_changed_experiment_without_restart(deployment, workers):
    def rank_items():
        request = {"user_id": "ranker", "item_id": "item-1", "placement": "category"}
        response = request_json(workers[-1], "/v1/rank", request | {"candidates": ["item-30", "item-2", "item-30"]})[1]
        return response["experiment"], response["variant"], response["items"]

    assert rank_items() == ("category_test", "control", ["item-30", "item-2"])
    swapped_settings = SETTINGS.replace("= 0, feed", "= 100, feed").replace("= 100, external", "= 0, external")
    (deployment.directory / "nextpick.toml").write_text(swapped_settings)
    wait_until(lambda: rank_items() == ("category_test", "treatment", ["item-2", "item-30"]), interval_seconds=0.2)


def test_invalid_report_rejects_whole_request(workers):
    impression = {"recommendation_id": "rejected", "placement": "email"}
    status, response = request_json(workers[-1], "/v1/impressions", [impression, {"placement": "email"}])
    assert (status, response["error"].partition(",")[0]) == (400, "Impression 2 is invalid")


def test_report_equals_plain_count_after_crashes(deployment, workers):
    random_source, variants, events = random.Random(0), {}, []
    placement, spending = Counter(), {"control": Counter(), "treatment": Counter()}

    def visit_home_page(user_id):
        response = get_recommendations(workers[-1], user_id=user_id, item_id="item-1", placement="home")
        variant = variants.setdefault(user_id, response["variant"])
        assert (response["variant"], bool(response["items"])) == (variant, variant == "treatment")
        placement["impression_count"] += 1
        event = {"user_id": user_id, "item_id": next(iter(response["items"]), "item-5"), "timestamp": time.time()}
        if is_clicked := random_source.random() < 0.5:
            events.append(event | {"recommendation_id": response["id"]})
            placement["click_count"] += 1
        # Each user has one chance to buy, so that no earlier click competes for the order.
        if user_id not in buyer_ids and random_source.random() < 0.5:
            value = random_source.randrange(1, 100)
            line = event | {"order_id": user_id, "item_id": f"sibling of {event['item_id']}"}
            events.append(line | {"event_type": "purchase", "value": value})
            if random_source.random() < 0.3:
                events.append(line | {"event_type": "refund", "value": -0.5})
                value -= 0.5
            for totals in [spending[variant], placement][: 1 + is_clicked]:
                totals.update(order_count=1, revenue=value)
        buyer_ids.add(user_id)

    buyer_ids, user_ids = set(), [f"user-{index}" for index in range(USER_COUNT)]
    item_ids = [f"item-{index}" for index in range(ITEM_COUNT)]
    deployment.send_items(
        {
            prefix + item_id: {"group_id": item_id, "available": not prefix}
            for item_id in item_ids
            for prefix in ("", "sibling of ")
        }
    )
    trainer = deployment.start_command("train", "--every", "1s")
    for user_id in user_ids:
        visit_home_page(user_id)
    workers[-1].process.kill()  # Its newest impressions are still in the spool.
    deployment.send_events(events[::2])
    workers.append(deployment.start_worker(wait=False))
    store = ObjectStore(deployment.store)
    wait_until(lambda: (saved := read_latest_report(store)) and saved.placements, 120, description="a saved report")
    trainer.process.kill()
    workers[-1].wait_for_output("Worker ready")
    for user_id in user_ids:
        visit_home_page(user_id)
    reported = {"recommendation_id": "from a topic", "placement": "email", "user_id": "reader", "items": ["item-1"]}
    assert request_json(workers[-1], "/v1/impressions", [reported, reported]) == (202, {"accepted": 2})
    with Client(brokers=deployment.brokers, prefix=deployment.prefix) as client:
        client.send_impressions(reported, reported | {"recommendation_id": "another"})
    visit_home_page(user_ids[0])
    workers[-1].process.kill()  # No worker remains, so the report recovers this spool.
    deployment.send_events(reversed(events))  # The earlier events are now duplicates, and the others are late.

    report = json.loads(deployment.run_command("report", "--json", "--html", "report.html").stdout)
    assert {name: report["placements"]["home"][name] for name in placement} == placement
    assert report["placements"]["email"]["impression_count"] == 2
    for variant, unit_count in Counter(variants.values()).items():
        actual = report["experiments"]["home_test"]["variants"][variant]
        expected = {"unit_count": unit_count, **spending[variant]}
        assert {name: actual[name] for name in ("unit_count", "order_count", "revenue")} == expected
    assert "home_test" in (deployment.directory / "report.html").read_text()


def test_forget_erases_user_who_has_only_impressions(deployment, workers):
    with Client(brokers=deployment.brokers, prefix=deployment.prefix) as client:
        client.send_impressions({"recommendation_id": "forgotten", "placement": "sidebar", "user_id": "erased"})
    assert "1 impressions" in deployment.run_command("forget", "erased").stdout
    assert "erased" not in scan_impressions(ObjectStore(deployment.store)).collect()["user_id"]
