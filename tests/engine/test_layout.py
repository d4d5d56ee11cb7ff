from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate

from lightning_guard.engine.batches.layout import Layout, layouts
from lightning_guard.engine.batches.ragged import has_cross_references
from lightning_guard.engine.batches.tree import leaves
from tests.support import assert_identical

Pair = namedtuple("Pair", "inputs label")
GRID = torch.linspace(0, 1, 13)


@dataclass(frozen=True)
class Record:
    inputs: torch.Tensor
    names: list


def rows(ids, *shape):
    return torch.stack([torch.full(shape, float(n)) for n in ids])


def ragged(ids):
    return [torch.full((n + 2, 15), float(n)) for n in ids]


# Each builds the batch of the given samples from scratch, which is what `select` must equal.
FORMS = {
    "tensor": lambda ids: rows(ids, 11),
    "collated": lambda ids: default_collate([(rows([n], 11)[0], n, f"s{n}") for n in ids]),
    "named-tuple": lambda ids: Pair(rows(ids, 11, 12), rows(ids)),
    "two-views": lambda ids: [rows(ids, 11), -rows(ids, 11)],
    "tokenizer": lambda ids: UserDict(ids=rows(ids, 11).long(), mask=rows(ids, 11) > 1),
    "dataclass": lambda ids: Record(rows(ids, 11), [f"s{n}" for n in ids]),
    "numpy": lambda ids: {"x": rows(ids, 11).numpy(), "y": np.array(ids), "epoch": 3},
    "unbatched": lambda ids: {"x": rows(ids, 13), "y": rows(ids), "grid": GRID, "task": "a"},
    "time-major": lambda ids: (rows(ids, 11, 12).transpose(0, 1), rows(ids, 14)),
    "time-major-pair": lambda ids: (rows(ids, 11).T, rows(ids, 12).T),
    "ragged": lambda ids: (ragged(ids), rows(ids)),
    "only-ragged": ragged,
    "detection": lambda ids: (tuple(ragged(ids)), tuple({"boxes": box} for box in ragged(ids))),
    "list-of-pairs": lambda ids: list(zip(ragged(ids), ids, strict=True)),
    "words": lambda ids: ([["word"] * (n + 1) for n in ids], list(ids)),
    "strings": lambda ids: [f"s{n}" for n in ids],
}


def contents(batch):
    return dict(leaves(batch))


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=12)
@given(data=st.data(), size=st.integers(2, 9))
def test_selecting_equals_collating_those_samples(form, data, size):
    assume((form, size) != ("time-major-pair", 2))  # the same as two samples with two features
    samples = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=12))
    batch, expected = FORMS[form](list(range(size))), FORMS[form](samples)
    layout = layouts(batch, size)[0]
    selected = layout.select(batch, samples)
    assert (layout.size, type(selected)) == (size, type(expected))
    assert_identical(contents(selected), contents(expected))


@pytest.mark.parametrize("form", FORMS)
def test_the_size_is_found_without_a_loader(form):
    assert layouts(FORMS[form](list(range(6))))[0].size == 6


def test_packed_sequences():
    packed = pack_sequence(ragged(range(4)), enforce_sorted=False)
    selected = layouts((packed, rows(range(4))))[0].select(packed, [3, 0])
    assert_identical(selected, pack_sequence(ragged([3, 0]), enforce_sorted=False))


def test_a_member_can_have_the_size_by_coincidence():
    batch = {"x": rows(range(13), 13), "grid": GRID}
    assert Layout(13).is_ambiguous(batch)
    assert Layout(13).with_one_shared(batch)[0].select(batch, [0, 1])["grid"] is GRID


LENGTHS = torch.tensor([3, 1, 4, 2])
OWNERS = torch.arange(4).repeat_interleave(LENGTHS)


@pytest.mark.parametrize(
    ("members", "refers"),
    [
        pytest.param([torch.zeros(10), LENGTHS.cumsum(0) - LENGTHS], True, id="offsets"),
        pytest.param([torch.zeros(10, 5), LENGTHS], True, id="lengths"),
        pytest.param([torch.zeros(10, 5), OWNERS], True, id="graphs"),
        pytest.param([torch.cat([OWNERS[:, None], torch.rand(10, 5)], dim=1)], True, id="boxes"),
        pytest.param([pad_sequence(ragged(range(4)), True), LENGTHS], False, id="padded"),
        pytest.param([torch.arange(4), GRID], False, id="indices-and-grid"),
        pytest.param([torch.arange(3)], False, id="shared-positions"),
    ],
)
def test_members_that_index_each_other(members, refers):
    assert has_cross_references([torch.zeros(4), *members], Layout(4)) == refers
