"""Markets, groups and rules from the items topic, through Kafka and HTTP. The release ranks item n + 1 first."""

import pytest

from tests.support.deployment import Deployment
from tests.support.http_api import get_recommendations, request_json
from tests.support.releases import save_releases

ITEMS = """item_id,group_id,brand,markets.de.available,markets.de.title
item-4,shirt,a,,
item-5,shoe,a,false,
item-30,shirt,b,,
new-size,shoe,b,,Schuh
"""


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, ascending_release):
    with Deployment(brokers, tmp_path_factory.mktemp("markets")) as deployment:
        save_releases(deployment.store, ascending_release)
        (deployment.directory / "items.csv").write_text(ITEMS)
        deployment.run_command("send", "items.csv", "--to=items")
        deployment.worker = deployment.start_worker()
        deployment.consumer = deployment.create_consumer()
        yield deployment


@pytest.mark.parametrize(("market", "expected"), [("DE", "new-size"), ("fr", "item-5")])
def test_stream_and_request_show_variant_of_market(deployment, market, expected):
    deployment.send_events([{"session_id": market, "item_id": "item-4", "context": {"market": market}}])
    [record] = deployment.read_recommendations(deployment.consumer, 1)
    assert get_recommendations(deployment.worker, session_id=market)["items"] == record["items"]
    assert record["items"][0] == expected and len(record["items"]) == 20
    assert {"item-4", "item-30", "item-5", "new-size"}.intersection(record["items"]) == {expected}


def test_explanation_has_title_of_market(deployment):
    assert get_recommendations(deployment.worker, item_id="item-4", market="de", explain=True)["titles"][0] == "Schuh"


def test_request_has_same_as_current(deployment):
    rules = '{"same_as_current": ["brand"]}'
    assert get_recommendations(deployment.worker, item_id="item-30", rules=rules)["items"] == ["new-size"]


def test_deeply_nested_any_of_is_rejected(deployment):
    where = {"brand": "a"}
    for _ in range(50):
        where = {"any_of": [where]}
    status, response = request_json(deployment.worker, "/v1/recommendations", {"rules": {"where": where}})
    assert status == 400 and "nested at most 3 levels" in str(response)
