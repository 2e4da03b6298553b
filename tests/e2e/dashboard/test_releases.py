"""The list of releases and the rollout log."""

from pathlib import Path

from playwright.sync_api import expect

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.experiments.sequential_test import WorkerEvidence, evaluate_canary
from nextpick.releases.rollouts import CanaryConfig, ReleaseStatus, RolloutLog
from nextpick.sessions.session import FeedState
from nextpick.storage.object_store import ObjectStore


def test_releases_remain_visible_while_store_is_unavailable(page, deployment, ascending_release):
    expect(page.locator("#releases code")).to_have_text([ascending_release.manifest.id])
    expect(page.locator("#rollout-log p")).to_have_text(["first release", "just trained"])
    moved_store = Path(deployment.store).rename(f"{deployment.store}-moved")
    try:
        expect(page.locator("#store-error")).to_contain_text("The store cannot be read")
        expect(page.locator("#releases .badge")).to_have_text("live")
        expect(page.locator("#status")).to_have_text("Serving")
    finally:
        moved_store.rename(deployment.store)
    expect(page.locator("#store-error")).to_be_hidden()


def build_online_metrics(hit_count):
    metrics = OnlineMetrics("release", "canary")
    for index in range(60):
        metrics.record_case(FeedState(), rank=int(index < hit_count))
    return metrics


def test_oldest_of_six_releases_is_in_view_once_promoted(page, deployment, ascending_release):
    config, workers = CanaryConfig(1, 50, start_time=0, deadline=60), WorkerEvidence(1, 1, stable_seconds=60)
    verdict = evaluate_canary(config, build_online_metrics(40), build_online_metrics(6), 60, workers)
    oldest_id, newer_ids = ascending_release.manifest.id, [f"newer-{number}" for number in range(5)]

    def promote_newest_then_oldest(state):
        for release_id in newer_ids:
            state.releases[release_id] = ReleaseStatus("stored", verdict.reason, {"recall@20": 0.5})
        state.promote_release(newer_ids[-1], verdict.reason)
        state.promote_release(oldest_id, "promoted by an operator")

    RolloutLog(ObjectStore(deployment.store), "next").update_state(promote_newest_then_oldest)
    expect(page.locator("#releases code")).to_have_text([oldest_id, *reversed(newer_ids)])
    page.locator("#releases").scroll_into_view_if_needed()
    expect(page.locator("#releases .badge", has_text="live")).to_be_in_viewport()
    oldest_stored_row = page.locator("#releases li").last
    expect(oldest_stored_row).to_contain_text("Offline, on its own test set: recall@20 0.5")
    expect(oldest_stored_row).to_contain_text(
        "significantly better than the live release: hit rate 0.667 against 0.100"
    )
