"""What every model guarantees as a release, on data in which each user likes one group of items."""

import subprocess
import sys

import msgspec
import numpy as np
import polars as pl
import pytest
import torch

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.errors import ReleaseRejected
from nextpick.export.history_graphs import build_query_graph
from nextpick.features.sequence import ITEM_COLUMN, encode_interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.sequential.network import score_all_items
from nextpick.models.sequential.trainer import SequenceTrainer, SequenceTrainerConfig
from nextpick.releases import artifacts
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.serialization import serialize_lists
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.arrays import pad_rows
from tests.support.cuda_kernels import find_ops_without_cuda_kernel
from tests.support.history_models import RATING_MODELS
from tests.support.model_releases import generate_dataset, get_pipeline, make_query, train_model
from tests.support.serving import load_pipeline
from tests.support.synthetic_events import START_TIME, fit_candidate, make_interaction
from tests.support.synthetic_histories import GROUP_COUNT, ITEM_COUNT, USER_COUNT, get_group, get_group_items

PERSONALIZED_MODELS = [name for name in MODEL_SPECS if name != "popular"]
NEIGHBOUR_MODELS = "itemknn", "itemsim", "itemprob"
ALL_ITEMS = np.arange(ITEM_COUNT + 1)


def encode_queries(release, queries):
    [(_, histories)] = release.user_histories.iter_histories(queries, len(queries), max_entries=1 << 20)
    return release.encode_queries(queries, histories, {}, [()] * len(queries))


def compute_served_scores(name, queries):
    release = get_pipeline(name).release
    return release.ensemble.compute_component_scores(
        encode_queries(release, queries), np.tile(ALL_ITEMS, (len(queries), 1))
    )[0]


def measure_group_precision(name, queries, groups):
    """Return the fraction of the top three items that are of each query's group. Chance gives about a quarter."""
    ranked = get_pipeline(name).recommend_batch(queries, 3)
    assert set(ranked.models) == {name}
    return (get_group(np.array(serialize_lists(ranked).items, int)) == np.asarray(groups)[:, None]).mean()


@pytest.mark.parametrize("name", PERSONALIZED_MODELS)
def test_known_user_gets_items_of_their_group(name):
    positives = generate_dataset().events.filter(pl.col("rating") >= 4).drop_nulls("user_id")
    histories = positives.group_by("user_id").agg("item_id").rows()
    # A history model's release stores each user's history. A sequence model must be given it.
    queries = [make_query(items if MODEL_SPECS[name].is_sequential else ["unknown"], user) for user, items in histories]
    assert measure_group_precision(name, queries, [get_group(int(user[1:])) for user, _ in histories]) > 0.85


@pytest.mark.parametrize(("history_length", "min_precision"), [(1, 0.6), (5, 0.8)])
@pytest.mark.parametrize("name", PERSONALIZED_MODELS)
def test_new_user_gets_items_of_their_group(name, history_length, min_precision):
    groups, rng = np.arange(GROUP_COUNT).repeat(8), np.random.default_rng(0)
    queries = [make_query(rng.choice(get_group_items(group), history_length, replace=False), "new") for group in groups]
    assert measure_group_precision(name, queries, groups) > min_precision


@pytest.mark.parametrize("name", NEIGHBOUR_MODELS)
def test_neighbour_model_is_exported_as_tables(name):
    files = train_model(name).release.files.get_directory(name)
    assert files.keys() == {artifacts.NEIGHBOURS, artifacts.SIMILARITIES, artifacts.POPULARITY}


@pytest.mark.parametrize("name", [name for name in MODEL_SPECS if name not in NEIGHBOUR_MODELS])
def test_every_operator_has_a_cuda_kernel(name):
    graphs = [content for path, content in train_model(name).release.files.items() if path.endswith(".onnx")]
    assert graphs and not set().union(*map(find_ops_without_cuda_kernel, graphs))


@pytest.mark.parametrize("name", RATING_MODELS)
def test_rating_model_predicts_unobserved_ratings(name):
    release, users, items = get_pipeline(name).release, np.arange(1, USER_COUNT + 1), ALL_ITEMS[1:]
    queries = [make_query([], f"u{user}") for user in users]
    item_indices = np.tile(release.index.get_item_indices(list(map(str, items))), (USER_COUNT, 1))
    predicted = release.ensemble.predict_ratings(encode_queries(release, queries), item_indices)
    errors = predicted - np.where(get_group(items) == get_group(users)[:, None], 4.5, 1.5)
    is_unrated = [[str(item) not in history for item in items] for history in map(release.build_user_history, queries)]
    assert np.sqrt(np.mean(errors[np.array(is_unrated)] ** 2)) < 0.8  # the mean rating gives 1.5


