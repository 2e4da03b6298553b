"""Starts a broker, a trainer and a worker, sends traffic through them, and stops them."""

import asyncio
import os
import re
import tempfile
import time
from contextlib import ExitStack, aclosing, suppress
from itertools import takewhile
from pathlib import Path

import msgspec
from aiokafka import AIOKafkaConsumer

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.data.event_files import EVENT_FRAME_SCHEMA, EventFile
from nextpick.demo.display import Display
from nextpick.demo.local_broker import fetch_jars, run_local_broker
from nextpick.demo.metrics import DemoMetrics
from nextpick.demo.storefront import CART_FEED, SHOP_CONFIG
from nextpick.demo.traffic import ReplayedTraffic, SimulatedTraffic
from nextpick.errors import NextpickError
from nextpick.records.events import Recommendation
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.feedback_consumer import FeedbackRecord
from nextpick.streams.kafka.consumers import follow_topics, open_recommendations
from nextpick.streams.kafka.sending import send_events, send_metadata
from nextpick.streams.kafka.topics import Topics
from nextpick.utils.processes import NEXTPICK_COMMAND, ChildProcess, find_free_port, run_child_process

INHERITED_SETTINGS = "count", "exclude", "device", "seed", "session_timeout"
TRAINER_OPTIONS = "--every", "2s", "--train-window", "forever", "--canary-percent", "50", "--canary-time", "10s"
RESPONSE_TIMEOUT_SECONDS, REFRESH_INTERVAL_SECONDS = 10, 0.5
DASHBOARD_TIMEOUT_SECONDS = 180  # for which a click on the dashboard keeps the demo open
IDLE_RATE = 50  # events per second, during that time

_decode_recommendation = msgspec.json.Decoder(Recommendation).decode


def run_demo(settings: Settings, file: EventFile | None, duration_seconds: float) -> None:
    """Run the demo on the events of `file`, or on a simulated shop."""
    timing = settings.session_timeout, duration_seconds
    traffic = ReplayedTraffic(file, *timing) if file else SimulatedTraffic(settings.seed, *timing)
    (display := Display(f"nextpick on {traffic.name}")).print_title()
    fetch_jars(settings.maven_url)
    with tempfile.TemporaryDirectory(prefix="nextpick-demo-") as directory, ExitStack() as stack:
        demo = _Demo(settings, traffic, display, Path(directory), stack)
        demo.start_broker(settings.maven_url)
        if isinstance(traffic, SimulatedTraffic):
            demo.prepare_shop(traffic)
        demo.start_trainer()
        worker = demo.start_worker()
        with suppress(KeyboardInterrupt):
            demo.run_traffic(worker)
        if isinstance(traffic, SimulatedTraffic):
            display.print_report(demo.run_command("report"))


