"""The tracker as a callback: what it logs, where it runs, and that it does no harm."""

import gc
import os
import pickle
import random
import signal
import sys
import threading
import time
import tracemalloc
import weakref

import lightning as L
import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Dataset

from lightning_guard import MemoryTracker, UpdateCheck
from lightning_guard.checks.memory.sample import workers as loaders
from lightning_guard.compat import os_counters
from tests.checks.memory.programs import MB, Model, endless, fit, keep, loader, tab_records
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")


class Scalars(Logger):
    name, version = "scalars", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({key.removeprefix("guard/memory/"): n for key, n in metrics.items()})

    def log_hyperparams(self, params):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [({"on_finding": "skip"}, "'raise', 'stop', 'warn'"), ({"ignore": ["leak"]}, "'native'")],
)
def test_a_wrong_option_lists_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        MemoryTracker(**options)


def ignoring():
    return fit(
        Model(keep),
        tracker=MemoryTracker(on_finding="raise", ignore="retained_objects"),
        max_epochs=12,
    )


def test_an_ignored_cause_does_not_come_back_as_another(isolate):
    assert isolate(ignoring) == []


def logged_with_workers():
    class Slow(Dataset):
        samples = np.ones((40, 5 * MB), np.uint8)

        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.02)
            return self.samples[index, :100_000]

    logger, before = Scalars(), os_counters.footprint(os.getpid()).resident
    fit(train=DataLoader(Slow(), 4, num_workers=2, prefetch_factor=3), logger=logger, max_epochs=1)
    return logger.rows[0], before / MB


def test_the_first_epoch_logs_every_figure_and_counts_shared_pages_once(isolate):
    row, before = isolate(logged_with_workers)
    assert row["workers_count"] == 2
    assert row["prefetch_mb"] == pytest.approx(2 * 3 * 0.4)
    assert row["main_mb"] == pytest.approx(before, abs=40)
    assert 2 < row["largest_worker_mb"] < row["workers_mb"] < 80  # not the 200 MB that they share
    assert row["total_mb"] == pytest.approx(row["main_mb"] + row["workers_mb"])
    assert row["data_wait_ms"] > 5
    assert row["open_files_count"] > 3
    assert row.keys() >= {"shared_mb", "pinned_mb", "allocated_mb", "room_mb"}


def recorded():
    logger = TensorBoardLogger(".")
    fit(Model(keep), loader(workers=1), logger=logger, max_epochs=5)
    return tab_records(logger)


def test_the_tab_gets_the_curve_and_after_a_finding_the_forecast(isolate):
    first, *_, last = isolate(recorded)
    assert first["forecast"] is None
    assert last.keys() - {"run_id"} == {
        "seconds",
        "steps",
        "phases",
        "processes",
        "allocated",
        "ranks",
        "limit_bytes",
        "forecast",
    }
    columns = [last["seconds"], last["steps"], last["phases"], *last["processes"].values()]
    assert len(set(map(len, columns))) == 1
    assert set(last["phases"]) == {"train", "validation"}
    assert last["steps"][-1] == 50
    assert last["processes"]["main"][-1] - last["processes"]["main"][0] > 40 * MB
    assert last["limit_bytes"] <= psutil.virtual_memory().total
    assert last["forecast"].keys() == {"bytes_per_second", "seconds_to_limit", "finishes_first"}
    assert last["forecast"]["finishes_first"] is True


def noisy_run(tracked):
    """Leak in workers that use every random stream, so that a census runs inside them."""
    signals = []

    class Noise(Dataset):
        def __init__(self):
            self.kept = []

        def __len__(self):
            return 12

        def __getitem__(self, index):
            keep(self)
            os.kill(os.getpid(), signal.SIGUSR1)
            return torch.tensor(
                [index, random.random(), np.random.rand(), torch.rand(()), len(signals)]
            )

    class Recorder(Model):
        def training_step(self, batch, batch_idx):
            self.kept.append(batch.tolist())
            return super().training_step(batch, batch_idx)

    L.seed_everything(0, workers=True, verbose=False)
    signal.signal(signal.SIGUSR1, lambda *args: signals.append(1))
    tracker, model = MemoryTracker(), Recorder()
    train = DataLoader(Noise(), shuffle=True, num_workers=2, persistent_workers=True)
    trainer = quiet_trainer(*[tracker] * tracked, max_epochs=5, limit_val_batches=0)
    trainer.fit(model, train)
    state = pickle.dumps([run_state(trainer), model.kept, train.worker_init_fn.func.__name__])
    return state, len(tracker.findings)


def test_order_seeds_and_signal_handlers_are_those_of_a_plain_run(isolate):
    (tracked, findings), (plain, _) = isolate(noisy_run, True), isolate(noisy_run, False)
    assert findings == 1
    assert_identical(pickle.loads(tracked), pickle.loads(plain))


