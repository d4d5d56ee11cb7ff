"""Mutable state behind a random chain of containers, closures and objects comes back."""

import collections
import copy
import dataclasses
import functools
import random
import types

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_guard import verify_gradients


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class Holder:
    def __init__(self, inner):
        self.inner = inner

    def get(self):
        return self.inner


def in_a_module(inner):
    module = types.ModuleType("made_up")
    module.inner = inner
    return module


def in_a_global(inner):
    return eval("lambda: hidden", {"hidden": inner, "__name__": "made_up"})


def in_an_array(inner):
    array = np.empty(2, object)
    array[1] = inner
    return array


def identity(value):
    return value


# How to put something behind a link, and how to get it back.
LINKS = {
    "list": (lambda x: [0, x], lambda link: link[1]),
    "long list": (lambda x: [*range(3000), x], lambda link: link[-1]),
    "tuple": (lambda x: (x,), lambda link: link[0]),
    "dict": (lambda x: {"key": x}, lambda link: link["key"]),
    "long dict": (lambda x: dict.fromkeys(range(3000)) | {-1: x}, lambda link: link[-1]),
    "dict key": (lambda x: {Holder(x): 0}, lambda link: next(iter(link)).inner),
    "set": (lambda x: {Holder(x)}, lambda link: next(iter(link)).inner),
    "deque": (lambda x: collections.deque([x], 3), lambda link: link[0]),
    "chain map": (lambda x: collections.ChainMap({}, {"key": x}), lambda link: link["key"]),
    "read-only view": (lambda x: types.MappingProxyType({"key": x}), lambda link: link["key"]),
    "object": (Holder, lambda link: link.inner),
    "computed name": (Holder, lambda link: getattr(link, "INNER".lower())),
    "namespace": (lambda x: types.SimpleNamespace(inner=x), lambda link: link.inner),
    "slots": (Slotted, lambda link: link.inner),
    "class": (lambda x: type("Made", (), {"inner": [x]})(), lambda link: link.inner[0]),
    "bound method": (lambda x: Holder(x).get, lambda link: link()),
    "closure": (lambda x: lambda: x, lambda link: link()),
    "default": (lambda x: lambda kept=x: kept, lambda link: link()),
    "partial": (lambda x: functools.partial(identity, x), lambda link: link()),
    "module": (in_a_module, lambda link: link.inner),
    "global": (in_a_global, lambda link: link()),
    "object array": (in_an_array, lambda link: link[1]),
}
# How to make some state, change it, and read it.
STATES = {
    "list": (list, lambda s: s.append(1), list),
    "dict": (collections.Counter, lambda s: s.update("a"), dict),
    "set": (set, lambda s: s.add(len(s)), set),
    "attribute": (lambda: Holder(0), lambda s: setattr(s, "inner", s.inner + 1), Holder.get),
    "slot": (lambda: Slotted(0), lambda s: setattr(s, "inner", s.inner + 1), repr),
    "array": (lambda: np.zeros(50_000), lambda s: s.__iadd__(1), np.sum),
    "tensor": (lambda: torch.zeros(3), lambda s: s.add_(1), torch.Tensor.tolist),
    "data": (lambda: torch.zeros(3), lambda s: setattr(s, "data", s + 1), torch.Tensor.tolist),
    "random": (lambda: random.Random(0), lambda s: s.random(), random.Random.getstate),
    "numpy": (
        lambda: np.random.default_rng(0),
        lambda s: s.random(),
        lambda s: copy.deepcopy(s).random(),
    ),
}


@settings(max_examples=80)
@given(st.lists(st.sampled_from(sorted(LINKS)), max_size=9), st.sampled_from(sorted(STATES)))
def test_state_behind_any_chain_is_unchanged(chain, kind):
    make, change, read = STATES[kind]
    model, state = nn.Linear(3, 1), make()
    model.chain = [functools.reduce(lambda inner, link: LINKS[link][0](inner), chain, state)]

    def loss(model, batch):
        found = model.chain[0]
        for link in reversed(chain):
            found = LINKS[link][1](found)
        change(found)
        return model(batch).square().mean()

    before, batch = read(state), torch.randn(2, 3)
    assert verify_gradients(model, batch, loss)
    assert read(state) == before
    loss(model, batch)
    assert read(state) != before
