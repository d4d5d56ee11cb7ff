"""What tests of every part need: a quiet Trainer, the fault cases, and an exact comparison."""

import ast
import json
import multiprocessing
import os
import random
import runpy
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_guard.engine.refusals import current
from lightning_guard.engine.runner import Runner

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
needs_fsdp2_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on a CPU"
)


class ForkedModelParallel(ModelParallelStrategy):
    """A forked rank cannot hand sharded weights back, so the module deletes them `on_fit_end`."""

    def _configure_launcher(self):
        self._launcher = L.pytorch.strategies.launchers._MultiProcessingLauncher(self, "fork")


def quiet_trainer(*callbacks, **options):
    """Return a Trainer that writes only our findings, into the test's working directory."""
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "default_root_dir": Path.cwd(),
    }
    if "max_steps" not in options:
        defaults["max_epochs"] = 1
    return L.Trainer(callbacks=list(callbacks), **(defaults | options))


def in_rerun():
    return current.is_running


def alarms(findings):
    return [finding for finding in findings if finding.severity != "note"]


class Case:
    """A small program in `tests/cases`, with its model-labelled truth."""

    def __init__(self, path):
        self.path = path
        self.name = path.stem

    @classmethod
    def all(cls, check, healthy):
        paths = sorted((CASES / check).glob("*.py"))
        return [cls(path) for path in paths if path.stem.startswith("healthy_") == healthy]

    @classmethod
    def named(cls, name):
        return cls(CASES / f"{name}.py")

    def load(self):
        """Return the truth, the module, `fit`'s arguments and the Trainer's."""
        program = runpy.run_path(str(self.path))
        return program["TRUTH"], *program["build"]()

    def culprit_line(self):
        lines = self.path.read_text().splitlines()
        return next((n for n, text in enumerate(lines, 1) if text.endswith("# culprit")), None)

    def assert_as_pinned(self, finding):
        """Programs rely on a finding's cause, line and evidence keys, so none may change."""
        pins = json.loads((CASES / "pinned.json").read_text())
        if pinned := pins.get(f"{self.path.parent.name}/{self.name}"):  # a new case has none
            assert finding.cause == pinned["cause"]
            assert pinned["line"] in (None, finding.line)
            assert set(pinned["evidence"].split()) <= finding.evidence.keys()

    def __str__(self):
        return self.name


def run_state(trainer):
    """Return everything that watching must leave bit-identical."""
    return {
        "module": trainer.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "metrics": dict(trainer.callback_metrics),
        "global_step": trainer.global_step,
        "random": (torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]),
    }


def assert_identical(actual, expected, place="state"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), place
        for key in expected:
            assert_identical(actual[key], expected[key], f"{place}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{place}[{index}]")
    elif isinstance(expected, (torch.Tensor, np.ndarray)):
        exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
        if isinstance(expected, np.ndarray):
            np.testing.assert_array_equal(actual, expected, err_msg=place)
        else:
            torch.testing.assert_close(actual, expected, **exactly, msg=lambda m: f"{place}: {m}")
    else:
        assert actual == expected, place


def in_new_process(function):
    """Call a test module's function from a script, which Lightning can relaunch."""
    script = Path(f"{function.__name__}.py")
    script.write_text(
        f"from {function.__module__} import {function.__name__} as main\n"
        'if __name__ == "__main__":\n    main()\n'
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=280
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert "DegradedWarning" not in result.stderr, result.stderr[-6000:]
    return result


def in_fork(function, *args):
    """Return `function(*args)` from a process of its own, whose globals then start fresh."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        try:
            sender.send((None, function(*args)))
        except BaseException:
            sender.send((traceback.format_exc(), None))

    process = context.Process(target=child)
    process.start()
    sender.close()
    try:
        assert receiver.poll(120), "the process hung"
        failure, result = receiver.recv()
    finally:
        process.kill()
        process.join()
    assert failure is None, failure
    return result


class Saboteur:
    """Makes one contained call fail, before its work or after it.

    A handler does the same work for most batches, so only its first two calls are numbered.
    """

    def __init__(self, number, is_late):
        self.calls, self.number, self.is_late = 0, number, is_late
        self.safely, self.seen = Runner.safely, Counter()

    def __enter__(self):
        Runner.safely = lambda runner, work, *a: self.safely(runner, self.failing(work), *a)
        return self

    def __exit__(self, *exception):
        Runner.safely = self.safely

    def failing(self, work):
        def call(*args):
            self.seen[work.__qualname__] += 1
            is_numbered = self.seen[work.__qualname__] <= 2
            self.calls += is_numbered
            is_due = is_numbered and self.calls == self.number
            if self.is_late or not is_due:
                work(*args)
            if is_due:
                raise RuntimeError("injected")

        return call


class Notebook:
    """A list that a rerun cannot take back, since it is kept in a file without a name."""

    def __init__(self):
        with tempfile.TemporaryFile() as file:
            self.descriptor = os.dup(file.fileno())

    def append(self, value):
        os.write(self.descriptor, f"{value!r}\n".encode())

    def read(self):
        return list(
            map(ast.literal_eval, os.pread(self.descriptor, 2**20, 0).decode().splitlines())
        )
