"""Two workers with default settings: rank, paging, the home page and batch lists, through the Python API."""

import polars as pl
import pytest

from nextpick.client import AsyncClient, Client
from nextpick.errors import UsageError
from nextpick.recommender import Recommender
from tests.support.deployment import Deployment, wait_until
from tests.support.http_api import get_recommendations, request_json
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata

NEW_ITEM_COUNT = 10


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, save_releases, ascending_release):
    with Deployment(brokers, tmp_path_factory.mktemp("pages")) as deployment:
        save_releases(deployment.store, ascending_release)
        deployment.run_command("topics")
        items = [build_item_metadata(number) for number in range(ITEM_COUNT)]
        items += [build_item_metadata(number, item_id=f"new-{number}") for number in range(NEW_ITEM_COUNT)]
        deployment.send_items({item["item_id"]: item for item in items})
        yield deployment


@pytest.fixture(scope="module")
def workers(deployment):
    """Two workers with two partitions each."""
    workers = [deployment.start_worker("--explore", 0.3, "--seed", seed, wait=False) for seed in range(2)]
    for worker in workers:
        worker.wait_for_output("Worker ready")
    wait_until(lambda: all(worker.read_output().rpartition("partitions")[2].count(",") == 1 for worker in workers))
    return workers


def test_client_ranks_candidates(workers):
    with Client(url=workers[0].url) as client:
        response = client.rank(["x", "item-30", "new-1", "item-8", 5], item_id="item-7")
    assert (response.items[0], set(response.items[1:3]), response.items[3:]) == (
        "item-8",
        {"item-30", "new-1"},
        ["x", "5"],
    )


async def test_async_client_recommends_and_reports_a_rejected_request(workers):
    async with AsyncClient(url=workers[0].url) as client:
        assert (await client.recommend(items=["item-7"], exclude_items=["item-8"])).items[0] != "item-8"
        with pytest.raises(UsageError, match="There is no feed"):
            await client.rank([], feed="missing")


@pytest.mark.parametrize("body", [{}, {"candidates": list(range(1001))}, {"candidates": "item-1"}])
def test_invalid_candidates_are_rejected(workers, body):
    status, response = request_json(workers[0], "/v1/rank", body)
    assert (status, "candidates" in response["error"]) == (400, True)


def test_pages_from_alternating_workers_hold_every_item_once(workers):
    item_ids = []
    for page in range(10):
        parameters = {"session_id": "paged", "item_id": "item-3", "count": 7, "offset": 7 * page}
        item_ids += get_recommendations(workers[page % 2], **parameters)["items"]
    assert len(item_ids) == len(set(item_ids)) == ITEM_COUNT + NEW_ITEM_COUNT - 1


def test_home_page_is_personal_on_every_worker_until_the_user_is_erased(deployment, workers):
    deployment.send_events([{"session_id": "old", "user_id": "u", "item_id": f"item-{number}"} for number in (30, 31)])

    def list_first_pages():
        return [get_recommendations(worker, user_id="u", session_id="new", offset=0) for worker in workers]

    wait_until(lambda: all(page["items"][0] == "item-32" for page in list_first_pages()))
    deployment.run_command("forget", "u")
    wait_until(lambda: all(page["model"] == "popular" for page in list_first_pages()))


def test_batch_lists_follow_kafka_with_no_worker(brokers, tmp_path, save_releases, ascending_release):
    with Deployment(brokers, tmp_path) as deployment:
        save_releases(deployment.store, ascending_release)
        deployment.run_command("topics")
        deployment.send_items({"item-8": {"item_id": "item-8", "available": False}, "item-9": None})
        events = [{"item_id": "item-10", "event_type": "purchase"}, {"item_id": "item-7"}]
        deployment.send_events([event | {"session_id": "s", "user_id": "buyer"} for event in events])
        deployment.run_command("recommend", "--all-users", "--count", ITEM_COUNT, "--output", "lists.jsonl")
        [(user_id, item_ids, _)] = pl.read_ndjson(deployment.directory / "lists.jsonl").rows()
        recommender = Recommender.load(deployment.store, brokers=brokers, prefix=deployment.prefix)
        response = recommender.recommend(["item-7"], user_id="buyer", count=ITEM_COUNT)
    expected = {f"item-{number}" for number in range(ITEM_COUNT)} - {"item-7", "item-8", "item-9", "item-10"}
    assert (user_id, set(item_ids), set(response.items)) == ("buyer", expected, expected)
