"""Sequence models, trained and exported as releases, on events with a known answer."""

import json
import random

import msgspec
import numpy as np
import pytest
import torch

from nextpick.config.model_specs import list_models
from nextpick.config.settings import Settings
from nextpick.data.sequences import sessionize
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.evaluation.predictions import rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.export.sequence_graphs import build_step_graph
from nextpick.features.sequence import (
    ITEM_COLUMN,
    TIME_GAP_BIN_COUNT,
)
from nextpick.models.base import BIAS_COLUMN
from nextpick.models.sequential.trainer import SequenceTrainer, SequenceTrainerConfig
from nextpick.serving.runtime import CPU
from tests.support.sequence_models import (
    COORDINATES,
    build_inputs,
    build_vocabulary_with_users,
    create_perturbed_network,
    encode_whole_sessions,
)
from tests.support.serving import recommend_from_scratch
from tests.support.synthetic_events import (
    ITEM_COUNT,
    START_TIME,
    build_event_frame,
    fit_candidate,
    generate_ring_events,
    make_interaction,
    train_release,
)


def measure_recall_at_1(release, events, min_prefix=1):
    cases = build_next_item_cases(sessionize(events, 1800), min_prefix)
    return summarize_ranks(rank_with_release(cases, release, Settings()), [1])["recall@1"]


@pytest.mark.parametrize("name", list_models("sequence"))
def test_deterministic_successor_ranks_first(name):
    release = train_release(generate_ring_events(step=1, has_timestamps=True), [name])
    assert measure_recall_at_1(release, generate_ring_events(step=1, seed=9, has_timestamps=True)) > 0.97


def test_default_feed_combines_gru_and_carnn(ascending_release):
    assert ascending_release.manifest.models == ["gru", "carnn"]
    session = [make_interaction("item-3", START_TIME), make_interaction("item-4", START_TIME + 1)]
    assert recommend_from_scratch(ascending_release, session)[0] == "item-5"


def test_different_seeds_give_different_weights(monkeypatch):
    monkeypatch.setattr(SequenceTrainer, "config", SequenceTrainerConfig(min_steps_per_epoch=3))
    candidates = [fit_candidate(generate_ring_events(1, session_count=40), ["gru"], seed=seed) for seed in (1, 2)]
    assert not torch.equal(*(candidate.trainers[0].network.item_embeddings for candidate in candidates))


def test_repeat_of_the_first_item_is_learned():
    def generate_events(seed):
        rng = random.Random(seed)
        sessions = (rng.sample(range(ITEM_COUNT), 3) for _ in range(600))
        return build_event_frame(
            {"session_id": str(n), "item_id": str(item)}
            for n, items in enumerate(sessions)
            for item in (*items, items[0])
        )

    assert measure_recall_at_1(train_release(generate_events(1), ["gru"]), generate_events(2), min_prefix=3) > 0.99


def test_trending_item_has_a_higher_bias_than_an_equally_frequent_one():
    rng, session_count = random.Random(0), 3000
    rows = (
        {"session_id": str(n), "item_id": f"{'new' if rng.random() < n / session_count else 'old'}{rng.randrange(20)}"}
        for n in range(session_count)
        for _ in range(2)
    )
    network = fit_candidate(build_event_frame(rows), ["gru"]).trainers[0].network
    biases = dict(
        zip(network.vocabulary.items, network.get_normalized_embeddings()[1:, BIAS_COLUMN].tolist(), strict=True)
    )
    assert min(biases[f"new{n}"] for n in range(20)) > max(biases[f"old{n}"] for n in range(20))


def measure_recall_with_weather(is_context_shuffled):
    """The weather determines the direction of each session, unless the context is shuffled."""

    def generate_events(seed):
        rng, rows = random.Random(seed), []
        for session in range(1200):
            item, is_sunny = rng.randrange(ITEM_COUNT), rng.random() < 0.5
            is_reported_sunny = rng.random() < 0.5 if is_context_shuffled else is_sunny
            context = json.dumps({"weather": "sun" if is_reported_sunny else "rain"})
            for item_id in item, (item + (7 if is_sunny else -7)) % ITEM_COUNT:
                rows.append({"session_id": str(session), "item_id": str(item_id), "context": context})
        return build_event_frame(rows)

    return measure_recall_at_1(train_release(generate_events(1), ["carnn"]), generate_events(2))


def test_carnn_gains_from_context():
    assert measure_recall_with_weather(is_context_shuffled=False) > 0.85


def test_carnn_gains_nothing_from_shuffled_context():
    assert measure_recall_with_weather(is_context_shuffled=True) < 0.6


def test_release_ignores_features_absent_from_training(descending_release):
    expected = recommend_from_scratch(descending_release, [make_interaction("item-9"), make_interaction("item-8")])
    session = [make_interaction("item-9", 5, '{"a": 1}'), make_interaction("item-8", 900, '{"a": 2}')]
    assert recommend_from_scratch(descending_release, session) == expected


def test_each_strnn_export_holds_its_own_coordinates():
    inputs = build_inputs([[1, 5, 2, 3]], users=1, time_gaps=TIME_GAP_BIN_COUNT - 1)
    for coordinates in [], COORDINATES:
        vocabulary = msgspec.structs.replace(build_vocabulary_with_users(), coordinates=coordinates)
        network = create_perturbed_network("strnn", vocabulary)
        session, states = (
            CPU.open_session(build_step_graph(network)),
            np.zeros((2, sum(network.state_dims)), np.float32),
        )
        for step, expected in zip(inputs.unbind(1), encode_whole_sessions(network, inputs).unbind(1), strict=True):
            embeddings = network.get_normalized_embeddings()[step[:, ITEM_COLUMN]].numpy()
            graph_inputs = {"items": embeddings, "inputs": step.numpy(), "states": states, "read": [1], "written": [1]}
            query, states = session.run(None, graph_inputs)
            np.testing.assert_allclose(query, expected, atol=1e-4)
