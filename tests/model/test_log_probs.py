"""Per-token log-probabilities, under any gradient that an objective sends back."""

import pytest
import torch
from torch import nn

from vl_lightning.model import log_probs


@pytest.mark.parametrize("trains", ["", "matrix", "rows"])
def test_values_and_gradients_equal_those_of_the_full_logits(trains, monkeypatch):
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 4 * 50)
    torch.manual_seed(0)
    hidden, labels = torch.randn(11, 8, requires_grad=True), torch.tensor([3, 7, *range(20, 29)])
    matrix = nn.Parameter(torch.randn(50, 8), requires_grad=trains == "matrix")
    rows, row_ids = (torch.randn(2, 8, requires_grad=True), torch.tensor([7, 49])) if trains == "rows" else (None, None)
    inputs = [tensor for tensor in (hidden, matrix, rows) if tensor is not None and tensor.requires_grad]

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        actual, correct = log_probs.LogProbs(matrix)(hidden, labels, rows, row_ids)
    assert not [shape for shape in saved if 50 in shape and shape != matrix.shape]

    logits = hidden @ (matrix if rows is None else matrix.index_copy(0, row_ids, rows)).T
    expected = logits.log_softmax(1)[range(11), labels]
    assert correct.tolist() == (logits.argmax(1) == labels).tolist()
    direction = torch.randn(11)
    results = [(values, *torch.autograd.grad(values, inputs, direction)) for values in (actual, expected)]
    torch.testing.assert_close(*results)


def test_logits_beyond_the_range_of_exp_give_the_values_and_gradients_of_log_softmax():
    hidden = torch.tensor([[500.0, 499.0, -500.0], [500.0, 499.0, -500.0], [-500.0, -501.0, -502.0]])
    hidden.requires_grad_()
    matrix, labels = nn.Parameter(torch.eye(3)), torch.tensor([1, 2, 0])
    actual, _ = log_probs.LogProbs(matrix)(hidden, labels)
    expected = (hidden @ matrix.T).log_softmax(1)[range(3), labels]
    results = [(values, *torch.autograd.grad(values.sum(), [hidden, matrix])) for values in (actual, expected)]
    torch.testing.assert_close(*results)
