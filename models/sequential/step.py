"""One optimizer step of a sequence network: index arrays from the host, and then tensor work that never waits."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nextpick.features.sequence import ITEM_COLUMN
from nextpick.models.base import EMBEDDING_DIM
from nextpick.models.cuda_graphs import GraphedFunction, copy_to_device, round_up_size
from nextpick.models.layers import l2_normalize
from nextpick.models.optimizers import RowWiseAdam
from nextpick.models.sequential import loss
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.models.sequential.windows import WindowBatch
from nextpick.utils.arrays import Floats, Ints

MIN_BFLOAT16_LOGITS = 900_000  # in a step; with fewer, building a kernel for each new shape costs more than it saves
MIN_PADDED_HIT_COUNT = 8192

# The first step of each shape runs outside a graph by design.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class StepInputs[Array](NamedTuple):
    inputs: Array  # [batch, steps, columns]
    distinct_items: Array  # the rows of the item embedding table that the step trains
    positions: Array  # in `distinct_items`: of the input items, of the targets, and of the negatives
    cases: Array  # [cases]; into the flattened [batch, steps]
    case_weights: Array  # [cases]
    is_target: Array  # [cases, steps]
    is_negative: Array  # [cases, steps]
    accidental_hits: Array  # [2, any]
    log_weights: Array  # [negatives]
    learning_rates: Array  # of the encoders and of the item embeddings


class TrainingStep:
    """Holds the optimizer state. On a GPU a step is hundreds of tiny kernels, so it is replayed as a CUDA graph."""

    def __init__(self, network: SequenceNetwork, dropout_scale: float) -> None:
        self._network, self._dropout_scale, self._device = network, dropout_scale, network.item_embeddings.device
        on_cuda = self._device.type == "cuda"
        self._encoder_optimizer = torch.optim.Adam(network.parameters(), fused=True, capturable=on_cuda)
        self._embedding_optimizer = RowWiseAdam([network.item_embeddings])
        self._has_bfloat16 = bool(
            torch.cuda.is_bf16_supported(False) if on_cuda else torch.cpu.get_capabilities().get("avx512_bf16")
        )
        self._uses_graphs = on_cuda and all(encoder.supports_cuda_graphs for encoder in network.encoders)
        self._graphs = GraphedFunction(self._device)

    def train_batch(
        self, batch: WindowBatch, negatives: Ints, log_weights: Floats, learning_rates: tuple[float, float]
    ) -> None:
        """`negatives` and `log_weights` are a `NegativeSampler`'s. `learning_rates` are as in `StepInputs`."""
        arrays = build_step_inputs(batch, negatives, log_weights, learning_rates, padded=self._uses_graphs)
        if self._uses_graphs:
            self._graphs.run_function(self.update_weights, arrays)
        else:
            self.update_weights(*(copy_to_device(values, self._device) for values in arrays))

    def update_weights(self, *tensors: Tensor) -> None:
        """Take one step on the fields of a `StepInputs`."""
        network, step = self._network, StepInputs(*tensors)
        rows = network.item_embeddings.index_select(0, step.distinct_items).requires_grad_()
        embeddings = l2_normalize(rows * network.direction_mask).index_select(0, step.positions)
        group_sizes = [step.inputs.shape[:2].numel(), len(step.cases), len(step.log_weights)]
        self._encoder_optimizer.zero_grad()
        self._compute_loss(step, embeddings.split(group_sizes)).backward()
        self._encoder_optimizer.param_groups[0]["lr"], embedding_learning_rate = step.learning_rates
        self._encoder_optimizer.step()
        assert rows.grad is not None
        table = network.item_embeddings
        self._embedding_optimizer.update_rows(table, step.distinct_items, rows.grad, embedding_learning_rate)

    def _compute_loss(self, step: StepInputs[Tensor], embeddings: Sequence[Tensor]) -> Tensor:
        """`embeddings` are those of the input items, of the targets, and of the negatives."""
        input_embeddings, target_embeddings, negative_embeddings = embeddings
        input_embeddings = input_embeddings.view(*step.inputs.shape[:2], -1)
        queries = self._network.encode_sequences(input_embeddings, step.inputs, self._dropout_scale)
        directions = queries[..., :EMBEDDING_DIM]
        by_step = directions, *loss.score_session_items(queries, input_embeddings, step.inputs[..., ITEM_COLUMN])
        queries, cosines, biases = (values.flatten(0, 1).index_select(0, step.cases) for values in by_step)
        target_biases = (biases * step.is_target).sum(1, keepdim=True)
        target_scores = (queries * target_embeddings).sum(1, keepdim=True) + target_biases
        scores = torch.cat([target_scores, (cosines + biases).where(step.is_negative, -torch.inf)], 1)
        use_bfloat16 = self._has_bfloat16 and len(step.cases) * len(negative_embeddings) >= MIN_BFLOAT16_LOGITS
        with torch.autocast(self._device.type, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            return loss.compute_sampled_softmax_loss(
                queries, scores, negative_embeddings, step.log_weights, step.accidental_hits, step.case_weights
            )


def build_step_inputs(
    batch: WindowBatch, negatives: Ints, log_weights: Floats, learning_rates: tuple[float, float], padded: bool
) -> StepInputs[np.ndarray]:
    """With `padded`, the arrays have one of a few shapes, since each needs its own graph. The gradient is the same."""
    if padded:
        row_count, step_count = batch.is_case.shape
        shape = round_up_size(row_count), round_up_size(step_count)
        batch = WindowBatch(_pad_array(batch.inputs, shape), _pad_array(batch.is_case, shape), batch.targets)
    is_target, is_negative, hits = loss.mask_session_items(batch, negatives)
    cases, targets = np.flatnonzero(batch.is_case), batch.targets
    case_weights = np.full(len(cases), 1 / len(cases), np.float32)
    if padded:
        # A padding case has no weight. There is at least one, for the padding hits to refer to.
        cases, targets, case_weights, is_target, is_negative = (
            _pad_array(each, [batch.is_case.size + 1])
            for each in (cases, targets, case_weights, is_target, is_negative)
        )
        hit_count = hits.shape[1]
        hits = _pad_array(hits, [2, round_up_size(max(MIN_PADDED_HIT_COUNT, hit_count))])
        hits[0, hit_count:] = batch.is_case.size
    items = np.concatenate([batch.inputs[..., ITEM_COLUMN].ravel(), targets, negatives])
    distinct_items, positions = np.unique(items, return_inverse=True)
    if padded:
        distinct_items = _pad_array(distinct_items, [len(items)])
    rates = np.array(learning_rates, np.float32)
    return StepInputs(
        batch.inputs, distinct_items, positions, cases, case_weights, is_target, is_negative, hits, log_weights, rates
    )


def _pad_array(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Append zeros until the leading dimensions of `values` are `shape`."""
    padded = np.zeros((*shape, *values.shape[len(shape) :]), values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded
