import numpy as np
import torch
from scipy.sparse import csr_array

from nextpick.models.common.autoencoder import ReconstructionLoss
from nextpick.models.common.sparse_batch import SparseBatch


def test_reconstruction_loss_counts_every_cell():
    rows = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [0, 3, 1, 0]], np.float32)
    layer, hidden = ReconstructionLoss(5, 4).requires_grad_(False), torch.randn(3, 5)
    layer.weights.normal_()
    expected = (hidden @ layer.weights.T - torch.from_numpy(rows)).square().sum()
    torch.testing.assert_close(layer(hidden, SparseBatch.from_csr(csr_array(rows), hidden.device)), expected)
