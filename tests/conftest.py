import gc
import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import pytest
import torch
from hypothesis import settings

from lightning_guard.findings.errors import DegradedWarning
from tests.checks.memory.isolation import in_fork

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
for namespace in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(namespace).setLevel(logging.ERROR)

ACCELERATORS = ["cpu"]
ACCELERATORS += ["cuda"] if torch.cuda.is_available() else []
ACCELERATORS += ["mps"] if torch.backends.mps.is_available() else []


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Spare each collection, and each fork, a walk through all that earlier tests have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    """Run a test on every accelerator that this machine has."""
    return request.param


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test a seed and a working directory, and undo what Lightning puts in os.environ."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    L.seed_everything(0, verbose=False)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True)
def our_failures_fail_the_test(monkeypatch):
    """A real run survives them, even where warnings are errors. Forked ranks inherit this."""
    show = warnings.showwarning

    def fail_or_show(message, category, *args, **kwargs):
        if category is DegradedWarning:
            pytest.fail(str(message))
        show(message, category, *args, **kwargs)

    monkeypatch.setattr(warnings, "showwarning", fail_or_show)


@pytest.fixture(scope="session")
def clean_interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
        yield interpreter


@pytest.fixture
def isolate(clean_interpreter, tmp_path):
    """Call a function in a fork of an unused interpreter, whose heap no other test has shaped."""

    def call(function, *args, **kwargs):
        return clean_interpreter.submit(in_fork, tmp_path, function, args, kwargs).result()

    return call


@pytest.fixture
def fresh_accelerator():
    """Accelerate keeps its settings for the whole process."""
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