@torch.no_grad()
def score_session_in_torch(network, transitions, index, session):
    item_ids, event_types, timestamps, contexts, _, _ = zip(*map(msgspec.structs.astuple, session), strict=True)
    previous_times, user_ids = (np.nan, *timestamps[:-1]), [None] * len(session)
    inputs = torch.from_numpy(
        encode_interactions(index, item_ids, event_types, timestamps, contexts, previous_times, user_ids)
    )[None]
    embeddings, items = network.get_normalized_embeddings(), inputs[..., ITEM_COLUMN]
    scores = score_all_items(network.encode_sequences(embeddings[items], inputs)[:, -1], embeddings, items.flip(1))
    transitions.add_boosts(scores.numpy(), items.flip(1).numpy())
    return scores[0].numpy()


@pytest.mark.parametrize("histories", [[[7]], [[1, 2, 3], [9]], [range(n, n + 9) for n in range(1, 40)]])
@pytest.mark.parametrize("name", MODEL_SPECS)
def test_onnx_scores_match_torch(name, histories):
    trainer, index, queries = train_model(name).trainer, get_pipeline(name).release.index, [*map(make_query, histories)]
    if MODEL_SPECS[name].is_sequential:
        transitions = trainer._calibration.build_transition_table(trainer.network, trainer._statistics)
        expected = [score_session_in_torch(trainer.network, transitions, index, query.session) for query in queries]
    else:
        rows = [index.get_item_indices([str(item) for item in reversed(history)]) for history in histories]
        items, no_metadata = torch.from_numpy(pad_rows(rows, np.int64)), torch.zeros(len(rows), 1, dtype=torch.int64)
        batch, all_items = UserHistoryBatch(items, 5.0 * (items > 0), no_metadata, no_metadata), torch.tensor(ALL_ITEMS)
        with torch.no_grad():
            embeddings = trainer.model.encode_queries(batch)
            expected = trainer.model.score_candidates(embeddings, all_items.expand(len(queries), -1))
    np.testing.assert_allclose(compute_served_scores(name, queries), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_release_gives_equal_lists_after_a_store_round_trip(name, tmp_path):
    release, queries = train_model(name).release, [make_query([1, 5]), make_query([2], "u2")]
    artifacts.save_release(ObjectStore(str(tmp_path)), release)
    pipeline = load_pipeline(
        artifacts.load_release(ObjectStore(str(tmp_path)), name, release.manifest.id), exclude="seen"
    )
    expected = serialize_lists(get_pipeline(name).recommend_batch(queries, 20))
    assert serialize_lists(pipeline.recommend_batch(queries, 20)) == expected


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_release_holds_no_user_id(name):
    assert not [path for path, content in train_model(name).release.files.items() if b'"u17"' in content]


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_query_without_known_items_gets_a_full_popularity_list(name):
    ranked = get_pipeline(name).recommend_batch([make_query([]), make_query(["unknown"], "new")], 10)
    assert ranked.models == ["popular"] * 2
    assert [len(set(items)) for items in serialize_lists(ranked).items] == [10, 10]


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_empty_history_has_finite_scores(name):
    assert np.isfinite(compute_served_scores(name, [make_query([])])).all()


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_scores_are_independent_of_unknown_items_and_other_queries(name):
    first, second = (query := make_query([1, 5])).session
    with_unknown_item = RecommendationQuery([first, make_interaction("unknown", START_TIME, rating=5), second])
    _, scores = compute_served_scores(name, [make_query(range(2, 30)), with_unknown_item])
    np.testing.assert_allclose(scores, compute_served_scores(name, [query])[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODEL_SPECS)
def test_training_on_a_tiny_dataset_is_reproducible(name, monkeypatch):
    monkeypatch.setattr(SequenceTrainer, "config", SequenceTrainerConfig(min_steps_per_epoch=3))
    events, side_features = generate_dataset()
    events = events.filter(pl.col("session_id").is_in(["s1", "s2", "s3"]))

    def train_weights():
        [trainer] = fit_candidate(events, [name], side_features=side_features).trainers
        return (trainer.network if MODEL_SPECS[name].is_sequential else trainer.model).state_dict()

    torch.testing.assert_close(train_weights(), train_weights(), rtol=0, atol=0)


def test_history_graph_that_disagrees_with_torch_is_rejected(monkeypatch):
    trainer, [other] = train_model("als").trainer, fit_candidate(generate_dataset().events, ["als"], seed=1).trainers
    assert trainer.export_component(tune_index=False).files[artifacts.QUERY_GRAPH]
    monkeypatch.setattr(
        "nextpick.training.trainers.history.build_query_graph", lambda model: build_query_graph(other.model)
    )
    with pytest.raises(ReleaseRejected, match="rank differently from torch"):
        trainer.export_component(tune_index=False)


def test_sequence_feed_imports_no_history_model():
    program = "import sys, nextpick.training.candidate, nextpick.models.sequential.gru; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"nextpick.models.collaborative", "nextpick.models.hybrid", "sklearn"}.isdisjoint(modules)
