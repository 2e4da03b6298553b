"""How a worker follows the store and the settings file: request counts, restores and partial saves."""

import asyncio
from contextlib import asynccontextmanager
from typing import NamedTuple

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.runtime import CPU
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.tasks import store_poller
from nextpick.streams.worker.tasks.rules_watcher import reload_rules
from nextpick.streams.worker.tasks.store_follower import StoreFollower
from tests.support.s3_mock import run_mock_s3


class WorkerState(NamedTuple):
    router: FeedRouter  # of the default feed
    erasures: ErasureLog
    follower: StoreFollower
    metrics: WorkerMetrics


@pytest.fixture
def mock_s3():
    with run_mock_s3() as server:
        yield server


@asynccontextmanager
async def run_background_tasks(store_url, feed_count=1):
    """Run the tasks that follow the store and the settings file, and yield the state that they update."""
    feeds = {f"feed{index}": Feed(models=["gru"]) for index in range(1, feed_count)}
    settings, store, metrics = Settings(store=store_url, feeds=feeds), ObjectStore(store_url), WorkerMetrics()
    routers = {name: FeedRouter(name, settings, Catalogue(), OnlineCounts()) for name in settings.get_served_feeds()}
    erasures = ErasureLog(store)
    follower = StoreFollower(settings, store, erasures, routers.values(), CPU, metrics)
    follower.load_initial_state()
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(coroutine) for coroutine in (*follower.create_coroutines(), reload_rules(routers))]
        yield WorkerState(routers["next"], erasures, follower, metrics)
        for task in tasks:
            task.cancel()


async def wait_for_condition(condition, timeout_seconds=20):
    async with asyncio.timeout(timeout_seconds):
        while not condition():
            await asyncio.sleep(0.02)


async def wait_for_live_release(worker, release):
    await wait_for_condition(lambda: worker.router.releases.live.id == release.manifest.id)


def promote_release(store_url, release_id):
    RolloutLog(ObjectStore(store_url), "next").update_state(lambda state: state.promote_release(release_id, "test"))


def register_release_ids(rollout_log, release_ids):
    """Add a log entry for each of `release_ids`, which have no files."""
    for name in release_ids:
        rollout_log.update_state(lambda state, name=name: state.releases.update({name: ReleaseStatus("stored", "")}))


async def test_idle_worker_with_many_feeds_makes_few_get_requests(mock_s3, save_releases, descending_release):
    save_releases(mock_s3.store_url, descending_release)
    async with run_background_tasks(mock_s3.store_url, feed_count=8):
        await asyncio.sleep(1.5)  # The first poll reads every log.
        mock_s3.requests.clear()
        await asyncio.sleep(2)
        operations = [operation for operation, _ in mock_s3.requests]
    assert set(operations) == {"GET"}
    assert len(operations) <= 10


async def test_change_token_propagates_promotion_and_erasure(
    mock_s3, save_releases, ascending_release, descending_release, monkeypatch
):
    monkeypatch.setattr(store_poller, "PERIODIC_CHECK_SECONDS", 3600)
    save_releases(mock_s3.store_url, ascending_release, descending_release)
    async with run_background_tasks(mock_s3.store_url) as worker:
        await asyncio.sleep(1)
        promote_release(mock_s3.store_url, descending_release.manifest.id)
        await wait_for_live_release(worker, descending_release)
        ErasureLog(ObjectStore(mock_s3.store_url)).add_erasure(["user"])
        await wait_for_condition(lambda: worker.erasures.get_cutoff("user") > 0)


async def test_periodic_check_finds_entry_written_without_change_token(
    mock_s3, save_releases, ascending_release, descending_release, monkeypatch
):
    monkeypatch.setattr(store_poller, "PERIODIC_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(ObjectStore, "update_change_token", lambda store: None)
    save_releases(mock_s3.store_url, ascending_release, descending_release)
    async with run_background_tasks(mock_s3.store_url, feed_count=2) as worker:
        await asyncio.sleep(1)
        promote_release(mock_s3.store_url, descending_release.manifest.id)
        await wait_for_live_release(worker, descending_release)


async def test_worker_follows_promotion_after_store_restore(
    mock_s3, save_releases, ascending_release, descending_release
):
    rollout_log = save_releases(mock_s3.store_url, ascending_release, descending_release)
    backup = mock_s3.objects.copy()
    register_release_ids(rollout_log, "abc")
    async with run_background_tasks(mock_s3.store_url) as worker:
        mock_s3.objects = backup
        promote_release(mock_s3.store_url, descending_release.manifest.id)
        await wait_for_live_release(worker, descending_release)


async def test_release_that_fails_to_load_is_not_counted_as_swap(tmp_path, save_releases, descending_release):
    register_release_ids(save_releases(str(tmp_path), descending_release), ["missing"])
    async with run_background_tasks(str(tmp_path)) as worker:
        promote_release(str(tmp_path), "missing")
        await wait_for_condition(lambda: not worker.follower.is_up_to_date())
    assert worker.metrics.registry.get_sample_value("nextpick_release_swaps_total") == 1


async def test_blank_settings_file_keeps_live_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (settings_path := tmp_path / "nextpick.toml").write_text('[feeds.next]\nrules.pins = ["a"]\n')
    async with run_background_tasks(str(tmp_path / "store")) as worker:
        await wait_for_condition(lambda: worker.router.feed.rules.pins == ("a",))
        settings_path.write_text("\n")
        await asyncio.sleep(1)
        assert worker.router.feed.rules.pins == ("a",)
