"""A release of each model, trained once in a test run on `generate_group_ratings`."""

from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import polars as pl

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.data.sequences import sessionize
from nextpick.data.splits import split_for_validation
from nextpick.models.sequential.trainer import SequenceTrainer, SequenceTrainerConfig
from nextpick.records.metadata import SideFeatures
from nextpick.releases import artifacts
from nextpick.serving.batches import RecommendationQuery
from nextpick.training.candidate import Candidate
from tests.support.serving import load_pipeline
from tests.support.synthetic_events import START_TIME, build_event_frame, make_interaction, make_training_job
from tests.support.synthetic_histories import ITEM_COUNT, USER_COUNT, generate_group_ratings, get_group


class Dataset(NamedTuple):
    events: pl.DataFrame
    side_features: SideFeatures


class TrainedModel(NamedTuple):
    trainer: object
    release: artifacts.Release


@cache
def generate_dataset():
    data = generate_group_ratings()
    events = build_event_frame(
        {"session_id": f"s{user}", "item_id": str(item), "rating": rating, "timestamp": START_TIME + index}
        | ({"user_id": f"u{user}"} if user <= USER_COUNT else {})
        for index, (user, item, rating) in enumerate(zip(data.users, data.items, data.values, strict=True))
    )
    items = {str(n): data.item_metadata[n] | {"lat": 50.0, "lon": get_group(n)} for n in range(1, ITEM_COUNT + 1)}
    users = {
        f"u{n}": {"user_id": f"u{n}", "club": f"c{get_group(n)}", "friends": [f"u{f}" for f in data.friends[n]]}
        for n in range(1, USER_COUNT + 1)
    }
    return Dataset(events, SideFeatures(items, users))


@cache
def train_model(name):
    """Follow a training round: fit on the older sessions, export, fine-tune on all sessions, and export again."""
    events, side_features = generate_dataset()
    if MODEL_SPECS[name].is_sequential:
        events = events.filter(pl.col("rating") >= 4)  # sequence models do not read ratings
    job = make_training_job([name], name, side_features, positive_from=4)
    with patch.object(SequenceTrainer, "config", SequenceTrainerConfig(min_steps_per_epoch=25)):
        candidate = Candidate(job, split_for_validation(sessionize(events, 1800))).fit()
    candidate.export_for_evaluation()
    return TrainedModel(candidate.trainers[0], candidate.finalize_release())


@cache
def get_pipeline(name):
    return load_pipeline(train_model(name).release, exclude="seen")


def make_query(liked_items, user_id=None):
    session = [make_interaction(str(item), START_TIME + index, rating=5) for index, item in enumerate(liked_items)]
    return RecommendationQuery(session, user_id)
