"""The ONNX graph of a sequence network."""

import onnx.parser
import torch

from nextpick.export.tracing import export_to_onnx
from nextpick.features.sequence import get_input_width
from nextpick.models.base import EMBEDDING_DIM
from nextpick.models.sequential.network import SequenceNetwork


def build_step_graph(network: SequenceNetwork) -> bytes:
    """Build the graph that advances each session of a batch by one event.

    Hidden states are rows of the input `states`, which stays on the device. `read` and `written` are row indices.
    """
    name, state_dim = "+".join(network.model_names), sum(network.state_dims)
    inputs = {
        "items": torch.zeros(3, EMBEDDING_DIM),
        "inputs": torch.zeros(3, get_input_width(network.vocabulary), dtype=torch.int64),
        "state": torch.zeros(3, state_dim),
    }
    model = export_to_onnx(name, network, inputs, ["queries", "next_state"], unused_buffer="item_embeddings")
    wrapper = onnx.parser.parse_graph(f"""rows (float[rows, {state_dim}] states, int64[batch] read,
        int64[batch] written) => (float[rows, {state_dim}] next_states) <int64[1] last_axis = {{-1}}> {{
        state = Gather (states, read)
        written_column = Unsqueeze (written, last_axis)
        next_states = ScatterND (states, written_column, next_state)
    }}""")
    graph, (gather_node, *scatter_nodes) = model.graph, wrapper.node
    graph.value_info.extend([graph.input.pop(), graph.output.pop()])  # `state` and `next_state` become internal.
    graph.node.insert(0, gather_node)
    graph.node.extend(scatter_nodes)
    graph.input.extend(wrapper.input)
    graph.output.extend(wrapper.output)
    graph.initializer.extend(wrapper.initializer)
    return model.SerializeToString()
