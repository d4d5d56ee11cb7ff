import runpy

import pytest

from tests.support import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_sparse_embedding():
    model = example("sparse_embedding")(items=500, width=8, steps=60)
    assert model.largest_entry == 1
    assert model.errors[-1] < 0.6 * model.errors[0]


def test_hogwild_ends_near_the_serial_run():
    errors, distance = example("hogwild")(rows=500, steps=200, start_method="fork")
    assert errors["serial"] < 0.1 * errors["untrained"]
    assert errors["hogwild"] == pytest.approx(errors["serial"], rel=0.2)
    assert distance < 0.1
