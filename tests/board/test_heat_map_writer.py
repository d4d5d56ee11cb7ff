import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_guard.board import heat_map_tiles, heat_map_writer
from lightning_guard.board.heat_map_writer import LayerHistory


class LastRecords(dict):
    """Keeps what TensorBoard is sure to keep of a run: each tag's last record."""

    written_bytes = 0

    def record(self, name, record):
        text = json.dumps(record, allow_nan=False)
        self[name] = json.loads(text)
        self.written_bytes += len(text)

    def shown(self):
        shown = heat_map_tiles.assemble(self, heat_map_tiles.GRADIENTS)
        return shown | {
            "cells": heat_map_tiles.decode(shown["cells"]).reshape(-1, len(shown["names"]))
        }


@pytest.fixture
def run():
    return LastRecords()


PARAMETER_SETS = [("g.weight", "d.weight", "g.bias"), ("d.weight",), ("token", "g.bias")]
NORMS = st.one_of(st.floats(1e-30, 1e30), st.sampled_from([0.0, math.inf, math.nan]))
STEPS = st.tuples(
    st.sampled_from([0, 1, 1, 7, 100, 900]),
    st.sampled_from(PARAMETER_SETS),
    st.tuples(NORMS, NORMS, NORMS),
    st.booleans(),
)


@settings(max_examples=60)
@given(st.integers(0, 5000), st.lists(STEPS, min_size=1, max_size=30))
def test_the_map_matches_a_plain_reference_whenever_it_was_written(step, steps):
    run, seen = LastRecords(), []
    history = LayerHistory(run)
    for advance, names, norms, write in steps:
        step += advance
        history.add(step, names, norms[: len(names)])
        layers = {}
        for name, norm in zip(names, norms, strict=False):
            layers.setdefault(name.split(".")[0], []).append(norm)
        seen += [(step, layer, np.linalg.norm(parts)) for layer, parts in layers.items()]
        if write:
            history.write()
    history.write()

    shown = run.shown()
    assert (shown["first_step"], shown["last_step"]) == (seen[0][0], step)
    expected = np.full_like(shown["cells"], heat_map_tiles.NO_GRADIENT)
    for at, layer, norm in seen:
        cell = (at - seen[0][0]) // shown["steps_per_column"], shown["names"].index(layer)
        expected[cell] = np.maximum(expected[cell], norm)
    np.testing.assert_allclose(shown["cells"], expected, rtol=2**-8)


def test_a_long_run_keeps_a_spike_of_one_step_and_writes_little(run, monkeypatch):
    monkeypatch.setattr(heat_map_writer, "REFRESH_SECONDS", 0)  # as if every step were slow
    names = tuple(f"block{number}.weight" for number in range(50))
    calm, history = np.ones(50), LayerHistory(run)
    for step in range(20_000):
        history.add(step, names, calm * (1 + 63 * (np.arange(50) == 7)) if step == 777 else calm)

    shown = run.shown()
    assert shown["last_step"] > 19_500
    assert np.argwhere(shown["cells"] > 1).tolist() == [[777 // shown["steps_per_column"], 7]]
    assert shown["cells"].max() == 64
    assert run.written_bytes < 20_000 * 50 * 2 / 4


def test_quick_steps_and_repeated_writes_add_nothing_to_the_file(run):
    history = LayerHistory(run)
    history.write()
    history.add(0, (), [])
    history.add(0, ("a.weight",), [1.0])
    assert heat_map_tiles.assemble(run, heat_map_tiles.GRADIENTS) is None
    history.write()
    written = run.written_bytes
    history.write()
    assert run.written_bytes == written > 0


def test_a_rewound_run_starts_a_new_map(run):
    history = LayerHistory(run)
    for step in range(40):
        history.add(step, ("a.weight",), [8.0])
    history.write()
    history.add(0, ("a.weight",), [2.0])
    history.write()
    assert run.shown()["cells"].tolist() == [[2.0]]
