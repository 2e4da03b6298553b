"""Event logs whose correct recommendations are known, and helpers that train on them.

Training is imported where it is used, because importing torch takes seconds.
"""

import random
from math import nan

import polars as pl

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.event_files import EVENT_FRAME_SCHEMA
from nextpick.data.sequences import sessionize
from nextpick.records.metadata import SideFeatures
from nextpick.sessions.session import Interaction

START_TIME = 1_700_000_000.0
ITEM_COUNT = 60
TASTE_COUNT, ITEMS_PER_TASTE = 6, 10
DEFAULT_MODELS = "gru", "carnn"


def ignore_progress(description, fraction):
    pass


def make_interaction(item_id, timestamp=nan, context=None, event_type="view", rating=None):
    return Interaction(item_id, event_type, timestamp, context, None, rating)


def build_event_frame(rows):
    defaults = {"event_type": "view", "arrived": 2 * START_TIME}
    return pl.DataFrame([defaults | row for row in rows], EVENT_FRAME_SCHEMA)


def generate_ring_rows(
    step,
    session_count=400,
    item_count=ITEM_COUNT,
    has_timestamps=False,
    start_time=START_TIME,
    seed=0,
    session_prefix="s",
    noise=0.0,
):
    """Yield sessions in which item n is followed by item (n + `step`) mod `item_count`.

    With probability `noise`, it is followed by a random item instead.
    """
    rng = random.Random(seed)
    for session_index in range(session_count):
        item = rng.randrange(item_count)
        for position in range(rng.randint(2, 6)):
            row = {"session_id": f"{session_prefix}{session_index}", "item_id": f"item-{item}"}
            yield row | ({"timestamp": start_time + 10 * session_index + position} if has_timestamps else {})
            item = rng.randrange(item_count) if rng.random() < noise else (item + step) % item_count


def generate_ring_events(step, **options):
    return build_event_frame(generate_ring_rows(step, **options))


def get_taste(item_id):
    return int(item_id.removeprefix("item-")) // ITEMS_PER_TASTE


def generate_taste_events(user_count=240, start_time=START_TIME, seed=0):
    """Give user n two sessions, a day apart, on the items of taste n mod 6. A user's first event is a purchase."""
    rng, rows = random.Random(seed), []
    for user in range(user_count):
        for position, item in enumerate(rng.sample(range(ITEMS_PER_TASTE), 6)):
            rows.append(
                {
                    "user_id": f"user-{user}",
                    "session_id": f"{start_time}-{user}-{position // 3}",
                    "item_id": f"item-{user % TASTE_COUNT * ITEMS_PER_TASTE + item}",
                    "event_type": "view" if position else "purchase",
                    "timestamp": start_time + position // 3 * 86400 + user * 10 + position,
                }
            )
    return build_event_frame(rows)


def build_item_metadata(number, **overrides):
    """Return the metadata of `item-<number>`, whose title and category follow its taste."""
    taste = number // ITEMS_PER_TASTE
    return {
        "item_id": f"item-{number}",
        "brand": f"b{number % 3}",
        "price": float(number),
        "title": f"Thing {number} for shelf{taste}",
        "categories": [f"c{taste}"],
    } | overrides


def make_training_job(models=DEFAULT_MODELS, feed_name="next", side_features=None, **overrides):
    """Return a job for a feed of `models`. If `overrides` has `feeds`, the feed is looked up by `feed_name` instead."""
    from nextpick.training.job import TrainingJob

    settings = Settings(device="cpu", **{"feeds": {feed_name: Feed(tuple(models))}} | overrides)
    feed = settings.get_feed(feed_name)
    return TrainingJob(feed_name, feed, side_features or SideFeatures(), settings, ignore_progress)


def fit_candidate(events, models=DEFAULT_MODELS, **options):
    from nextpick.training.candidate import Candidate, split_without_gate

    job = make_training_job(models, **options)
    return Candidate(job, split_without_gate(job, sessionize(events, 1800))).fit()


def train_release(events, models=DEFAULT_MODELS, **options):
    return fit_candidate(events, models, **options).finalize_release()
