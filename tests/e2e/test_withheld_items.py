"""A purchase is withheld from its user by every worker, after a crash too, until the user is erased."""

import json
import time

from nextpick.streams.kafka.topics import compute_partition
from tests.support.deployment import wait_until
from tests.support.event_history import write_event_file
from tests.support.http_api import get_recommendations

PARTITION_COUNT = 4


def get_first_item(worker, user_id):
    """Return the first recommendation after item-3, which is item-4 unless that is withheld."""
    return get_recommendations(worker, session_id="new", user_id=user_id, item_id="item-3")["items"][0]


def test_purchase_is_withheld_by_every_worker_and_after_crash(deployment, ascending_release, save_releases):
    save_releases(deployment.store, ascending_release)
    workers = [deployment.start_worker(), deployment.start_worker()]
    consumer = deployment.create_consumer()
    deployment.send_events([{"session_id": "laptop", "user_id": "u", "item_id": "item-4", "event_type": "purchase"}])
    deployment.read_recommendations(consumer, 1)
    wait_until(lambda: all(get_first_item(worker, "u") != "item-4" for worker in workers), timeout_seconds=2)
    session_ids = {compute_partition(f"s{number}", PARTITION_COUNT): f"s{number}" for number in range(100)}.values()
    deployment.send_events({"session_id": each, "user_id": "u", "item_id": "item-3"} for each in session_ids)
    assert not any("item-4" in each["items"] for each in deployment.read_recommendations(consumer, PARTITION_COUNT))
    workers[0].stop()
    workers[1].process.kill()
    worker = deployment.start_worker()
    assert [get_first_item(worker, user_id) == "item-4" for user_id in ("u", "other")] == [False, True]


def test_forget_erases_streamed_and_imported_purchases(deployment, ascending_release, save_releases):
    save_releases(deployment.store, ascending_release)
    purchase = {"item_id": "item-4", "event_type": "purchase", "timestamp": int(time.time()) - 86400}
    file = write_event_file(deployment.directory / "orders.csv", [purchase | {"user_id": "imported"}])
    deployment.run_command("import", file.path)
    worker, user_ids = deployment.start_worker(), ("streamed", "imported")
    consumer = deployment.create_consumer("withheld")
    deployment.send_events([purchase | {"user_id": "streamed"}])
    [record] = deployment.read_records(consumer, 1)
    assert "item-4" not in [get_first_item(worker, user_id) for user_id in user_ids]
    deployment.run_command("forget", *user_ids)
    [tombstone] = deployment.read_records(consumer, 1)
    assert (tombstone.key(), tombstone.value()) == (record.key(), None)
    assert [get_first_item(worker, user_id) for user_id in user_ids] == ["item-4", "item-4"]


def test_backlog_is_answered_after_earlier_purchases_on_other_partitions(deployment, ascending_release, save_releases):
    save_releases(deployment.store, ascending_release)
    deployment.run_command("topics")
    session_ids = {compute_partition(f"s{number}", PARTITION_COUNT): f"s{number}" for number in range(100)}
    padding_count, start_ms = 6500, int(time.time() - 60) * 1000  # more than a fetch precedes each purchase
    producer, topic = deployment.create_producer(), f"{deployment.prefix}.events"
    for partition in 0, 1:  # the other partitions are idle
        padding = {"session_id": session_ids[partition], "item_id": "item-1", "event_id": "duplicate"}
        purchase = padding | {"user_id": f"u{partition}", "item_id": "item-4", "event_type": "purchase"}
        view = {"session_id": session_ids[partition], "user_id": f"u{1 - partition}", "item_id": "item-3"}
        for index, event in enumerate([*[padding] * padding_count, purchase, view]):
            producer.produce(topic, json.dumps(event), partition=partition, timestamp=start_ms + index)
    assert producer.flush(60) == 0
    deployment.start_worker()
    responses = deployment.read_recommendations(deployment.create_consumer(), 6)
    assert not any("item-4" in each["items"] for each in responses if each["event_id"] is None)
