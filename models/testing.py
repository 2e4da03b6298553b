"""The contract that every model passes. To test a plug-in, call `check_model("package.module:Class")`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.testing import assert_close

from nextpick.config.model_names import is_plugin_name
from nextpick.config.model_specs import get_model_spec
from nextpick.data.interactions import Interactions
from nextpick.data.sequences import EncodedSessions
from nextpick.errors import ModelContractError, ReleaseRejected
from nextpick.export.history_graphs import build_query_graph, build_rescore_graph
from nextpick.export.sequence_graphs import build_step_graph
from nextpick.export.session_graphs import build_session_graph
from nextpick.features.sequence import ITEM_COLUMN, get_input_width
from nextpick.features.user_history import UserHistoryBatch
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import HistoryModel, check_history_model, create_model
from nextpick.models.hyperparameters import check_search_space, parse_params
from nextpick.models.sequential.network import SequenceNetwork, score_all_items
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.models.sequential.windows import SessionWindows
from nextpick.models.session.model import SessionBatch, SessionModel, check_session_model
from nextpick.models.session.trainer import SessionTrainer

# Item i and user i are in group i % GROUP_COUNT, and users like the items of their own group only.
GROUP_COUNT, ITEM_COUNT, USER_COUNT, HISTORY_LENGTH = 4, 40, 120, 6
VOCABULARY = Vocabulary(list(map(str, range(ITEM_COUNT))), [], [], has_timestamps=True)

type TrainedModel = HistoryModel | SessionModel | SequenceNetwork


def check_model(name: str, is_personalized: bool = True, params: Mapping[str, Any] = {}) -> None:
    """Train the model `name` on a small synthetic dataset, and raise `AssertionError` if it breaks the contract.

    `name` is as in a feed's `models`, and `params` override fields of the model's own config. A plug-in is also
    exported to ONNX. A model that is not `is_personalized` may give every user the same list.
    """
    config = get_model_spec(name).load_class().config
    check_search_space(config, name)
    overrides = parse_params(config, params, f"params.{name}")
    model, histories = _train_model(name, overrides), torch.arange(1, 1 + 4 * GROUP_COUNT).view(-1, GROUP_COUNT).T
    assert_close(
        _train_model(name, overrides).state_dict(), model.state_dict(), rtol=0, atol=0, msg="The seed is not respected."
    )
    scores = _score_histories(model, histories)
    assert scores.isfinite().all(), "Some scores are NaN or infinite."
    assert _score_histories(model, 0 * histories[:, :1]).isfinite().all(), "An empty history has non-finite scores."
    padded_scores = _score_histories(model, torch.nn.functional.pad(histories[:1], (0, 3)))
    message = "Scores depend on padding, on unknown items, or on the other rows of the batch."
    assert_close(padded_scores[:, 1:], scores[:1, 1:], rtol=1e-3, atol=1e-3, msg=message)
    top_items = 1 + scores.scatter(1, histories, -torch.inf)[:, 1:].topk(3).indices
    precision = float((top_items % GROUP_COUNT == histories[:, :1] % GROUP_COUNT).float().mean())
    assert precision > 0.8 or not is_personalized, f"Precision for a new user is {precision:.2f}; expected over 0.8."
    if is_plugin_name(name):
        try:
            _check_export(model, histories)
        except ReleaseRejected as error:
            raise ModelContractError(str(error)) from error


@torch.no_grad()
def _check_export(model: TrainedModel, histories: Tensor) -> None:
    """Export `model`, and compare its query graph with torch on inputs of other sizes than those of the trace."""
    if isinstance(model, SequenceNetwork):
        build_step_graph(model)
        return
    graph = build_query_graph(model) if isinstance(model, HistoryModel) else build_session_graph(model, VOCABULARY)
    if isinstance(model, HistoryModel) and model.uses_rescoring:
        build_rescore_graph(model)
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    for items in histories[:1, :1], histories.reshape(2, -1):
        if isinstance(model, HistoryModel):
            inputs = _make_histories(items)._asdict()
        else:
            inputs = {"inputs": _encode_items(items), "last_steps": (items > 0).sum(1) - 1}
        [queries] = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        expected = _encode_queries(model, items)
        message = f"The ONNX graph's queries differ from torch's for inputs of the shape {list(items.shape)}."
        assert_close(torch.from_numpy(queries), expected, rtol=0, atol=0.02 * float(expected.abs().max()), msg=message)


def _generate_interactions() -> Interactions:
    """Each user rates HISTORY_LENGTH items of their group 5, and as many others 1. All metadata follows the group."""
    rng, users, items = np.random.default_rng(0), np.arange(USER_COUNT + 1)[:, None], np.arange(1, ITEM_COUNT + 1)
    order = (rng.random((USER_COUNT, ITEM_COUNT)) - ((items - users[1:]) % GROUP_COUNT == 0)).argsort(1)
    entries = items[np.hstack([order[:, :HISTORY_LENGTH], order[:, -HISTORY_LENGTH:]])].ravel()
    ratings = np.tile(np.repeat(np.array([5, 1], np.float32), HISTORY_LENGTH), USER_COUNT)
    metadata = [{}, *({"text": f"group{item % GROUP_COUNT} " * 5} for item in items)]
    attributes, friends = (users > 0) * (1 + users % GROUP_COUNT), (users > 0) * (1 + (users + 3) % USER_COUNT)
    arrays = users[1:].repeat(2 * HISTORY_LENGTH), entries, ratings, np.zeros_like(ratings)
    return Interactions(*arrays, (USER_COUNT + 1, ITEM_COUNT + 1), True, metadata, attributes, GROUP_COUNT + 1, friends)


def _train_model(name: str, overrides: Mapping[str, Any]) -> TrainedModel:
    torch.manual_seed(0)
    data, spec = _generate_interactions(), get_model_spec(name)
    positives = data.select_entries(data.values > 3)
    if not spec.is_sequential:
        data = data if spec.load_class().predicts_ratings else positives
        # The constructor must not read the entries, so it gets a dataset in which they are all of item 1.
        model = create_model(name, replace(data, items=np.ones_like(data.items)), **overrides)
        check_history_model(model, data)
        model.fit(data, 0, lambda stage, fraction: None)
        return model
    inputs = _encode_items(torch.from_numpy(positives.items)).numpy()
    windows = SessionWindows(EncodedSessions(inputs, positives.starts[1:-1], np.diff(positives.starts[1:])))
    if not spec.is_recurrent:
        model = create_model(name, VOCABULARY, **overrides)
        check_session_model(model, VOCABULARY)
        SessionTrainer(model, np.bincount(positives.items), 0, lambda stage, fraction: None).fit([windows], windows)
        check_session_model(model, VOCABULARY)  # Weights that start at zero can hide a dependency on later steps.
        return model
    network = SequenceNetwork(VOCABULARY, [name], encoder_overrides={name: overrides})
    trainer = SequenceTrainer(network, np.bincount(positives.items), 0, lambda stage, fraction: None)
    trainer.train_batches("training", windows, [np.arange(len(windows))] * 20, 1, 0)
    return network


def _encode_items(items: Tensor) -> Tensor:
    return items[..., None] * (torch.arange(get_input_width(VOCABULARY)) == ITEM_COLUMN)


def _make_histories(items: Tensor) -> UserHistoryBatch[Tensor]:
    return UserHistoryBatch(items, 5.0 * (items > 0), 0 * items, 0 * items)


def _encode_queries(model: HistoryModel | SessionModel, items: Tensor) -> Tensor:
    if isinstance(model, HistoryModel):
        return model.encode_queries(_make_histories(items))
    queries = model.encode_sessions(SessionBatch.from_inputs(_encode_items(items)))
    return queries[torch.arange(len(items)), (items > 0).sum(1) - 1]


@torch.no_grad()
def _score_histories(model: TrainedModel, items: Tensor) -> Tensor:
    """Return scores [batch, ITEM_COUNT + 1] for anonymous users who liked `items` [batch, any]; 0 is padding."""
    if isinstance(model, HistoryModel):
        return model.score_candidates(
            _encode_queries(model, items), torch.arange(ITEM_COUNT + 1).expand(len(items), -1)
        )
    if isinstance(model, SessionModel):
        return _encode_queries(model, items) @ model.get_item_embeddings().T
    embeddings, state = model.get_normalized_embeddings(), torch.zeros(len(items), sum(model.state_dims))
    for step_items in items.unbind(1):
        queries, state = model(embeddings[step_items], _encode_items(step_items), state)
    return score_all_items(queries, embeddings, items[:, :0])
