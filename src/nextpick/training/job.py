"""The inputs of one feed's training, other than its events."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.metadata import SideFeatures
from nextpick.utils.progress import ProgressCallback


class InsufficientDataError(NextpickError):
    """Every model of a feed requires data that the events and side features lack."""


class TrainingJob(msgspec.Struct, frozen=True):
    feed_name: str
    feed: Feed
    side_features: SideFeatures
    settings: Settings
    on_progress: ProgressCallback
    erasure_count: int = 0  # the erasures that have been applied to the job's data
    omits_user_rows: bool = False  # whether to store the release without user rows, because no worker serves it

    def select_models(self, model_names: Sequence[str]) -> TrainingJob:
        """Return a job for a subset of the feed's models, with their configured weights and params."""
        weights_by_model = dict(zip(self.feed.models, self.feed.weights, strict=False))
        weights = tuple(weights_by_model[name] for name in model_names if weights_by_model)
        feed = replace(self.feed, models=tuple(model_names), weights=weights if any(weights) else ())
        return replace(self, feed=replace(feed, params=feed.select_params(model_names)))
