"""Neither a rerun nor a checkpoint of ours changes a file or native state of the user's."""

import csv
import ctypes
import os
import signal
import sqlite3
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_guard import AnomalyLocator, GradientMeanCheck, Guard, GuardError
from tests.checks.anomaly.programs import SIZE, Model, fault, log_loss, make_loader, plain_loss
from tests.support import Notebook, assert_identical, in_rerun, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")
ROW = 2 * SIZE + 1


def safetensors_file():
    save_file = pytest.importorskip("safetensors.torch").save_file

    def write(features):
        save_file({"x": features}, f"{time.time_ns()}.safetensors")

    return write, lambda: len(list(Path().glob("*.safetensors")))


def torch_file():
    def write(features):
        os.makedirs(folder := f"dump_{time.time_ns()}")
        torch.save(features, f"{folder}.pt")

    return write, lambda: len(list(Path().glob("dump_*"))) / 2


def appended_file():
    def write(features):
        with open("log.txt", "a") as file:
            print(len(features), file=file)

    return write, lambda: len(Path("log.txt").read_text().split())


def open_file():
    file = open("log.csv", "a+", buffering=1)  # noqa: SIM115
    rows = csv.writer(file)

    def write(features):
        rows.writerow([len(features)])
        file.write("again\n")

    return write, lambda: file.close() or len(Path("log.csv").read_text().split()) / 2


def database():
    connection = sqlite3.connect("log.db", isolation_level=None)
    connection.execute("create table steps (size)")

    def write(features):
        connection.execute("insert into steps values (?)", [len(features)])

    return write, lambda: len(connection.execute("select * from steps").fetchall())


@pytest.mark.parametrize(
    "effect", [safetensors_file, torch_file, appended_file, open_file, database]
)
def test_each_effect_happens_once_and_a_nan_still_gets_its_line(effect):
    write, count = effect()

    def loss(module, features, targets):
        write(features)
        return log_loss(module, features, targets)

    finding = fault(Model(loss), make_loader(bad=[ROW], value=-1), Guard())
    assert (finding.op, finding.samples) == ("log", [1])
    assert count() == 3


def c_generator():
    library = ctypes.CDLL(None)
    return library.srand, lambda: library.rand() / 2**31


def numba_generator():
    njit = pytest.importorskip("numba").njit
    return njit(lambda seed: np.random.seed(seed)), njit(lambda: np.random.random())


@pytest.mark.parametrize("generator", [c_generator, numba_generator])
def test_a_native_generator_is_left_alone(generator):
    seed, draw = generator()
    guard, states = Guard(), []
    for callbacks in [guard], []:
        seed(0)
        trainer = quiet_trainer(*callbacks)
        trainer.fit(Model(lambda m, x, y: plain_loss(m, x * draw(), y)), make_loader())
        states.append(run_state(trainer))
    assert [(each.check, each.cause) for each in guard.findings] == [("gradient", "not_checked")]
    assert_identical(*states)


def test_scipy_is_no_obstacle():
    from scipy.optimize import linear_sum_assignment

    def loss(module, features, targets):
        linear_sum_assignment(np.eye(2))
        return plain_loss(module, features, targets)

    quiet_trainer(guard := Guard()).fit(Model(loss), make_loader(2))
    assert [finding.cause for finding in guard.findings] == ["verified"]


def test_a_cuda_graph_is_not_replayed(monkeypatch):
    replays = Notebook()

    def replay(graph):
        replays.append(in_rerun())

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)

    def loss(module, features, targets):
        torch.cuda.CUDAGraph.replay(None)
        return plain_loss(module, features, targets)

    quiet_trainer(check := GradientMeanCheck()).fit(Model(loss), make_loader(2))
    assert "replays a CUDA graph" in check.findings[0].summary
    assert replays.read() == [False, False]


@pytest.mark.parametrize("is_native", [False, True])
def test_our_checkpoint_overwrites_no_export_and_keeps_what_the_hook_adds(is_native):
    save = pytest.importorskip("safetensors.torch").save_file if is_native else torch.save

    class Exporting(Model):
        def on_save_checkpoint(self, checkpoint):
            save(self.net.state_dict(), "best.bin")
            checkpoint["vocabulary"] = ["a", "b"]

    Path("best.bin").write_text("the best model")
    trainer = quiet_trainer(AnomalyLocator(), ModelCheckpoint(), enable_checkpointing=True)
    with pytest.raises(GuardError) as caught:
        trainer.fit(Exporting(), make_loader(bad=[ROW]))
    assert Path("best.bin").read_text() == "the best model"
    assert torch.load(caught.value.finding.evidence["checkpoint"])["vocabulary"] == ["a", "b"]


def test_a_skip_keeps_what_a_signal_handler_did_during_the_diagnosis():
    class Preempted(Model):
        def training_step(self, batch, batch_idx):
            self.steps += 1
            if in_rerun():
                signal.raise_signal(signal.SIGUSR2)
            return super().training_step(batch, batch_idx)

        def handle(self, *args):
            self.must_leave = True
            self.signals.append(self.steps)

    module = Preempted()
    module.steps, module.must_leave, module.signals = 0, False, []
    previous = signal.signal(signal.SIGUSR2, module.handle)
    try:
        quiet_trainer(AnomalyLocator(on_finding="skip")).fit(module, make_loader(4, [ROW]))
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert (module.must_leave, bool(module.signals), module.steps) == (True, True, 3)
