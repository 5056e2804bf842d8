"""Tokens are drawn as often as stock's processors of logits say."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vl_lightning import Generation
from vl_lightning.model.choosing import Chooser
from vl_lightning.model.decoding import Draft

SIZE, DRAWS = 300, 2000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (2, 5, 1), (2, 0, 0.6), (3, 40, 0.8)]
)
def test_evenly_spread_numbers_give_each_token_its_share(temperature, top_k, top_p):
    logits = 3 * torch.randn(1, SIZE, generator=torch.Generator().manual_seed(0))
    banned = np.isin(np.arange(SIZE), [0, int(logits.argmax()), SIZE - 1])
    chooser = Chooser(Generation(1, temperature, top_p, top_k), SimpleNamespace(banned=lambda size: banned))
    numbers = [*np.linspace(0, 1, DRAWS - 1, endpoint=False), 1 - 2**-24]
    chooser.prepare([Draft(0, 0, np.array([number]), []) for number in numbers], 1, torch.device("cpu"))
    ids, (log_probs, entropies) = chooser(logits.repeat(DRAWS, 1), 0)

    allowed = expected = TemperatureLogitsWarper(float(temperature))(
        None, logits.masked_fill(torch.tensor(banned), -torch.inf)
    )
    for warper in (TopKLogitsWarper(top_k or SIZE), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    shares = expected.softmax(dim=1)[0]
    assert (torch.bincount(ids, minlength=SIZE) / DRAWS - shares).abs().max() < 2 / DRAWS and shares[ids].min() > 0
    torch.testing.assert_close(log_probs[:, 0], (logits[0] / temperature).log_softmax(dim=0)[ids], atol=1e-4, rtol=0)
    assert float(entropies[0]) == pytest.approx(float(torch.special.entr(allowed.softmax(dim=1)).sum()), abs=1e-4)


def test_the_penalty_covers_the_prompt_and_what_is_chosen_between_two_looks():
    chooser = Chooser(Generation(repetition_penalty=10.0), vocabulary=None)
    chooser.prepare([Draft(0, 0, np.zeros(0), [0], [1])], 3, torch.device("cpu"))
    logits = torch.tensor([[9.0, 8, 7, 6, 5, 4]])
    assert [int(chooser(logits.clone(), step)[0]) for step in range(3)] == [2, 3, 4]
