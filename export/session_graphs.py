"""The ONNX graph of a `SessionModel`."""

import torch
from torch import Tensor, nn

from nextpick.export.tracing import export_to_onnx, get_qualified_name
from nextpick.features.sequence import get_input_width
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.session.model import SessionBatch, SessionModel


class _LastQueryModule(nn.Module):
    def __init__(self, model: SessionModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, last_steps: Tensor) -> Tensor:
        queries = self.model.encode_sessions(SessionBatch.from_inputs(inputs))
        return queries.gather(1, last_steps[:, None, None].expand(-1, 1, queries.shape[2]))[:, 0]


def build_session_graph(model: SessionModel, vocabulary: Vocabulary) -> bytes:
    """Build the graph from `inputs` [batch, steps, columns] to the `queries` [batch, dim] at `last_steps` [batch]."""
    inputs = {
        "inputs": torch.zeros(3, 5, get_input_width(vocabulary), dtype=torch.int64),
        "last_steps": torch.zeros(3, dtype=torch.int64),
    }
    module = _LastQueryModule(model).eval()
    return export_to_onnx(
        get_qualified_name(model), module, inputs, ["queries"], {"inputs": "steps"}
    ).SerializeToString()
