"""Evaluators over small synthetic logs."""

import random

from nextpick.config.settings import Settings
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.splits import split_events
from nextpick.records.metadata import SideFeatures
from tests.support.synthetic_events import build_event_frame

SETTINGS = Settings(device="cpu")


def build_evaluator(task, train, test=None, settings=SETTINGS, cutoffs=(5,), side_features=None, **options):
    split = split_events(task, train, test, 1800)
    return Evaluator(task, split, side_features or SideFeatures(), settings, cutoffs, **options)


def parse_ratings(*histories, **histories_by_user):
    """Build events from one string for each user, such as "a5 b1": item ids, each followed by a one-digit rating."""
    return build_event_frame(
        {"user_id": str(user), "item_id": entry[:-1], "rating": float(entry[-1])}
        for user, history in (*enumerate(histories), *histories_by_user.items())
        for entry in history.split()
    )


def generate_parity_ratings():
    """Users rate 5 the items of their own parity and 1 the others, which biases cannot express. No timestamps."""
    rng = random.Random(0)
    return parse_ratings(
        *(
            " ".join(f"{item}{5 if item % 2 == user % 2 else 1}" for item in rng.sample(range(40), 20))
            for user in range(120)
        )
    )
