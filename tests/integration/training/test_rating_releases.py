"""Outlier ratings in training and serving, and the mean rating as a baseline for releases."""

from copy import deepcopy
from dataclasses import replace

import msgspec
import pytest

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.data.session_chunks import spill_events
from nextpick.releases.rollouts import RolloutLog
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.serialization import serialize_lists
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.training.round import run_training_round, train_on_events
from tests.support.serving import load_pipeline
from tests.support.synthetic_events import make_interaction, make_training_job, train_release
from tests.support.synthetic_ratings import generate_rating_events


@pytest.fixture(scope="module")
def autorec_release():
    return train_release(generate_rating_events(), ["autorec"], feed_name="ratings")


def test_outliers_are_counted_and_do_not_change_the_validation_error(autorec_release, caplog):
    release = train_release(generate_rating_events([1790000000, 1e39]), ["autorec"], feed_name="ratings")
    metrics, expected_rmse = release.manifest.metrics, autorec_release.manifest.metrics["validation_rmse"]
    assert metrics["validation_rmse"] == pytest.approx(expected_rmse, abs=0.05)
    assert metrics["outlier_rating_count"] == 2
    assert "ignores 2 outlier ratings" in caplog.text


@pytest.mark.parametrize("has_stored_range", [True, False], ids=["format 2", "format 1"])
@pytest.mark.parametrize("outlier", [1790000000, 1e39, -1e39])
def test_outlier_in_a_session_counts_as_unrated(autorec_release, outlier, has_stored_range):
    release = deepcopy(autorec_release)
    if not has_stored_range:
        vocabulary = msgspec.json.decode(release.files["vocabulary.json"])
        vocabulary.pop("rating_range", None)
        release.files["vocabulary.json"] = msgspec.json.encode(vocabulary)
    queries = [
        RecommendationQuery([make_interaction("item-0", rating=5), make_interaction("item-1", rating=rating)])
        for rating in (outlier, None)
    ]
    lists = serialize_lists(load_pipeline(release).recommend_batch(queries, 10))
    assert lists.items[0] == lists.items[1]
    assert lists.scores[0] == pytest.approx(lists.scores[1], abs=1e-4)


@pytest.mark.parametrize("source", ["file", "history"])
def test_first_release_worse_than_the_mean_rating_is_rejected(tmp_path, monkeypatch, source):
    def train_with_wrong_offset(model, data, rng):
        return train_epochs(model, replace(data, values=data.values + 100), rng)

    model_class = MODEL_SPECS["autorec-user"].load_class()
    train_epochs = model_class.train_epochs
    monkeypatch.setattr(model_class, "train_epochs", train_with_wrong_offset)
    store = ObjectStore(str(tmp_path))
    job, rollout_log = make_training_job(["autorec-user"], "ratings"), RolloutLog(store, "ratings")
    if source == "file":
        result = train_on_events(job, rollout_log, spill_events([generate_rating_events()]))
    else:
        (history := History(store)).commit_events(generate_rating_events())
        result = run_training_round(job, rollout_log, history)
    assert (result.status.state, rollout_log.read_state().live) == ("rejected", None)
    assert "worse than the mean rating" in result.status.reason


def test_first_release_better_than_the_mean_rating_goes_live(tmp_path):
    (history := History(store := ObjectStore(str(tmp_path)))).commit_events(generate_rating_events([1790000000]))
    status = run_training_round(make_training_job(["autorec"], "ratings"), RolloutLog(store, "ratings"), history).status
    assert status.state == "live"
    assert status.metrics["rmse"] < 1 < status.metrics["mean_rmse"] < 2
