import numpy as np
import pytest
import torch

from nextpick.models.base import EMBEDDING_DIM
from nextpick.models.sequential.loss import (
    LOGIT_SCALE,
    NegativeSampler,
    compute_sampled_softmax_loss,
    find_accidental_hits,
    score_session_items,
)
from nextpick.models.sequential.network import REPEAT_BIAS_COUNT, score_all_items
from nextpick.models.sequential.windows import WindowBatch


def test_training_and_serving_give_session_items_equal_scores():
    generator, items = torch.Generator().manual_seed(0), torch.tensor([[1, 2, 1, 3, *[2] * 9, 1]])
    embeddings = torch.randn(4, EMBEDDING_DIM, generator=generator)
    queries = torch.randn(1, 14, EMBEDDING_DIM + REPEAT_BIAS_COUNT, generator=generator)
    training_scores = sum(score_session_items(queries, embeddings[items], items))[0]
    recent_items = WindowBatch(items.numpy()[..., None], np.ones((1, 14), bool), None).get_recent_items()
    serving_scores = score_all_items(queries[0], embeddings, torch.from_numpy(recent_items))[:, items[0]]
    torch.testing.assert_close(training_scores, serving_scores, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("item_count", "tolerance"), [(100, 1e-4), (20_000, 0.05)])
def test_sampled_loss_estimates_the_full_softmax(item_count, tolerance):
    generator, targets = torch.Generator().manual_seed(0), np.arange(1, 51)
    table, queries = (
        torch.nn.functional.normalize(torch.randn(n, 64, generator=generator)) for n in (item_count + 1, 50)
    )
    sampler = NegativeSampler(1000 // np.arange(1, item_count + 2), power=0.5, max_count=2048)
    negatives, log_weights = sampler.sample_items(np.random.default_rng(0), 2048)
    hits, target_scores = (
        torch.from_numpy(find_accidental_hits(targets, negatives)),
        (queries * table[targets]).sum(1, True),
    )
    loss = compute_sampled_softmax_loss(queries, target_scores, table[negatives], torch.from_numpy(log_weights), hits)
    expected = torch.nn.functional.cross_entropy(LOGIT_SCALE * queries @ table[1:].T, torch.arange(50))
    assert loss.item() == pytest.approx(expected.item(), abs=tolerance)


def test_sampled_loss_has_the_gradient_of_the_full_softmax():
    generator, cases = torch.Generator().manual_seed(0), torch.arange(5)
    table, queries = ((torch.randn(n, 16, generator=generator) / 8).requires_grad_() for n in (30, 5))
    target_scores = (queries * table[:5]).sum(1, True)
    sampled = compute_sampled_softmax_loss(queries, target_scores, table, torch.zeros(30), torch.stack([cases, cases]))
    full = torch.nn.functional.cross_entropy(LOGIT_SCALE * queries @ table.T, cases)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [table, queries]) for loss in (sampled, full)))
