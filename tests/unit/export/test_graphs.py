"""Properties of the exported graphs. Without a GPU, CUDA support is checked against ONNX Runtime's list of kernels."""

import onnx
import pytest

from nextpick.releases.artifacts import STEP_GRAPH
from tests.support.cuda_kernels import find_ops_without_cuda_kernel


@pytest.fixture
def step_graph(ascending_release):
    return ascending_release.files.get_directory("gru+carnn")[STEP_GRAPH]


def test_step_graph_has_a_dynamic_batch_axis(step_graph):
    inputs = onnx.load_from_string(step_graph).graph.input
    assert {value.type.tensor_type.shape.dim[0].dim_param for value in inputs} == {"batch", "rows"}


@pytest.mark.parametrize("text", [b"site-packages", b'"s399"'], ids=["trainer path", "session id"])
def test_release_contains_no_private_text(ascending_release, text):
    assert not [path for path, content in ascending_release.files.items() if text in content]


@pytest.mark.parametrize(
    ("opset", "graph", "expected"),
    [
        (20, "g (float[2, 2] x) => (float y) { y = Det (x) }", {"Det"}),
        (20, "g (int8[2] x) => (int8[2] y) { y = Relu (x) }", {"Relu"}),
        (20, "g (float[2] x) => (float[2] y) { y = Selu (x) }", set()),
        (22, "g (float[2] x) => (float[2] y) { y = Selu (x) }", {"Selu"}),
    ],
    ids=["operator", "type", "supported opset", "newer opset"],
)
def test_operator_without_cuda_kernel_is_detected(opset, graph, expected):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')
    assert find_ops_without_cuda_kernel(model.SerializeToString()) == expected


def test_step_graph_of_the_default_feed_has_cuda_kernels(step_graph):
    assert not find_ops_without_cuda_kernel(step_graph)
