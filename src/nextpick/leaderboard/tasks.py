"""Selects the task and the feeds of a call of `evaluate`."""

from collections.abc import Sequence

import polars as pl

from nextpick.config.feeds import DEFAULT_FEED, Feed
from nextpick.config.model_specs import get_model_spec, list_models
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.evaluation.rating_cases import has_ratings
from nextpick.evaluation.splits import Task
from nextpick.serving.batches import FALLBACK_MODEL
from nextpick.training.feed_selection import ALL_MODELS, resolve_feeds

BIAS_BASELINE, COUNTING_BASELINE = "bias", "counting"
# The baselines that need no release.
BASELINES: dict[Task, str] = {"stream": COUNTING_BASELINE, "last": COUNTING_BASELINE, "rating": BIAS_BASELINE}
COOCCURRENCE_BASELINE = "cooccurrence"  # of the task `basket`: the plain cosine between two items' orders
_COOCCURRENCE_FEED = Feed(("itemknn",), params={"itemknn": {"damping": 0.0, "shrinkage": 0.0}})
DEFAULT_FEEDS: dict[Task, str] = {
    "next": DEFAULT_FEED,
    "stream": DEFAULT_FEED,
    "last": DEFAULT_FEED,
    "basket": "bought_together",
    "topn": "for_you",
    "rating": ALL_MODELS,
}


def infer_task(events: pl.DataFrame, names: Sequence[str], settings: Settings) -> Task:
    """Return the task that the feeds `names` imply, which for history models also depends on `events`, or `next`."""
    feeds = resolve_feeds(settings, names).values()
    if {feed.based_on for feed in feeds} == {"cart"}:
        return "basket"
    models = {model for feed in feeds for model in feed.models}
    if not models or any(get_model_spec(model).is_sequential for model in models) or events["session_id"].count():
        return "next"
    return "rating" if all(map(_predicts_ratings, models)) and has_ratings(events) else "topn"


def select_feeds(task: Task, names: Sequence[str], settings: Settings) -> dict[str, Feed]:
    """Return the feeds to train. Most tasks add `popular`; in the task `rating`, `all` means rating models."""
    names = [name for name in names if name != BASELINES.get(task) or name in settings.feeds]
    if task == "stream":
        return resolve_feeds(settings, names)
    if task == "basket":
        names = [name for name in names if name != COOCCURRENCE_BASELINE or name in settings.feeds]
        feeds = resolve_feeds(settings, [*names, FALLBACK_MODEL])
        feeds.setdefault(COOCCURRENCE_BASELINE, _COOCCURRENCE_FEED.with_defaults(COOCCURRENCE_BASELINE, "current"))
        return feeds
    if task != "rating":
        return resolve_feeds(settings, [*names, FALLBACK_MODEL])
    feeds = resolve_feeds(settings, names)
    rating_feeds = {name: feed for name, feed in feeds.items() if all(map(_predicts_ratings, feed.models))}
    if ranking_feeds := [name for name in names if name in feeds and name not in rating_feeds]:
        rating_models = filter(_predicts_ratings, list_models("history"))
        raise UsageError(
            f"{ranking_feeds[0]} ranks items and does not predict ratings. "
            f"Score it with --task topn, or name any of: {', '.join(rating_models)}."
        )
    return rating_feeds


def _predicts_ratings(model_name: str) -> bool:
    spec = get_model_spec(model_name)
    return not spec.is_sequential and spec.load_class().predicts_ratings
