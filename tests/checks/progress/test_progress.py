"""A run that hangs says where, while it hangs. Stuck code waits for the warning."""

import bdb
import ctypes
import itertools
import multiprocessing
import threading
import time
from pathlib import Path

import lightning as L
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from lightning_guard import ProgressCheck
from lightning_guard.checks.progress import watchdog
from lightning_guard.checks.progress.last_resort import StackDump
from lightning_guard.checks.progress.stacks import frames_of
from lightning_guard.findings.run_verdict import judge
from lightning_guard.findings.stored_run import read_run
from tests.checks.anomaly.test_crashes import Files, both_hosts, labels_with, light
from tests.checks.learning.programs import Model, Validated, cross_entropy
from tests.checks.update.programs import code_at
from tests.support import alarms, in_fork, quiet_trainer

LIMIT = 0.5


class Hang:
    def __init__(self):
        self.warned = multiprocessing.get_context("fork").Event()
        self.guard = light(progress=ProgressCheck(stall_seconds=LIMIT), notify=self.notify)

    def notify(self, finding):
        run = read_run(".")
        Path("meanwhile").write_text(judge(run.status, run.findings).in_words())
        self.warned.set()

    def finding(self):
        """Return the first warning, after a test that all were withdrawn."""
        run = read_run(".")
        assert "progress/stalled" in Path("meanwhile").read_text()
        assert judge(run.status, run.findings).checks["progress"].outcome == "passed"
        assert "lightning_guard" not in [thread.name for thread in threading.enumerate()]
        finding = alarms(run.findings)[0]
        assert "warned.wait" in code_at(finding)
        return finding


@both_hosts
def test_a_step_that_hangs(train):
    def loss(model, x, y):
        if next(steps) == 5:
            hang.warned.wait(30)
        return cross_entropy(model, x, y)

    hang, steps = Hang(), itertools.count()
    train(hang.guard, Model(loss), labels_with())
    assert hang.finding().evidence["reason"] == "code"


@both_hosts
def test_a_worker_that_hangs(train):
    def read(row, x):
        if row == 60:
            hang.warned.wait(30)
        return x

    hang = Hang()
    train(hang.guard, Model(), DataLoader(Files(read), 8, num_workers=2))
    assert hang.finding().evidence["worker"] == 1


def test_the_rank_that_has_not_reached_the_collective():
    class Stuck(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if (trainer.global_rank, trainer.global_step) == (1, 4):
                hang.warned.wait(30)

    hang = Hang()
    trainer = quiet_trainer(hang.guard, Stuck(), strategy="ddp_fork", devices=2)
    trainer.fit(Model(), labels_with(rows=160))
    assert hang.finding().rank == 1


class Clock:
    """Drives a watchdog by hand, with the stack of the test itself."""

    def __init__(self, trainer):
        [self.dog] = [m for m in trainer.callbacks[0]._runner._monitors if hasattr(m, "_tick")]
        self.dog._stop()

    def passes(self, seconds):
        for _ in range(seconds + 1):
            self.dog._tick(1.0, frames_of(threading.get_ident()))


def stalls(hook, seconds, **options):
    """Let so many seconds pass in a hook, each time that it runs."""

    def slow(trainer, *args):
        Clock(trainer).passes(seconds(trainer))

    check = ProgressCheck(stall_seconds=10)
    callback = L.pytorch.callbacks.LambdaCallback(**{hook: slow})
    trainer = quiet_trainer(check, callback, max_epochs=3, **options)
    trainer.fit(Validated(), labels_with(rows=24), labels_with(rows=8))
    return [(each.cause, each.epoch) for each in alarms(check.findings)]


def test_what_runs_for_the_first_time_or_was_slow_before_may_take_longer():
    assert stalls("on_before_backward", lambda trainer: 25 * (trainer.global_step == 0)) == []
    assert stalls("on_validation_epoch_end", lambda trainer: 25) == []
    assert stalls("on_validation_epoch_end", lambda trainer: 25 * (trainer.current_epoch == 2)) == [
        ("stalled", 2)
    ]
    assert stalls("on_before_backward", lambda trainer: 12 * (trainer.global_step == 4)) == [
        ("stalled", 1)
    ]


def test_a_slow_checkpoint_is_no_stall():
    saving = L.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=4)
    check = ProgressCheck(stall_seconds=10)
    slow = L.pytorch.callbacks.LambdaCallback(on_save_checkpoint=lambda t, *_: Clock(t).passes(25))
    quiet_trainer(check, slow, saving, enable_checkpointing=True).fit(Model(), labels_with())
    assert check.findings == []


def test_a_debuggers_pause_is_no_stall():
    class Pausing(bdb.Bdb):
        def user_line(self, frame):
            self.clock.passes(100)
            self.set_continue()

    def pause(trainer):
        debugger = Pausing()
        debugger.clock = Clock(trainer)
        debugger.runcall(lambda: None)
        return 0

    assert stalls("on_train_epoch_start", pause) == []


def test_a_suspended_process_is_no_stall(monkeypatch):
    days, ticks = itertools.count(step=86_400), threading.Semaphore(0)
    monkeypatch.setattr(watchdog, "monotonic", lambda: ticks.release() or next(days))
    wait = L.pytorch.callbacks.LambdaCallback(
        on_train_end=lambda *_: [ticks.acquire() for _ in range(12)]
    )
    quiet_trainer(check := ProgressCheck(), wait).fit(Model(), labels_with())
    assert check.findings == []


def test_native_code_that_holds_the_gil_still_leaves_its_stacks():
    def run():
        def holds_the_gil(model, x, y):
            if model.global_step == 3:
                while not StackDump.is_armed:
                    time.sleep(0.01)
                ctypes.PyDLL(None).usleep(600_000)
            return cross_entropy(model, x, y)

        trainer = quiet_trainer(ProgressCheck(stall_seconds=0.3), logger=CSVLogger(".", "", ""))
        trainer.fit(Model(holds_the_gil), labels_with())

    in_fork(run)
    assert "holds_the_gil" in Path("guard/stacks-rank0.txt").read_text()


@both_hosts
def test_a_slow_loader_gets_one_note(train, monkeypatch):
    monkeypatch.setattr(watchdog, "_LONG_WAIT", 0.5)
    data = DataLoader(Files(lambda row, x: time.sleep(0.015) or x), 8)
    train(guard := light(), Model(), data)
    [note] = guard.findings
    assert (note.cause, note.severity) == ("slow_loader", "note")
    assert 0.5 <= note.evidence["wait_share"] <= 1
    assert "num_workers" in note.summary
