"""What a CUDA graph needs of a training step, checked on the CPU."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from nextpick.config.model_specs import list_models
from nextpick.models.cuda_graphs import round_up_size
from nextpick.models.sequential.step import TrainingStep, build_step_inputs
from nextpick.models.sequential.windows import WindowBatch
from tests.support.sequence_models import build_inputs, create_perturbed_network

NEGATIVES, LOG_WEIGHTS = np.array([1, 1, 2, 4]), np.array([0, 0, 0.5, 1], np.float32)
# Each of these makes the host wait for a GPU, or copies to it.
SYNCHRONIZING_FUNCTIONS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "tensor", "__bool__", "__setitem__"}


def build_arrays(padded, row_count=9, step_count=9):
    rng = np.random.default_rng(row_count)
    items = rng.integers(1, 6, (row_count, step_count + 1))
    is_case = np.arange(step_count) < rng.integers(1, step_count + 1, (row_count, 1))
    batch = WindowBatch(build_inputs(items[:, :-1], time_gaps=3).numpy(), is_case, items[:, 1:][is_case])
    return build_step_inputs(batch, NEGATIVES, LOG_WEIGHTS, (0.01, 0.01), padded)


def take_step(name, padded):
    network = create_perturbed_network(name).requires_grad_()
    TrainingStep(network, dropout_scale=0).update_weights(*map(torch.from_numpy, build_arrays(padded)))
    return network.item_embeddings, [weights.grad for weights in network.parameters()]


@pytest.mark.parametrize("name", list_models("sequence"))
def test_padding_changes_neither_gradients_nor_item_embeddings(name):
    torch.testing.assert_close(take_step(name, padded=True), take_step(name, padded=False))


def test_padding_gives_similar_batches_the_same_shapes():
    first, second = build_arrays(True, row_count=17, step_count=9), build_arrays(True, row_count=19, step_count=10)
    assert [values.shape for values in first] == [values.shape for values in second]


@pytest.mark.parametrize(("size", "expected"), [(1, 1), (7, 7), (9, 10), (40, 40), (1025, 1280)])
def test_size_is_rounded_up_to_three_bits(size, expected):
    assert round_up_size(size) == expected


@pytest.mark.parametrize("name", list_models("sequence"))
def test_step_never_reads_a_tensor_on_the_host(name):
    called_functions = set()

    class CallRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            called_functions.add(function.__name__)
            return function(*arguments, **keywords or {})

    step = TrainingStep(create_perturbed_network(name).requires_grad_().train(), dropout_scale=1)
    tensors = list(map(torch.from_numpy, build_arrays(padded=True)))
    with CallRecorder():
        step.update_weights(*tensors)
    assert "index_select" in called_functions and not called_functions & SYNCHRONIZING_FUNCTIONS
