import copy
import cProfile
import queue
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import CatMetric, MeanMetric

from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.hosts.trainer.step import TrainerStep
from tests.support import assert_identical

CPU = torch.device("cpu")
SEEN = []


class Helper:
    def __init__(self):
        self.count, self.array = 0, np.zeros(3)


class Messy(nn.Module):
    """Its forward pass changes everything that it can reach."""

    def __init__(self):
        super().__init__()
        self.linear, self.teacher = nn.Linear(3, 3), nn.Linear(3, 3)
        self.norm, self.table = nn.BatchNorm1d(3), nn.Embedding(4, 3, max_norm=0.1)
        self.mean, self.everything = MeanMetric(), CatMetric()
        self.register_buffer("bank", torch.zeros(100_000))
        self.recent, self.nested, self.helper = deque([0], maxlen=1), {"losses": []}, Helper()
        self.noise = np.random.default_rng(0), torch.Generator(), random.Random(0)

    def forward(self, x):
        x = x + self.noise[0].normal() + torch.rand(3, generator=self.noise[1])
        x = x + self.noise[2].random() + torch.rand(3) + np.random.rand() + random.random()
        self.teacher.weight.data.mul_(0.5)
        self.teacher.bias.data = self.teacher.bias.data + 1
        self.teacher.requires_grad_(False)
        self.linear.register_forward_hook(lambda module, inputs, output: 2 * output)
        self.bank += 1
        loss = (self.norm(self.linear(x)) * self.teacher(x) + self.table(torch.tensor(1))).sum()
        loss = loss * self.bank[0] + self.helper.count + self.helper.array.sum()
        self.mean(loss.detach())
        self.everything.update(loss.detach())
        self.recent.append(loss)
        self.nested["losses"].append(loss)
        self.helper.count += 1
        self.helper.array += 1
        self.added = True
        SEEN.append(loss)
        return loss


def test_attempts_are_alike_and_leave_no_trace():
    module, x = Messy(), torch.randn(4, 3)
    module.linear.bias.grad = gradient = torch.ones(3)
    before, attributes = copy.deepcopy(module.state_dict()), set(vars(module))
    results = []
    with Sandbox(TrainerStep(module), CPU) as sandbox:
        for _ in range(3):
            with sandbox.attempt() as parameters:
                (loss := module(x)).backward()
                gradients = {name: p.grad for name, p in parameters.items()}
            results.append((loss.item(), gradients))
    assert_identical(results[1:], results[:-1])
    assert_identical(module.state_dict(), before)
    assert module.linear.bias.grad is gradient
    assert (module.mean.update_count, module.everything.value, SEEN) == (0, [], [])
    assert (list(module.recent), module.nested, set(vars(module))) == (
        [0],
        {"losses": []},
        attributes,
    )
    assert module.teacher.weight.requires_grad
    assert module(x).item() == results[0][0]
    SEEN.clear()


def filled_queue():
    items = queue.SimpleQueue()
    items.put(1)
    return items


@pytest.mark.parametrize(
    ("source", "draw"), [(lambda: iter([1]), next), (filled_queue, lambda q: q.get())]
)
def test_nothing_is_drawn_that_cannot_be_put_back(source, draw):
    def step():
        return draw(module.sources["extra"])

    module = nn.Linear(1, 1)
    module.sources = {"extra": source()}
    with (
        pytest.raises(CannotRerun, match=r"`sources\.extra`"),
        Sandbox(TrainerStep(module), CPU) as box,
        box.attempt(),
    ):
        step()
    assert step() == 1


def test_a_profiler_of_the_users_goes_on_afterwards():
    module, profiler = nn.Linear(1, 1), cProfile.Profile()

    def afterwards():
        pass

    with profiler:
        with Sandbox(TrainerStep(module), CPU) as sandbox, sandbox.attempt():
            module(torch.ones(1))
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profiler.getstats()]


def test_what_is_too_large_to_copy_is_refused_only_if_the_step_names_it(monkeypatch):
    def step():
        module.table[0] += 1

    monkeypatch.setattr("lightning_guard.engine.rerun.budget.free_memory", lambda: 10**7)
    module = nn.Linear(1, 1)
    module.table = np.zeros(10**6)
    with Sandbox(TrainerStep(module), CPU) as sandbox:
        with sandbox.attempt():
            module(torch.ones(1))
        with pytest.raises(CannotRerun, match="`table`, which is too large"), sandbox.attempt():
            step()
    assert not module.table.any()


def test_a_dict_that_computes_its_items_is_left_alone():
    class Factories(dict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    module = nn.Linear(1, 1)
    module.activations = Factories(relu=nn.ReLU)
    with Sandbox(TrainerStep(module), CPU) as sandbox, sandbox.attempt():
        module.activations["tanh"] = nn.Tanh
    assert dict(module.activations.items()) == {"relu": nn.ReLU}
