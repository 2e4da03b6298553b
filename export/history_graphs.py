"""The ONNX graphs of a history model: its query encoder and, if it has one, its rescoring stage."""

import torch
from torch import Tensor, nn

from nextpick.export.tracing import export_to_onnx, get_qualified_name
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryModel


class _ModelWrapper(nn.Module):
    def __init__(self, model: HistoryModel) -> None:
        super().__init__()
        self.model = model  # This attribute name is the prefix of stored initializers; see `ModelSpec.user_embeddings`.

    def export_graph(self, inputs: dict[str, Tensor], output_name: str, dynamic_axes: dict[str, str]) -> bytes:
        name = f"{get_qualified_name(self.model)} {output_name}"
        return export_to_onnx(name, self.eval(), inputs, [output_name], dynamic_axes).SerializeToString()


class _QueryModule(_ModelWrapper):
    def forward(self, items: Tensor, values: Tensor, attributes: Tensor, friends: Tensor) -> Tensor:
        return self.model.encode_queries(UserHistoryBatch(items, values, attributes, friends))


class _RescoreModule(_ModelWrapper):
    def forward(self, queries: Tensor, candidates: Tensor) -> Tensor:
        return self.model.score_candidates(queries, candidates)


def build_query_graph(model: HistoryModel) -> bytes:
    """Build the graph from the fields of `UserHistoryBatch` to `queries`."""
    dynamic_axes = {"items": "history", "values": "history", "attributes": "attributes", "friends": "friends"}
    return _QueryModule(model).export_graph(_make_example_batch(model)._asdict(), "queries", dynamic_axes)


def build_rescore_graph(model: HistoryModel) -> bytes:
    """Build the graph from `queries` and `candidates` to `scores`."""
    with torch.no_grad():
        inputs = {"queries": model.encode_queries(_make_example_batch(model)), "candidates": _make_indices(model, 7)}
    return _RescoreModule(model).export_graph(inputs, "scores", {"candidates": "candidates"})


def _make_indices(model: HistoryModel, width: int) -> Tensor:
    return torch.zeros(3, width, dtype=torch.int64, device=model.device)


def _make_example_batch(model: HistoryModel) -> UserHistoryBatch[Tensor]:
    items, attributes, friends = (_make_indices(model, width) for width in (4, 5, 6))
    return UserHistoryBatch(items, items.float(), attributes, friends)
