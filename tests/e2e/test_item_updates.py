"""Catalogue updates through the command line, HTTP and the client, against one worker process."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import jsonschema
import pytest

from nextpick.client import AsyncClient, Client, ItemChanges, RemovalLimitError
from tests.support.deployment import Deployment, wait_until
from tests.support.http_api import get_recommendations, request_json

MERCHANT_FEED = (
    "id\ttitle\tprice\tavailability\titem_group_id\n"
    "B-1\tClay mug, blue\t12.50 USD\tin stock\tB\n"
    "B-2\tClay mug, red\t24.00 USD\tout of stock\tB\n"
    "C-1\tTeapot\t39.90 USD\tin_stock\tC\n"
)
NO_CHANGES = {"added": 0, "updated": 0, "unchanged": 0, "withdrawn": 0, "skipped_ids": []}


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, save_releases, ascending_release):
    with Deployment(brokers, tmp_path_factory.mktemp("item_updates")) as deployment:
        save_releases(deployment.store, ascending_release)
        yield deployment


@pytest.fixture(scope="module")
def worker(deployment):
    return deployment.start_worker()


def request_item(worker, method, item_id, body=None):
    return request_json(worker, f"/v1/items/{item_id}", body, method)


def send_file(deployment, name, content, *flags, exit_code=0):
    (deployment.directory / name).write_text(content)
    return deployment.run_command("send", name, "--to=items", *flags, exit_code=exit_code)


def test_price_file_keeps_item_sold_out(deployment, worker):
    send_file(deployment, "feed.tsv", MERCHANT_FEED, "--map=item_id=id")
    result = send_file(deployment, "prices.csv", "item_id,price\nB-2,19.00\n")
    assert result.stdout == "Sent 1 items: 0 added, 1 updated, 0 unchanged, 0 withdrawn\n"
    _, item = request_item(worker, "GET", "B-2")
    assert (item["price"], item["available"], item["title"]) == (19, False, "Clay mug, red")


def test_snapshot_file_withdraws_only_within_limit(deployment, worker):
    deployment.send_items({"kept": {"title": "Mug"}, "dropped": {"title": "Pot"}})
    result = send_file(deployment, "all.csv", "item_id,price\nkept,5\n", "--snapshot", exit_code=1)
    assert "Nothing was written" in result.stderr and "--max-removed" in result.stderr
    send_file(deployment, "all.csv", "item_id,price\nkept,5\n", "--snapshot", "--replace", "--max-removed=100%")
    assert request_item(worker, "GET", "kept") == (200, {"item_id": "kept", "price": 5})
    assert request_item(worker, "GET", "dropped") == (404, {"error": "The item is withdrawn."})


def test_patch_keeps_text_and_vector(deployment, worker):
    item = {"item_id": "long", "text": "x" * 600, "vector": [0.5, 1.5]}
    deployment.send_items({"long": item})
    assert request_item(worker, "PATCH", "long", {"price": 3}) == (200, NO_CHANGES | {"updated": 1})
    assert request_item(worker, "GET", "long") == (200, item | {"price": 3})


def test_concurrent_patches_keep_all_fields(worker):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda name: request_item(worker, "PATCH", "busy", {name: 1}), "abcdefgh"))
    assert {status for status, _ in responses} == {200}
    assert request_item(worker, "GET", "busy")[1].keys() == {"item_id", *"abcdefgh"}


@pytest.mark.parametrize("item_id", ["gid://shop/Product/1", "a%2Fb {é}?", "/a/"])
def test_id_may_contain_reserved_characters(worker, item_id):
    request_item(worker, "PATCH", quote(item_id), {"price": 1})
    assert request_item(worker, "GET", quote(item_id, safe="")) == (200, {"item_id": item_id, "price": 1})


def test_deleted_item_leaves_lists_and_price_does_not_restore_it(worker):
    def is_recommended():
        return "item-2" in get_recommendations(worker, items="item-1")["items"]

    request_json(worker, "/v1/items", [{"item_id": "item-1"}, {"item_id": "item-2"}])
    wait_until(is_recommended)
    assert request_item(worker, "DELETE", "item-2") == (200, NO_CHANGES | {"withdrawn": 1})
    wait_until(lambda: not is_recommended())
    assert request_item(worker, "PATCH", "item-2", {"price": 1}) == (200, NO_CHANGES | {"skipped_ids": ["item-2"]})
    assert request_item(worker, "PATCH", "item-2", {"available": True}) == (200, NO_CHANGES | {"added": 1})
    wait_until(is_recommended)


@pytest.mark.parametrize(
    ("method", "path", "body", "expected_status"),
    [
        ("PATCH", "/refused", {"price": "cheap"}, 400),
        ("PATCH", "/refused", {"item_id": "other"}, 400),
        ("PATCH", "/refused", [], 400),
        ("DELETE", "/" + "x" * 1025, None, 400),
        ("POST", "", {"item_id": "refused"}, 400),
        ("POST", "", [{"item_id": "refused"}, {"price": 1}], 400),
        ("POST", "?snapshots=true", [{"item_id": "refused"}], 400),
        ("POST", "?snapshot=true&max_removed=nan", [{"item_id": "refused"}], 400),
        ("POST", "?snapshot=true", [{"item_id": "refused"}], 409),
        ("POST", "", [{"item_id": "refused"}] * 1001, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refused_request_writes_nothing(worker, method, path, body, expected_status):
    request_item(worker, "PATCH", "listed", {})
    assert request_json(worker, f"/v1/items{path}", body, method)[0] == expected_status
    assert request_item(worker, "GET", "refused")[0] == 404


def test_unreadable_record_is_reported(deployment, worker):
    deployment.send_items({"invalid": {"price": "N/A"}})
    status, response = request_item(worker, "GET", "invalid")
    assert status == 409 and "price" in response["error"]


def test_bulk_response_matches_openapi_schema(worker):
    _, document = request_json(worker, "/openapi.json")
    content = document["paths"]["/v1/items"]["post"]["responses"]["200"]["content"]["application/json"]
    _, changes = request_json(worker, "/v1/items?replace=true", [{"item_id": "bulk"}])
    jsonschema.validate(changes, document | content["schema"])
    assert changes == NO_CHANGES | {"added": 1}


def test_client_merges_unless_told_to_replace(deployment, worker):
    with Client(brokers=deployment.brokers, prefix=deployment.prefix) as client:
        assert client.send_items({"item_id": 7, "available": False, "brand": "x"}) == ItemChanges(added=1)
        assert client.send_items({"item_id": 7, "price": 2, "brand": None}) == ItemChanges(updated=1)
        assert request_item(worker, "GET", 7)[1] == {"item_id": "7", "available": False, "price": 2}
        client.send_items({"item_id": 7}, replace=True)
        assert request_item(worker, "GET", 7)[1] == {"item_id": "7"}


async def test_async_client_refuses_snapshot_past_limit(deployment):
    async with AsyncClient(brokers=deployment.brokers, prefix=deployment.prefix) as client:
        await client.send_items({"item_id": "first"}, {"item_id": "second"})
        with pytest.raises(RemovalLimitError):
            await client.send_items({"item_id": "first"}, snapshot=True)
        assert await client.withdraw_items("second") == ItemChanges(withdrawn=1)
