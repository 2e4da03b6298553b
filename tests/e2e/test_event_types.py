import json
from urllib.request import urlopen

import pytest

from tests.support.deployment import Deployment
from tests.support.releases import save_releases


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, ascending_release):
    with Deployment(brokers, tmp_path_factory.mktemp("event_types")) as deployment:
        save_releases(deployment.store, ascending_release)
        deployment.worker = deployment.start_worker()
        deployment.consumer = deployment.create_consumer()
        yield deployment


@pytest.mark.parametrize(
    ("event_type", "is_withheld"),
    [("view", False), ("impression", False), ("dislike", True), ("RemoveFromCart", True), ("transaction", True)],
)
def test_event_type_decides_whether_item_is_withheld(deployment, event_type, is_withheld):
    # The release ranks item-5 first after item-4.
    steps = ("item-5", "view"), ("item-5", event_type), ("item-4", "view")
    deployment.send_events({"session_id": event_type, "item_id": item, "event_type": name} for item, name in steps)
    record = deployment.read_recommendations(deployment.consumer, len(steps))[-1]
    with urlopen(f"{deployment.worker.url}/v1/recommendations?session_id={event_type}") as response:
        assert json.load(response)["items"] == record["items"]
    assert ("item-5" not in record["items"]) == is_withheld