def leftovers(failing):
    def explode(self):
        if failing and self.global_step == 15:
            raise ValueError

    def run(*callbacks):
        model, train = Model(explode), loader(workers=1, worker_init_fn=int)
        trainer = quiet_trainer(*callbacks, max_epochs=2)
        try:
            trainer.fit(model, train, loader(2))
        except ValueError:
            assert failing
        owners = (train, trainer.strategy, trainer.fit_loop.epoch_loop.val_loop)
        return [sorted(vars(owner)) for owner in owners], train.worker_init_fn, weakref.ref(model)

    def context():
        gc.collect()
        threads = [thread for thread in threading.enumerate() if "Feeder" not in thread.name]
        sockets = [each for each in psutil.net_connections("unix") if each.pid == os.getpid()]
        return len(threads), len(sockets), signal.getsignal(signal.SIGTERM)

    *plain, _ = run()
    before = context()
    *tracked, model = run(MemoryTracker())
    return plain == tracked, context() == before, model() is None


@pytest.mark.parametrize("failing", [False, True])
def test_nothing_is_left_behind(isolate, failing):
    assert isolate(leftovers, failing) == (True, True, True)


def with_denied_readings(name):
    original, calls = getattr(os_counters, name), []

    def sometimes(*args):
        calls.append(name)
        if len(calls) in (1, 4, 5):
            raise random.choice([PermissionError(), psutil.NoSuchProcess(0)])
        return original(*args)

    setattr(os_counters, name, sometimes)
    return fit(Model(keep), loader(workers=1), max_epochs=6), len(calls)


@pytest.mark.parametrize("name", ["footprint", "pages", "open_files"])
def test_a_denied_reading_costs_only_itself(isolate, name):
    findings, calls = isolate(with_denied_readings, name)
    assert [finding.cause for finding in findings] == ["retained_objects"]
    assert calls > 1


def with_psutil_alone(in_worker):
    os_counters.HAS_PROC = False
    os_counters._mallinfo.cache_clear()

    def hoard(self, *args):
        keep(self, size=3 * MB)

    return fit(train=loader(10, hoard, workers=1)) if in_worker else fit(Model(hoard))


@pytest.mark.parametrize("in_worker", [False, True])
def test_holders_are_named_with_what_psutil_offers(isolate, in_worker):
    (finding,) = isolate(with_psutil_alone, in_worker)
    assert ".kept: list of 40 tensors" in finding.evidence["holder"]
    assert finding.evidence["bytes_per_epoch"] == pytest.approx(30 * MB, rel=0.1)


def wrapped_collate():
    class Collate:
        def __init__(self):
            self.kept = []

        def __call__(self, samples):
            keep(self)
            return samples

    train = loader(workers=2, collate_fn=Collate())  # the update check wraps it for two workers
    return fit(None, train, None, UpdateCheck())


def test_our_own_wrapper_does_not_hide_a_holder_or_change_its_path(isolate):
    (finding,) = isolate(wrapped_collate)
    assert finding.evidence["holder"].startswith("train_dataloader.collate_fn.kept: ")


def worker_that_cannot_answer():
    loaders.StartChannel._inspect = None
    return fit(train=loader(10, keep, workers=1))


def test_a_worker_that_cannot_be_examined_is_a_note_and_no_blame(isolate):
    (note,) = isolate(worker_that_cannot_answer)
    assert (note.cause, note.severity) == ("not_checked", "note")


def test_the_trainer_can_be_pickled_for_a_spawned_worker_during_a_run():
    class Pickler(L.Callback):
        sizes = []  # noqa: RUF012

        def __reduce__(self):
            return L.Callback, ()

        def on_train_batch_end(self, trainer, *args):
            self.sizes.append(len(pickle.loads(pickle.dumps(trainer)).callbacks))

    assert (
        fit(None, loader(2, workers=1, persistent_workers=False), None, Pickler(), max_epochs=1)
        == []
    )
    assert Pickler.sizes == [2, 2]


def test_it_runs_under_fast_dev_run_and_the_tuner():
    assert fit(fast_dev_run=True) == []
    tracker, model = MemoryTracker(), Model(lr=0.01)
    trainer = quiet_trainer(tracker, logger=(logger := Scalars()))
    Tuner(trainer).lr_find(model, loader(30), loader(2), num_training=25)
    trainer.fit(model, loader(30), loader(2))
    assert tracker.findings == []
    assert any("main_mb" in row for row in logger.rows)


def resumed():
    (first,) = fit(Model(keep), tracker=MemoryTracker(on_finding="stop"), max_epochs=9)
    tracker = MemoryTracker()
    trainer = quiet_trainer(tracker, max_epochs=6)
    trainer.fit(Model(), loader(), loader(2), ckpt_path=first.evidence["checkpoint"])
    return first, tracker.findings, trainer.global_step


def test_a_stopped_run_resumes_with_its_finding(isolate):
    first, findings, steps = isolate(resumed)
    assert (first.global_step, findings, steps) == (40, [first], 60)


def own_memory():
    """Drive the hooks directly: a Trainer would take a minute over these steps."""
    sizes = []

    class Driver(L.Callback):
        def on_train_start(self, trainer, module):
            tracemalloc.start()
            for _ in range(2):
                for step in range(25_000):
                    tracker.on_train_batch_end(trainer, module, None, None, step)
                sizes.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()

    tracker = MemoryTracker()
    fit(
        None, endless(), None, Driver(), tracker=tracker, max_steps=1, logger=TensorBoardLogger(".")
    )
    return sizes


def test_its_own_memory_levels_off(isolate):
    halfway, end = isolate(own_memory)
    assert end - halfway < 50_000  # a reading is 1 kB, and there were 250
