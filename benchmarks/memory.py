"""What MemoryTracker costs: `python benchmarks/memory.py [SCENARIO ...]` (Linux).

Whole runs differ by more than the 0.5% in question, so the tracker's own time is measured inside
one run: every hook and wrapper that it adds is timed, and set against the main thread's CPU time.
DeviceStatsMonitor runs beside it as a peer.
Without arguments it runs the two quick checks and the plain run of two minutes.
"""

import itertools
import logging
import multiprocessing
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import wraps

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

from lightning_guard import MemoryTracker
from lightning_guard.checks.memory.monitor import MemoryMonitor
from lightning_guard.checks.memory.sample.workers import Loaders
from lightning_guard.compat import os_counters
from lightning_guard.hosts.trainer.events import TrainerEvents

SECONDS = 60
HOOKS = [name for name in dir(L.Callback) if name.startswith("on_")] + ["setup", "teardown"]


class Records(Dataset):
    def __init__(self, objects=0, gigabytes=0.0):
        self.names = [f"image-{n:012}.jpg" for n in range(max(objects, 1000))]
        self.pixels = np.frombuffer(b"\1" * int(gigabytes * 1e9), np.uint8)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return torch.full((256,), len(self.names[index]) / 20)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024))

    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


class Idle(L.Callback):
    """Shows what the stopwatch itself costs."""

    def on_train_batch_start(self, *args):
        pass

    on_before_backward = on_after_backward = on_train_batch_start
    on_before_optimizer_step = on_train_batch_end = on_train_batch_start


class Stopwatch:
    """CPU seconds of the main thread inside some methods."""

    def __init__(self):
        self.seconds = 0.0

    def timed(self, method):
        @wraps(method)
        def timed_method(*args, **kwargs):
            began = time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                self.seconds += time.thread_time() - began

        return timed_method

    def watch(self, callback):
        kind = type(callback)
        own = [name for name in HOOKS if getattr(kind, name) is not getattr(L.Callback, name)]
        for name in own:
            setattr(callback, name, self.timed(getattr(callback, name)))
        return callback


class Clock(L.Callback):
    """Reads the main thread's CPU time and some stopwatches, once a minute."""

    def __init__(self, *stopwatches):
        self.stopwatches, self.readings, self.began = stopwatches, [], time.perf_counter()
        self.on_train_batch_end()

    def on_train_batch_end(self, *args):
        if time.perf_counter() >= self.began + SECONDS * len(self.readings):
            self.readings.append([time.thread_time(), *(each.seconds for each in self.stopwatches)])


def loader(dataset, batches):
    sampler = RandomSampler(dataset, replacement=True, num_samples=32 * batches)
    return DataLoader(dataset, 32, sampler=sampler, num_workers=2, persistent_workers=True)


def trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    logger = TensorBoardLogger(os.getcwd())
    return L.Trainer(
        callbacks=list(callbacks), logger=logger, enable_checkpointing=False, **quiet, **options
    )


def time_share(**data):
    dataset, ours, peers, idle = Records(**data), Stopwatch(), Stopwatch(), Stopwatch()
    tracker = ours.watch(MemoryTracker())
    for event in ("phase_changed", "loader_opened"):  # these come from wrappers, not from hooks
        setattr(MemoryMonitor, event, ours.timed(getattr(MemoryMonitor, event)))
    peer = peers.watch(DeviceStatsMonitor(cpu_stats=True))
    size = os_counters.footprint(os.getpid()).resident
    # The first timed call of a step runs on cold caches, so one that does not count leads.
    callbacks = Stopwatch().watch(Idle()), idle.watch(Idle()), tracker, peer
    clock = Clock(ours, peers, idle)
    limits = {"max_time": {"seconds": 2 * SECONDS + 1}, "max_epochs": -1}
    run = trainer(*callbacks, clock, accelerator="cpu", **limits)
    run.fit(Model(), loader(dataset, 500), loader(Records(), 20))
    minutes = []
    for working, *seconds, overhead in np.diff(clock.readings[:3], axis=0):
        share, peers_share = ((each - overhead) / working for each in seconds)
        minutes.append(f"MemoryTracker {share:.2%}, DeviceStatsMonitor {peers_share:.2%}")
    return (
        f"{size / 1e9:.1f} GB process, {run.global_step:,} steps; first minute: {minutes[0]}; "
        f"second: {minutes[1]} (target 0.5%); findings {[f.cause for f in tracker.findings]}"
    )


def own_memory():
    """Call the hooks for a million steps in epochs of 10,000, without training."""
    tracker, sizes, costs = MemoryTracker(), {}, []

    class Driver(L.Callback):
        def run_epoch(self, trainer, module):
            tracker.on_train_epoch_start(trainer, module)
            with TrainerEvents.joined(trainer, tracker) as events:
                for step in range(10_000):
                    events.dispatcher.start_batch(None, step)
                    events.dispatcher.send("batch_ended", None)
            tracker.on_train_epoch_end(trainer, module)

        def on_train_start(self, trainer, module):
            for _ in range(10):
                began = time.thread_time()
                self.run_epoch(trainer, module)
                costs.append((time.thread_time() - began) / 10_000)
            tracemalloc.start()
            for epoch in range(1, 101):
                self.run_epoch(trainer, module)
                sizes[epoch] = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()

    trainer(tracker, Driver(), max_steps=1).fit(Model(), itertools.repeat(torch.ones(1, 256)))
    held = ", ".join(f"{sizes[n] / 1e3:.0f} kB after {n * 10_000:,}" for n in (10, 50, 100))
    return f"{np.median(costs) * 1e6:.1f} µs a step with its readings; holds {held} steps"


def dirtied():
    """Take a census in a worker that shares ten million strings and a million dicts."""
    dataset = Records(objects=10_000_000)
    dataset.labels = [{"box": [n, n + 1.0], "name": str(n)} for n in range(1_000_000)]
    loaders, data = Loaders(), DataLoader(dataset, num_workers=1)
    loaders.adopt("train", data)
    batches = iter(data)
    next(batches)
    time.sleep(0.5)
    (pid,) = loaders.workers
    before = os_counters.pages(pid).private
    census = loaders.inspect([pid])[pid].census
    after = os_counters.pages(pid).private
    seen = census["train_dataloader.dataset"].total["bytes"]
    return f"a census of {seen / 1e9:.1f} GB dirtied {(after - before) / 1e6:.1f} MB (target 10 MB)"


SCENARIOS = {
    "own_memory": own_memory,
    "dirtied": dirtied,
    "plain": time_share,
    "large": lambda: time_share(gigabytes=3),
    "objects": lambda: time_share(objects=10_000_000),
}


def run(name):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(f"{name}: {SCENARIOS[name]()}", flush=True)


def main():
    names = sys.argv[1:] or ["own_memory", "dirtied", "plain"]
    if unknown := set(names) - SCENARIOS.keys():
        sys.exit(f"Unknown scenario {', '.join(unknown)}; choose from {', '.join(SCENARIOS)}.")
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    for name in names:
        process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