class _Demo:
    """It has its own Kafka and store in `directory`, whatever `settings` point at. `stack` stops its processes."""

    def __init__(
        self,
        settings: Settings,
        traffic: SimulatedTraffic | ReplayedTraffic,
        display: Display,
        directory: Path,
        stack: ExitStack,
    ) -> None:
        self._traffic, self._display, self._directory, self._stack = traffic, display, directory, stack
        self._port, inherited = find_free_port(), {name: getattr(settings, name) for name in INHERITED_SETTINGS}
        self._settings = Settings(brokers=f"127.0.0.1:{self._port}", store=str(directory / "store"), **inherited)
        self._rollout_log = RolloutLog(ObjectStore(self._settings.store), DEFAULT_FEED)
        self._metrics = DemoMetrics(self._settings.count)
        self._processes: list[ChildProcess] = []
        self._worker_address = ""

    def start_broker(self, maven_url: str) -> None:
        with self._display.show_step("Starting Apache Kafka"):
            broker = run_local_broker(self._port, self._directory / "kafka", maven_url, stop_timeout_seconds=0)
            self._processes.append(self._stack.enter_context(broker))

    def prepare_shop(self, traffic: SimulatedTraffic) -> None:
        """Configure the experiment, and train the cart's feed once. Only the default feed is retrained."""
        (self._directory / "nextpick.toml").write_text(SHOP_CONFIG)
        with self._display.show_step(f"Training {CART_FEED} on past orders"):
            traffic.write_past_orders(path := self._directory / "orders.csv")
            self.run_command("train", "--events", str(path), "--models", CART_FEED)

    def start_trainer(self) -> None:
        """Start periodic training, and wait for its first release."""
        sessions = self._traffic.training_sessions
        History(self._rollout_log.store).commit_events(sessions.select(EVENT_FRAME_SCHEMA.names()))
        with self._display.show_step(f"Training gru and carnn on {sessions.height:,} past clicks"):
            trainer = self._start_command("trainer", "train", "--models", DEFAULT_FEED, *TRAINER_OPTIONS)
            while not (rollout := self._rollout_log.read_state()).releases:
                trainer.check_alive()
                if re.search(f"Feed {DEFAULT_FEED} (failed|is left out)", trainer.read_output()):
                    raise NextpickError(trainer.read_output())
                time.sleep(0.2)
            if not rollout.live:
                raise NextpickError(f"No model could be trained on this log.\n{trainer.read_output()}")
            os.setpriority(os.PRIO_PROCESS, trainer.process.pid, 19)  # serving has priority on a small machine

    def start_worker(self) -> ChildProcess:
        with self._display.show_step("Starting a worker"):
            if self._traffic.item_metadata:
                asyncio.run(send_metadata(self._traffic.item_metadata, "item", self._settings))
            self._worker_address = address = f"127.0.0.1:{find_free_port()}"
            (worker := self._start_command("worker", "worker", "--http", address)).wait_for_output("Worker ready")
        self._display.print_dashboard_url(f"http://{address}/")
        return worker

    def run_traffic(self, worker: ChildProcess) -> None:
        try:
            asyncio.run(self._send_measured_traffic())
            self._metrics.end_time = time.monotonic()
            if self._is_dashboard_in_use() and not self._metrics.pending_events:
                asyncio.run(self._send_idle_traffic())
        finally:
            self._display.print_summary(self._metrics)
        if pending_count := len(self._metrics.pending_events):
            raise NextpickError(f"{pending_count} events were not answered.\n{worker.read_output()[-3000:]}")

    def run_command(self, *arguments: str) -> str:
        """Run `nextpick ARGUMENTS` to completion, and return its output."""
        command = self._start_command(f"{arguments[0]} command", *arguments)
        if command.process.wait():
            command.check_alive()  # which raises with the exit code and the output
        self._processes.remove(command)
        return command.read_output()

    def _start_command(self, name: str, *arguments: str) -> ChildProcess:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("NEXTPICK_")}
        for key in "brokers", "store", *INHERITED_SETTINGS:
            environment[f"NEXTPICK_{key.upper()}"] = str(getattr(self._settings, key))
        command, log_path = [*NEXTPICK_COMMAND, *arguments], self._directory / f"{name}.log"
        process = run_child_process(command, log_path, stop_timeout_seconds=3, env=environment, cwd=self._directory)
        self._processes.append(self._stack.enter_context(process))
        return self._processes[-1]

    async def _send_measured_traffic(self) -> None:
        metrics = self._metrics
        events = map(metrics.track_event, self._traffic.iter_events(metrics, self._display.print_notice))
        async with open_recommendations(self._settings, from_start=True) as consumer:
            metrics.start_time = refresh_time = time.monotonic()
            deadline = metrics.start_time + RESPONSE_TIMEOUT_SECONDS
            sender = asyncio.create_task(send_events(events, self._settings, self._traffic.events_per_second))
            services = [asyncio.create_task(self._follow_feedback())]
            if isinstance(self._traffic, SimulatedTraffic):
                services.append(asyncio.create_task(self._traffic.run_shoppers(f"http://{self._worker_address}")))
            while not sender.done() or (metrics.pending_events and time.monotonic() < deadline):
                if await self._receive_responses(consumer):
                    deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
                if time.monotonic() - refresh_time > REFRESH_INTERVAL_SECONDS:
                    refresh_time = time.monotonic()
                    self._display.refresh_panel(metrics, self._rollout_log.read_state())
                    self._check_processes()
                    for service in filter(asyncio.Task.done, services):
                        service.result()
            await sender  # `asyncio.run` then cancels `services`.

    async def _follow_feedback(self) -> None:
        """Record the worker's online metrics for the releases of the default feed."""
        async with aclosing(follow_topics(self._settings, [Topics.from_settings(self._settings).feedback])) as fetches:
            async for records, _ in fetches:
                release_ids = self._rollout_log.read_state().releases
                for record in records:
                    parts = msgspec.json.decode(record.value, type=FeedbackRecord).metrics
                    parts = [each for each in parts if each.release_id in release_ids and each.case_count]
                    self._metrics.hit_rates.record_feedback(parts)

    async def _send_idle_traffic(self) -> None:
        """Send events while the dashboard is in use. They are not tracked, so the metrics stay those of the run."""
        self._display.close_panel()
        self._display.print_notice(
            f"The dashboard stays open until {DASHBOARD_TIMEOUT_SECONDS / 60:g} minutes after your last click. "
            "Ctrl-C ends it now."
        )
        events = takewhile(lambda _: self._is_dashboard_in_use(), self._traffic.iter_idle_events())
        async with open_recommendations(self._settings, from_start=False) as consumer:
            sender = asyncio.create_task(send_events(events, self._settings, IDLE_RATE))
            while self._is_dashboard_in_use():
                await self._receive_responses(consumer)
                self._check_processes()
            await sender

    async def _receive_responses(self, consumer: AIOKafkaConsumer) -> bool:
        """Record one fetch of recommendations, and return whether it had any."""
        records = [record for batch in (await consumer.getmany(timeout_ms=100)).values() for record in batch]
        for record in records:
            self._metrics.record_response(_decode_recommendation(record.value))
        return bool(records)

    def _check_processes(self) -> None:
        for process in self._processes:
            process.check_alive()

    def _is_dashboard_in_use(self) -> bool:
        return time.monotonic() - self._metrics.last_dashboard_time < DASHBOARD_TIMEOUT_SECONDS
