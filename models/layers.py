"""Small layers and tensor functions that models share."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

# cuDNN copies separate weights into one buffer at each call, which for these small matrices costs almost nothing.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def create_embeddings(row_count: int, dim: int, init_std: float = 0.01) -> nn.Parameter:
    """Row 0, the padding, is zero. It stays zero because no training batch contains it."""
    embeddings = init_std * torch.randn(row_count, dim)
    embeddings[0] = 0
    return nn.Parameter(embeddings)


def create_zero_embeddings(row_count: int, dim: int) -> nn.Embedding:
    """All rows start at zero, and row 0, for an unknown value, receives no gradient."""
    return nn.Embedding.from_pretrained(torch.zeros(row_count, dim), freeze=False, padding_idx=0)


def create_zero_linear(input_dim: int, output_dim: int) -> nn.Linear:
    layer = nn.Linear(input_dim, output_dim)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def gather_rows(embeddings: Tensor, indices: Tensor) -> Tensor:
    """Return `embeddings[indices]` with a sparse gradient. One loss must not also read the table densely."""
    return nn.functional.embedding(indices, embeddings, sparse=True)


def pool_embeddings(embeddings: Tensor, items: Tensor) -> Tensor:
    """Sum the rows of the padded `items` [batch, any] over the root of their count. Row 0 must be zero.

    The scaling gives long and short histories similar norms. `SparseBatch.pool_embeddings` is the form for training.
    """
    return torch.embedding(embeddings, items).sum(1) * (items > 0).float().sum(1, keepdim=True).clamp(min=1).rsqrt()


def apply_dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """This is several times faster on a CPU than torch's dropout, which draws its mask one element at a time."""
    return values * torch.rand_like(values).ge_(rate).mul_(1 / (1 - rate)) if training else values


def drop_indices(indices: Tensor, rate: float, training: bool) -> Tensor:
    """In training, replace a fraction `rate` of `indices` with 0, the index of an unknown value."""
    return indices * (torch.rand(indices.shape, device=indices.device) >= rate) if training else indices


def unbind_steps(values: Tensor) -> Sequence[Tensor]:
    """Split [batch, steps, ...] by step. The exported graph has a single step, which needs no copy."""
    return [values.squeeze(1)] if values.shape[1] == 1 else values.unbind(1)


def run_fused_rnn(
    kernel: Callable[..., tuple[Tensor, Tensor]],
    values: Tensor,
    state: Tensor,
    input_weights: Tensor,
    state_weights: Tensor,
    state_bias: Tensor,
) -> Tensor:
    """Return the state after each step of `values` [batch, steps, any]. `kernel` is `torch.gru` or `torch.rnn_tanh`."""
    weights = [input_weights, state_weights, torch.zeros_like(state_bias), state_bias]
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": True}
    return kernel(values, state.unsqueeze(0).contiguous(), weights, train=torch.is_grad_enabled(), **options)[0]


def l2_normalize(values: Tensor) -> Tensor:
    """This equals torch's `normalize` along the last dimension, but exports to fewer ONNX operators."""
    return values / torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp(min=1e-12)


def append_ones(queries: Tensor) -> Tensor:
    """Append a column of ones, which multiplies the bias column of the item embeddings."""
    return nn.functional.pad(queries, (0, 1), value=1)


def require_finite(*tensors: Tensor) -> None:
    if not all(tensor.sum().isfinite() for tensor in tensors):
        raise FloatingPointError("training gave weights that are NaN or infinite")
