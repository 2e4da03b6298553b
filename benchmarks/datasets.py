"""The public datasets, the stores trained on them, and the synthetic data derived from them."""

import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from benchmarks.result_files import Environment, detect_environment
from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.event_files import EventFile
from nextpick.data.sequences import sessionize
from nextpick.features.vocabulary import Vocabulary
from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import VOCABULARY, Release, load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.processes import NEXTPICK_COMMAND
from tests.support.load import Sessions

SETTINGS = Settings(exclude="none", device="cpu")
TRAINING_RECORD_FILE = "usage.json"

# The million-item dataset.
SHOP_COUNT, TARGET_EVENT_COUNT = 26, 10_000_000
CROSS_SHOP_FRACTION = 0.05  # of the events go to the same item of the next shop, so that the shops are connected

# For logs of ten million events. Every stage of training still runs, so it shows their peak memory.
TWO_EPOCHS = "feeds.next.params.gru = { max_epochs = 1, large_dataset = { annealing_epochs = 1 } }"
REPEAT_COUNT = 10  # of each session, in the repeated dataset


class CommandResult(msgspec.Struct):
    output: str
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float

    @property
    def resource_usage(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("cpu_seconds", "wall_seconds", "peak_megabytes")}


class TrainingRecord(NamedTuple):
    """The run that trained a cached store, which may be of an earlier commit."""

    result: CommandResult
    environment: Environment


@dataclass(frozen=True)
class Dataset:
    data_directory: Path
    name: str
    cache_directory: Path
    training_settings: str = ""  # the text of nextpick.toml

    def get_path(self, part: str) -> Path:
        return self.data_directory / self.name / f"{part}.csv.gz"

    def read_events(self, part: str) -> pl.DataFrame:
        return EventFile(self.get_path(part)).read_events()

    def read_sessions(self, part: str) -> pl.DataFrame:
        return sessionize(self.read_events(part), SETTINGS.session_timeout)

    def read_test_item_ids(self) -> Sessions:
        return self.read_item_ids("test")

    def read_item_ids(self, part: str) -> Sessions:
        """Return the item ids of each session."""
        sessions = self.read_events(part).group_by("session_id", maintain_order=True).agg(pl.col("item_id"))
        return sessions["item_id"].to_list()

    def get_store_path(self, models: str = "next", device: str = "cpu") -> Path:
        return self.cache_directory / device / f"{self.name}-{models}"

    def ensure_trained_store(self, models: str = "next", device: str = "cpu") -> Path:
        """Return the store that `nextpick train --models MODELS` wrote, running that unless the store is cached."""
        store = self.get_store_path(models, device)
        if not (store / TRAINING_RECORD_FILE).exists():
            paths = {f"--{part}": self.get_path(part) for part in ("items", "users")}
            flags = [each for flag, path in paths.items() if path.exists() for each in (flag, path)]
            flags += ["--events", self.get_path("train"), "--models", models, "--store", store, "--device", device]
            with create_temporary_directory() as directory:
                (directory / "nextpick.toml").write_text(self.training_settings)
                result = measure_command("train", *flags, working_directory=directory)
            record = TrainingRecord(environment=detect_environment(), result=result)
            (store / TRAINING_RECORD_FILE).write_bytes(msgspec.json.encode(record))
        return store

    def read_training_record(self, models: str = "next", device: str = "cpu") -> TrainingRecord:
        path = self.ensure_trained_store(models, device) / TRAINING_RECORD_FILE
        try:
            return msgspec.json.decode(path.read_bytes(), type=TrainingRecord)
        except msgspec.ValidationError:
            raise SystemExit(f"{path} does not say where it was measured. Train again with another --keep.") from None


