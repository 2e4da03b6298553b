"""Releases that are trained on logs with dislikes, refunds and low ratings."""

from math import inf

import msgspec
import polars as pl
import pytest

from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import to_chunked_frame
from nextpick.data.event_labels import build_event_labels
from nextpick.data.interactions import build_interactions
from nextpick.data.sequences import sessionize
from nextpick.data.splits import ValidationSplit
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.releases import artifacts
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.pipeline import build_pipeline
from nextpick.training.gate import Gate
from nextpick.training.release_data import build_job_vocabulary
from nextpick.training.trainers.history import select_training_entries
from tests.support.evaluation import build_evaluator, parse_ratings
from tests.support.synthetic_events import (
    build_event_frame,
    generate_ring_events,
    generate_taste_events,
    get_taste,
    make_training_job,
    train_release,
)


def build_user_events(*entries, user_id="u"):
    """Each entry is an event type, an item id and, optionally, a rating."""
    fields = "event_type", "item_id", "rating"
    return build_event_frame({"user_id": user_id} | dict(zip(fields, entry, strict=False)) for entry in entries)


@pytest.fixture(scope="module")
def release():
    dislikes = [build_user_events(("dislike", "disliked"), user_id=f"critic-{index}") for index in range(150)]
    refund = build_user_events(("view", "item-1"), ("purchase", "item-2"), ("refund", "item-2"))
    return train_release(pl.concat([generate_taste_events(), *dislikes, refund]), ["als"], feed_name="for_you")


def test_disliked_item_is_not_popular(release):
    loaded = LoadedRelease(release, Settings())
    assert "disliked" not in dict(loaded.popular_items)
    assert loaded.session_counts[loaded.index.get_item_indices(["disliked"])] == 0


def test_stored_history_marks_a_refunded_item(release):
    [user_index] = LoadedRelease(release, Settings()).index.get_user_indices(["u"])
    files = release.files.get_directory(artifacts.USER_HISTORIES)
    entries = slice(*files.read_array("starts.npy")[user_index : user_index + 2])
    assert files.read_array("values.npy")[entries].tolist() == [-inf, 1]


def test_gate_has_no_case_for_a_dislike(release):
    entries = ("view", "item-1"), ("dislike", "item-2"), ("view", "unknown")
    train, test = (sessionize(events, 1800) for events in (generate_taste_events(), build_user_events(*entries)))
    test = test.with_columns(pl.col("session") + train.height)
    gate = Gate(
        ValidationSplit(to_chunked_frame(pl.concat([train, test])), test), None, make_training_job().feed, Settings()
    )
    assert gate.evaluate_candidate(release).metrics["recall@20"] == 0


@pytest.mark.parametrize(("model_name", "expected"), [("als", [3, 5]), ("autorec", [1, 2, 3, 4, 5])])
def test_only_rating_models_read_low_and_refunded_ratings(model_name, expected):
    ratings = [("rate", f"item-{rating}", rating) for rating in range(1, 6)]
    sessions = sessionize(build_user_events(*ratings, ("refund", "item-4"), ("dislike", "unrated")), 1800)
    job, labels = make_training_job([model_name]), build_event_labels(sessions, Settings())
    vocabulary = build_job_vocabulary(job, to_chunked_frame(sessions), labels, None)
    data = build_interactions(sessions, job.side_features, VocabularyIndex(vocabulary), labels)
    assert sorted(select_training_entries(model_name, data, vocabulary.negative_below).values) == expected


def test_one_star_ratings_do_not_give_the_list_of_five_stars():
    ratings = generate_taste_events().with_columns(rating=pl.lit(5.0))
    for user_id, rating in ("critic", 1), ("fan", 5):
        ratings.extend(build_user_events(*(("rate", f"item-{index}", rating) for index in range(3)), user_id=user_id))
    release = LoadedRelease(train_release(ratings, ["als"], feed_name="for_you"), Settings(device="cpu"))
    queries = [RecommendationQuery([], user_id) for user_id in ("critic", "fan")]
    lists = build_pipeline(release, Settings()).recommend_batch(queries, 5).item_indices
    critic_tastes, fan_tastes = ({*map(get_taste, item_ids)} for item_ids in release.item_ids.ids[lists])
    assert fan_tastes == {0}
    assert 0 not in critic_tastes


def test_dislikes_do_not_change_a_sequence_model():
    views = generate_ring_events(1, session_count=100)
    dislikes = views.unique("session_id", maintain_order=True).with_columns(
        item_id=pl.lit("disliked"), event_type=pl.lit("dislike")
    )
    expected, actual = (train_release(events, ["gru"]).files for events in (views, pl.concat([views, dislikes])))
    assert "disliked" not in msgspec.json.decode(actual[artifacts.VOCABULARY])["items"]
    assert actual[f"gru/{artifacts.ITEM_EMBEDDINGS}"] == expected[f"gru/{artifacts.ITEM_EMBEDDINGS}"]


def test_negative_event_is_not_a_next_item_target():
    test = build_user_events(("dislike", "a"), ("view", "b"), ("remove_from_cart", "c"), ("view", "d"))
    assert [target.item_id for target in build_evaluator("next", generate_ring_events(1), test).cases.targets] == ["d"]


def test_low_rating_and_refunded_purchase_are_not_topn_targets():
    test = build_user_events(("rate", "b", 2), ("rate", "c", 3), ("purchase", "d"), ("refund", "d"))
    cases = build_evaluator("topn", parse_ratings("a1 b5 c4 d5", u="a5"), test).cases
    assert [cases.item_table.ids[index] for index in cases.target_items] == ["c"]
