"""Handlers run on the real, sound state, and promptly."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_guard import AnomalyLocator, Guard, read_findings
from lightning_guard.engine import signals
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_loader
from tests.support import Notebook, in_fork, in_rerun, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
ROW = 2 * SIZE + 1


class Signalled(Model):
    """Gets a signal in one rerun, or else in a real step, after it has edited its buffers."""

    def __init__(self, number, rerun=1, real_step=None, then=lambda: None):
        super().__init__(log_loss, norm=True)
        self.number, self.rerun, self.real_step, self.then = number, rerun, real_step, then
        self.reruns = Notebook()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if in_rerun():
            self.reruns.append(self.global_step)
        is_due = len(self.reruns.read()) == self.rerun and in_rerun()
        if is_due or (self.global_step == self.real_step and not in_rerun()):
            signal.raise_signal(self.number)
            self.then()
        return loss


@pytest.fixture(autouse=True)
def handlers_put_back():
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def is_sound(path):
    return all(t.isfinite().all() for t in torch.load(path)["state_dict"].values())


@pytest.mark.parametrize("during", ["probe", "diagnosis"])
def test_slurm_requeues_with_a_sound_checkpoint(during):
    scontrol = Path("scontrol").resolve()
    scontrol.write_text('#!/bin/sh\necho "$@" > requeued.txt\n')
    scontrol.chmod(0o755)
    os.environ.update(PATH=str(scontrol.parent), SLURM_JOB_ID="1", SLURM_NTASKS="1")
    os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"), gradient=during == "probe")
    trainer = quiet_trainer(guard, plugins=[SLURMEnvironment()])
    trainer.fit(Signalled(signal.SIGUSR1), make_loader(bad=[ROW], value=-1))
    assert Path("requeued.txt").read_text() == "requeue 1\n"
    assert is_sound("hpc_ckpt_1.ckpt")
    assert guard.findings[-1].op == "log"


def test_what_a_handler_changes_stays_and_it_sees_the_real_model():
    module, seen = Signalled(signal.SIGUSR1, rerun=3), []

    def handle(*args):
        seen.append((module.net[1].num_batches_tracked.item(), len(module.reruns.read())))
        module.was_signalled = True

    signal.signal(signal.SIGUSR1, handle)
    quiet_trainer(guard := Guard()).fit(module, make_loader())
    assert (seen, module.was_signalled) == ([(0, 3)], True)
    assert [finding.cause for finding in guard.findings] == ["batch_coupled"]
    assert signal.getsignal(signal.SIGUSR1) is handle


def test_a_request_to_stop_ends_the_probes_and_the_run():
    module, trainer = Signalled(signal.SIGUSR1), quiet_trainer(Guard())
    signal.signal(signal.SIGUSR1, lambda *_: setattr(trainer, "should_stop", True))
    trainer.fit(module, make_loader())
    assert (trainer.global_step, len(module.reruns.read())) == (1, 1)


def test_a_handlers_exception_is_not_taken_for_ours():
    def handle(*args):
        raise TimeoutError("the user's own")

    signal.signal(signal.SIGUSR1, handle)
    with pytest.raises(TimeoutError, match="user's own"):
        quiet_trainer(Guard()).fit(Signalled(signal.SIGUSR1), make_loader())


def test_a_long_rerun_is_abandoned_for_a_signal(monkeypatch):
    def go_on_and_on():
        while True:
            torch.ones(1)

    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)
    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: handled.append(in_rerun()))
    quiet_trainer(guard := Guard()).fit(Signalled(signal.SIGUSR1, then=go_on_and_on), make_loader())
    assert handled == [False]
    assert [(f.cause, f.batch_idx) for f in guard.findings] == [("batch_coupled", 1)]


@pytest.mark.parametrize(
    ("when", "stored"),
    [({"rerun": 1}, [None]), ({"rerun": 2}, ["log"]), ({"rerun": 0, "real_step": 10}, [])],
    ids=["tracing", "seeking samples", "real step"],
)
def test_ctrl_c_keeps_the_last_checkpoint_and_what_is_known(when, stored, tmp_path):
    class Later(Signalled):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                loader.dataset.tensors[0][ROW, 0] = -1

    def run():
        saver = ModelCheckpoint(".", save_last=True, save_on_exception=True)
        options = {"max_epochs": 3, "enable_checkpointing": True}
        trainer = quiet_trainer(Guard(gradient=False), saver, **options)
        with pytest.raises(SystemExit):
            trainer.fit(Later(signal.SIGINT, **when, then=lambda: time.sleep(200)), loader)
        return trainer.global_step

    if "save_on_exception" not in ModelCheckpoint.__init__.__code__.co_varnames:
        pytest.skip("this Lightning does not save on an exception")
    loader = make_loader()
    assert in_fork(run) == 10
    assert is_sound("last.ckpt")
    assert [finding.op for finding in read_findings(tmp_path)] == stored


def test_a_handler_that_had_to_wait_gets_a_frame():
    lines = []
    signal.signal(signal.SIGUSR1, lambda number, frame: lines.append(frame.f_lineno))
    quiet_trainer(Guard()).fit(Signalled(signal.SIGUSR1), make_loader())
    assert len(lines) == 1
