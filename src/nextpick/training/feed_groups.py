"""Trains a group of feeds in turn: in this process, or in a low-priority child that cannot delay the default feed."""

import pickle
import sys
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterator, Iterator, Mapping

import msgspec

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.records.metadata import SideFeatures
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.erased_events import drop_erased_chunk_events
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.training.background_processes import Throttle, run_background_module
from nextpick.training.feed_selection import is_unserved_model_feed
from nextpick.training.job import TrainingJob
from nextpick.training.results import Failed, RoundResult, convert_error
from nextpick.training.round import run_training_round, train_on_events
from nextpick.training.scrubbing import scrub_releases
from nextpick.utils.progress import ProgressCallback

_result_decoder = msgspec.json.Decoder(RoundResult)


def train_feeds(
    feeds: Mapping[str, Feed],
    source: History | ChunkedFrame,
    side_features: SideFeatures,
    settings: Settings,
    on_progress: ProgressCallback,
) -> Iterator[RoundResult]:
    """Train each of `feeds` on `source`, the history or a file's `spill_events`. A failure affects only its feed."""
    store = ObjectStore(settings.store)
    if isinstance(source, History):
        erasures = source.erasures
    else:
        scrub_releases(History(store), side_features, settings)  # For the history, `TrainingScheduler` does this.
        (erasures := ErasureLog(store)).refresh()
        source = drop_erased_chunk_events(source, erasures)
    for name, feed in feeds.items():
        if isinstance(source, History):
            try:
                source.refresh()  # Another feed group may have expired some of its parts.
            except Exception as error:
                yield convert_error(name, error)
                continue
        side_features = SideFeatures(side_features.items, erasures.drop_erased_users(side_features.users))
        omits_user_rows, rollout_log = is_unserved_model_feed(settings, name, feed.models), RolloutLog(store, name)
        job = TrainingJob(name, feed, side_features, settings, on_progress, erasures.count, omits_user_rows)
        if isinstance(source, History):
            yield run_training_round(job, rollout_log, source)
        else:
            yield train_on_events(job, rollout_log, source)


async def train_feeds_in_subprocess(
    feeds: Mapping[str, Feed],
    history: History,
    side_features: SideFeatures,
    settings: Settings,
    throttle: Throttle | None,
) -> AsyncIterator[RoundResult]:
    """Run `train_feeds` in a child. If it exits early, as on running out of memory, only the current feed fails."""
    remaining = dict(feeds)
    while remaining:
        async with run_background_module(__name__, throttle, stdin=PIPE, stdout=PIPE) as child:
            assert child.stdin and child.stdout
            child.stdin.write(pickle.dumps((remaining, history, side_features, settings)))
            child.stdin.close()
            async for line in child.stdout:
                del remaining[(result := _result_decoder.decode(line)).feed_name]
                yield result
            exit_code = await child.wait()
            if remaining:
                del remaining[name := next(iter(remaining))]
                yield Failed(name, f"its training process exited with code {exit_code}")


def _run_child_process() -> None:
    result_stream, sys.stdout = sys.stdout.buffer, sys.stderr
    feeds, history, side_features, settings = pickle.load(sys.stdin.buffer)  # Only the parent process writes this.
    for result in train_feeds(feeds, history, side_features, settings, lambda stage, fraction: None):
        result_stream.write(msgspec.json.encode(result) + b"\n")
        result_stream.flush()


if __name__ == "__main__":
    _run_child_process()
