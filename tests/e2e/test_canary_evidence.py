"""The trainer promotes a low-traffic canary only on evidence from real workers, read through Kafka."""

import asyncio
import time
from copy import copy

import pytest

from nextpick.config.settings import Settings
from nextpick.experiments import sequential_test
from nextpick.releases.artifacts import ArtifactBundle, Release
from nextpick.streams.ingest import feedback_consumer
from nextpick.training.canary_monitor import CanaryMonitor


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(sequential_test, "NO_WORKER_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(sequential_test, "WORKER_TIMEOUT_SECONDS", 1)


@pytest.fixture
def run_canary(deployment, save_releases, ascending_release):
    async def run_canary(release, with_worker=False):
        """Start a canary of `release` with a deadline in one second, and return its status once it has ended."""
        rollout_log, release_id = save_releases(deployment.store, ascending_release, release), release.manifest.id
        if with_worker:
            deployment.start_worker()
        feedback = feedback_consumer.FeedbackConsumer(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
        monitor = CanaryMonitor(rollout_log, feedback)
        tasks = [asyncio.create_task(feedback.run()), asyncio.create_task(monitor.run())]
        try:
            async with asyncio.timeout(120):
                while with_worker and not feedback.get_loaded_canaries("next"):
                    await asyncio.sleep(0.1)
                rollout_log.update_state(lambda state: state.start_canary(release_id, 10, time.time() + 1))
                return (await monitor.wait_for_canary_end()).releases[release_id]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    return run_canary


async def test_canary_is_not_promoted_when_feedback_is_unreadable(run_canary, descending_release, monkeypatch):
    async def deny_access(*arguments):
        raise PermissionError("topic authorization failed")

    monkeypatch.setattr(feedback_consumer, "list_partitions", deny_access)
    status = await run_canary(descending_release)
    assert status.state == "stored"
    assert "topic authorization failed" in status.reason


async def test_canary_is_not_promoted_without_workers(deployment, run_canary, descending_release):
    deployment.run_command("topics")
    status = await run_canary(descending_release)
    assert status.state == "stored"
    assert "no worker of this feed sent a heartbeat" in status.reason


async def test_canary_that_the_worker_cannot_load_is_rolled_back(run_canary, descending_release):
    # Its checksums are valid, so only a worker can detect that it does not load.
    files = ArtifactBundle(descending_release.files | {"gru/step.onnx": b"not a graph"})
    status = await run_canary(Release(copy(descending_release.manifest), files), with_worker=True)
    assert (status.state, status.reason) == ("rolled_back", "1 of 1 workers did not load it in canary_time")


async def test_canary_that_an_idle_worker_has_loaded_is_promoted(run_canary, descending_release, monkeypatch):
    monkeypatch.setattr(sequential_test, "WORKER_TIMEOUT_SECONDS", 60)  # The worker may be slow to load it.
    monkeypatch.setattr(sequential_test, "TRAFFIC_ESTIMATION_SECONDS", 1)
    status = await run_canary(descending_release, with_worker=True)
    assert status.state == "live"
    assert "too little traffic" in status.reason
