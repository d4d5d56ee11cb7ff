"""Randomness that cannot be held still is never the user's fault, and hides no plain sum."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_guard import verify_gradients


def seeded_mask(x):
    rng = np.random.default_rng(int(torch.randint(2**31, ())))
    return x * torch.from_numpy(rng.random(x.shape) > 0.3)


NOISES = {
    "randint": lambda x: x[torch.randint(len(x), (24,))],
    "either": lambda x: x[
        torch.randperm(len(x))[:3] if len(x) > 3 else torch.randint(len(x), (3,))
    ],
    "topk": lambda x: x[torch.rand(len(x)).topk(max(len(x) // 2, 1)).indices],
    "argmax": lambda x: x[torch.rand(len(x)).argmax()][None],
    "multinomial": lambda x: x[torch.ones(len(x)).multinomial(5, True)],
    "numpy": lambda x: x[np.random.choice(len(x), 5)],
    "python": lambda x: x[random.randrange(len(x)) :],
    "stratified": lambda x: x * ((torch.rand(()) + torch.arange(len(x)) / len(x)) % 1)[:, None],
    "sobol": lambda x: x + torch.quasirandom.SobolEngine(6, True).draw(len(x)),
    "antithetic": lambda x: x + torch.cat([e := torch.randn(len(x) // 2 + 1, 6), -e])[: len(x)],
    "a kernel's seed": seeded_mask,
}


@pytest.mark.parametrize("name", NOISES)
def test_no_alarm(name):
    def loss(model, batch):
        return model(NOISES[name](batch[0] + batch[1])).square().mean()

    batch = torch.randn(16, 6), torch.randn(16, 1)
    assert verify_gradients(nn.Linear(6, 3), batch, loss).finding.severity == "note"


def test_a_sum_over_shuffled_rows_is_still_a_sum():
    def loss(model, x):
        return model(x[torch.randperm(len(x))]).square().sum()

    report = verify_gradients(nn.Linear(6, 3), torch.randn(8, 6), loss)
    assert report.finding.cause == "sum_reduction"


def test_the_sentence_and_the_table_agree():
    def loss(model, x):
        return model(x).square().mean(1)[:8].mean()

    report = verify_gradients(nn.Linear(6, 3), torch.randn(16, 6), loss)
    assert "size 16, the gradient" in report.finding.evidence["facts"]["Worst"]
    assert f"by {report.table[-1]['error']:.3g} of" in report.finding.evidence["facts"]["Worst"]
