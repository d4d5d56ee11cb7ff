"""A census against sizes that are known by construction."""

import gc
import weakref
from collections import OrderedDict, deque
from functools import lru_cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from lightning_guard import MemoryTracker
from lightning_guard.checks.memory.growth.curve import MOST_POINTS, ChartPoint, MemoryChart
from lightning_guard.checks.memory.growth.series import steady_slope
from lightning_guard.checks.memory.holders.census import Tier, take_census
from lightning_guard.checks.memory.holders.diff import compare
from lightning_guard.compat.autograd import SAVED_TENSORS_ARE_VISIBLE

SIZE = 40_000


def block():
    return torch.zeros(SIZE // 4)


def census_of(value):
    return take_census([("root", value, Tier.DATA)])


def weight(value, measure="bytes"):
    census = census_of(value)
    return census["root"].total[measure] if "root" in census else 0


def filled_cache(count, maxsize):
    cache = lru_cache(maxsize)(lambda key: block())
    for key in range(count):
        cache(key)
    return cache


class Slotted:
    __slots__ = ("content", "unset")

    def __init__(self):
        self.content = block()


CONTAINERS = {
    "list": lambda n: [block() for _ in range(n)],
    "deque of pairs": lambda n: deque((block(), k) for k in range(n)),
    "dict of arrays": lambda n: {k: np.zeros(SIZE, np.uint8) for k in range(n)},
    "ordered views": lambda n: OrderedDict((k, np.zeros(SIZE, np.uint8)[:1]) for k in range(n)),
    "set": lambda n: {b"%040000d" % k for k in range(n)},
    "slots": lambda n: [Slotted() for _ in range(n)],
    "half-filled slots": lambda n: [None] * 20 * n + [block() for _ in range(n)],
    "bounded cache": lambda n: filled_cache(n, 10_000),
    "unbounded cache": lambda n: filled_cache(n, None),
    "rows of shared storages": lambda n: [row for _ in range(n) for row in block().view(2, -1)],
    "one block many times": lambda n: [torch.zeros(n * SIZE // 4)] * 1000,
}


@pytest.mark.parametrize("count", [3, 600])
@pytest.mark.parametrize("name", CONTAINERS)
def test_each_block_counts_once_whether_sampled_or_not(name, count):
    assert weight(CONTAINERS[name](count)) == pytest.approx(count * SIZE, rel=0.08)


@pytest.mark.skipif(not SAVED_TENSORS_ARE_VISIBLE, reason="this torch hides what a graph saved")
def test_a_graph_counts_until_backward_frees_it():
    loss = (torch.ones((), requires_grad=True) * torch.ones(250_000)).sum()
    assert weight(loss, "graph") == pytest.approx(1e6, rel=0.01)
    loss.backward()
    assert weight(loss, "graph") == 0


def test_a_census_runs_none_of_the_users_code():
    calls = []

    class Trap(list):
        def __getattr__(self, name):
            calls.append(name)

        __len__ = __iter__ = __sizeof__ = __getitem__ = lambda self, *args: calls.append("dunder")

    def layer(x):
        calls.append("forward")
        return x.exp()

    output = checkpoint(layer, torch.ones(9, requires_grad=True), use_reentrant=False)
    assert weight([Trap([block()]), output]) > SIZE
    assert calls == ["forward"]


def test_a_census_does_not_prolong_a_generators_locals():
    def generate():
        shard = block()
        yield weakref.ref(shard)
        del shard
        yield

    generator = generate()
    shard = next(generator)
    assert "root.shard" in census_of(generator)
    next(generator)
    assert shard() is None


def test_what_our_own_objects_hold_is_never_counted():
    tracker = MemoryTracker()
    tracker.snapshot = block()
    gc.collect()
    assert weight([tracker, tracker.setup]) == 0


def test_growth_goes_to_the_deepest_path_that_lasts():
    root = {"fixed": block(), "history": {"train": [block()]}}
    before = census_of(root)
    root["history"]["train"] += [block() for _ in range(30)]
    (grower,) = compare(before, census_of(root))
    assert str(grower.after) == "root['history']['train']: list of 31 tensors"
    assert grower.gain["bytes"] == pytest.approx(30 * SIZE, rel=0.02)


@given(st.lists(st.floats(-0.07, 0.07), min_size=4, max_size=4), st.floats(1, 1e9))
def test_a_noisy_line_is_steady_and_one_that_has_levelled_off_is_not(noise, rate):
    line = [rate * (n + error) for n, error in enumerate(noise)]
    assert steady_slope(range(4), line).typical == pytest.approx(rate, rel=0.15)
    assert steady_slope(range(4), [*line[:3], line[2] + rate * noise[3]]) is None


def test_the_curve_stays_short_and_spans_the_run_evenly():
    curve = MemoryChart()
    for second in range(20_000):
        curve.add(ChartPoint(second, second, "train", 1, None, None))
    seconds = curve.record()["seconds"]
    assert MOST_POINTS / 2 <= len(seconds) <= MOST_POINTS
    assert (seconds[0], seconds[-1]) == (0, 19_999)
    assert max(np.diff(seconds)) < 20_000 / 50
