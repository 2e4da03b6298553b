"""Monitors a feed's canary and applies the verdict. It runs concurrently with training, which never delays it."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.experiments.sequential_test import CanaryVerdict, WorkerEvidence, evaluate_canary
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import CanaryConfig, RolloutLog, RolloutState
from nextpick.storage.object_store import CorruptDataError
from nextpick.streams.ingest.feedback_consumer import FeedbackConsumer
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
IDLE_POLL_SECONDS = 2  # between reads of the rollout log while the feed has no canary
RETRY_SECONDS = 5


class CanaryObserver:
    """Collects the evidence on one canary, and tracks for how long the workers' state has been the same."""

    def __init__(self, feedback: FeedbackConsumer, feed_name: str, release_id: str, canary_number: int) -> None:
        self._feedback, self._feed_name, self._release_id = feedback, feed_name, release_id
        self.canary_key = release_id, canary_number
        self._start_time = self._change_time = time.monotonic()
        self._worker_state: tuple[bool, bool] | None = None

    def compute_verdict(self, config: CanaryConfig, live_release_id: str | None) -> CanaryVerdict | None:
        canary, control = OnlineMetrics(None, "canary"), OnlineMetrics(None, "control")
        # A verdict on incomplete metrics could promote a canary that the complete ones would roll back.
        if self._feedback.is_current:
            canary = self._feedback.get_variant_metrics(self._release_id, "canary", config.number)
            control = self._feedback.get_variant_metrics(live_release_id, "control", config.number)
        return evaluate_canary(config, canary, control, time.time(), self._collect_evidence())

    def _collect_evidence(self) -> WorkerEvidence:
        feedback, now = self._feedback, time.monotonic()
        canaries = feedback.get_loaded_canaries(self._feed_name) if feedback.is_current else []
        evidence = WorkerEvidence(len(canaries), canaries.count(self._release_id), feedback_error=feedback.last_error)
        # Until the consumer first reaches the end of the topic, a lack of heartbeats is no evidence.
        is_catching_up = not feedback.is_current and not feedback.last_error
        worker_state = bool(canaries), evidence.is_loaded
        if worker_state != self._worker_state or is_catching_up:
            self._worker_state, self._change_time = worker_state, now
        return evidence._replace(stable_seconds=now - self._change_time, observed_seconds=now - self._start_time)


class CanaryMonitor:
    def __init__(self, rollout_log: RolloutLog, feedback: FeedbackConsumer) -> None:
        self._rollout_log, self._feedback = rollout_log, feedback
        self._canary_detected = asyncio.Event()

    async def run(self) -> None:
        observer = None
        while True:
            self._canary_detected.clear()
            try:
                state = await run_in_thread(self._rollout_log.read_state)
                if (config := state.canary_config) and (release_id := state.canary):
                    if not observer or observer.canary_key != (release_id, config.number):
                        observer = CanaryObserver(self._feedback, self._rollout_log.feed, release_id, config.number)
                    if verdict := observer.compute_verdict(config, state.live):
                        apply_verdict = partial(self._apply_verdict, config, verdict)
                        await run_in_thread(partial(self._rollout_log.update_state, apply_verdict))
                        log.info("Release %s is %s: %s", release_id, verdict.state, verdict.reason)
                else:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._canary_detected.wait(), IDLE_POLL_SECONDS)
            except Exception as error:  # Training rounds wait for this task, so it must not end.
                log.error("Cannot monitor the canary: %s", error)
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(POLL_SECONDS)

    async def wait_for_canary_end(self) -> RolloutState:
        """Wait until the feed has no canary with a deadline. An operator's canary has none, and is not awaited."""
        while (
            config := (state := await run_in_thread(self._rollout_log.read_state)).canary_config
        ) and config.deadline:
            self._canary_detected.set()
            await asyncio.sleep(POLL_SECONDS)
        return state

    async def record_online_metrics(self) -> None:
        """Write each release's current online metrics to the rollout log."""
        await self._feedback.ready.wait()
        await run_in_thread(partial(self._rollout_log.update_state, self._merge_online_metrics))

    def _apply_verdict(self, config: CanaryConfig, verdict: CanaryVerdict, state: RolloutState) -> None:
        if state.canary_config != config or not (release_id := state.canary):
            return  # An operator or another trainer has changed the canary since the verdict.
        self._merge_online_metrics(state)
        if verdict.state != "live":
            state.set_release_state(release_id, verdict.state, verdict.reason)
            return
        try:
            # Its files may have been corrupted since the workers loaded it.
            load_release(self._rollout_log.store, self._rollout_log.feed, release_id)
            state.promote_release(release_id, verdict.reason)
        except CorruptDataError as error:
            state.set_release_state(release_id, "rolled_back", str(error))

    def _merge_online_metrics(self, state: RolloutState) -> None:
        for release_id, status in state.releases.items():
            status.metrics |= self._feedback.get_release_metrics(release_id)