def measure_command(*arguments: object, working_directory: Path | None = None) -> CommandResult:
    """Run `nextpick ARGUMENTS` to completion."""
    start_time = time.monotonic()
    command = [*NEXTPICK_COMMAND, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return CommandResult(output, usage.ru_utime + usage.ru_stime, time.monotonic() - start_time, usage.ru_maxrss / 1000)


def load_live_release(store_url: Path | str, feed: str = "next") -> Release:
    store = ObjectStore(str(store_url))
    return load_release(store, feed, RolloutLog(store, feed).read_state().live)


def read_vocabulary(release: Release) -> Vocabulary:
    return msgspec.json.decode(release.files[VOCABULARY], type=Vocabulary)


def train_in_process(
    sessions: pl.DataFrame, models: Sequence[str], settings: Settings, side_features: SideFeatures | None = None
) -> Release:
    """Return a release of the default feed with `models`."""
    from nextpick.training.candidate import build_release  # which imports torch
    from nextpick.training.job import TrainingJob

    feed = Feed(tuple(models)).with_defaults("next", settings.exclude)
    job = TrainingJob("next", feed, side_features or SideFeatures(), settings, lambda *_: None)
    return build_release(job, sessions)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="nextpick-benchmark-") as directory:
        yield Path(directory)


def generate_catalogue(
    store_url: Path | str, unavailable_fraction: float = 0, new_fraction: float = 0
) -> dict[str, dict[str, Any]]:
    """Return random metadata for the live release's items, and for `new_fraction` as many items that it lacks."""
    rng, item_ids = random.Random(0), read_vocabulary(load_live_release(store_url)).items
    return {
        item_id: {
            "item_id": item_id,
            "title": " ".join(f"word{rng.randrange(5000)}" for _ in range(6)),
            "categories": [f"category{rng.randrange(200)}"],
            "brand": f"brand{rng.randrange(500)}",
            "price": round(rng.uniform(0, 1000), 2),
            "available": rng.random() >= unavailable_fraction,
        }
        for item_id in [*item_ids, *(f"new{number}" for number in range(round(new_fraction * len(item_ids))))]
    }


def ensure_repeated_dataset(source: Dataset) -> Dataset:
    """Return a training file with the items of `source`, and REPEAT_COUNT copies of each session under new ids."""
    dataset = Dataset(source.cache_directory / "logs", f"{source.name}-repeated", source.cache_directory, TWO_EPOCHS)
    if not (path := dataset.get_path("train")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        events = source.read_events("train").select("item_id", session=pl.col("session_id").rle_id())
        copies = pl.concat(events.with_columns(copy=copy) for copy in range(REPEAT_COUNT))
        copies = copies.sort("session", "copy", maintain_order=True)
        copies.select("item_id", session_id=pl.format("{}-{}", "copy", "session")).write_csv(path, compression="gzip")
    return dataset


def ensure_million_item_dataset(source: Dataset) -> Dataset:
    """Return a dataset in which each shop has its own copy of the items of `source`, and a sample of its sessions."""
    dataset = Dataset(source.cache_directory / "logs", f"{source.name}-million", source.cache_directory, TWO_EPOCHS)
    if dataset.get_path("test").exists():
        return dataset
    dataset.get_path("test").parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for part in "train", "test":
        events = source.read_events(part).select("item_id", session=pl.col("session_id").rle_id()).with_row_index()
        sample_fraction = min(1, TARGET_EVENT_COUNT / SHOP_COUNT / events.height)
        session_indices, samples = events["session"].to_numpy(), []
        for shop in range(SHOP_COUNT):
            sample = events.filter((rng.random(session_indices[-1] + 1) < sample_fraction)[session_indices])
            item_shops = pl.Series((shop + (rng.random(sample.height) < CROSS_SHOP_FRACTION)) % SHOP_COUNT)
            samples.append(sample.with_columns(shop=shop, item_shop=item_shops))
        session_ids, item_ids = pl.format("{}-{}", "shop", "session"), pl.format("{}-{}", "item_shop", "item_id")
        merged = pl.concat(samples).sort("session", "shop", "index").select(session_id=session_ids, item_id=item_ids)
        merged.write_csv(dataset.get_path(part), compression="gzip")
    return dataset
