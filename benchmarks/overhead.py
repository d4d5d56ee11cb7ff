"""Extra time per training step, beside Lightning's own monitors (Linux).

    python benchmarks/overhead.py [WORKLOAD ...] [--runs 5] [--accelerator cuda]

Whole runs differ by up to 10% on a shared machine, too much to see 1%. So each monitor trains in
its own process, and the processes take turns on one core, a few steps each. A second unmonitored
process shows the noise that is left. Each figure is the median of the runs. On the CPU it is CPU
time; on an accelerator it is the clock's, up to the end of the turn's last kernel.
"""

import argparse
import ctypes
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time

import torch
from lightning.pytorch.callbacks import Callback, SpikeDetection
from lightning.pytorch.loggers import TensorBoardLogger
from workloads import ACCELERATOR_WORKLOADS, WORKLOADS, Classifier, bare_trainer, be_quiet

from lightning_guard import AnomalyLocator, Guard, LearningCheck, UpdateCheck

EVERY = WORKLOADS | ACCELERATOR_WORKLOADS
WARM_UP_TURNS, TURNS = 4, 100
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class Floor(Callback):
    """Only the calls into torch and Python that an exact rerun and a test of each step need."""

    def on_train_start(self, trainer, module):
        self.parameters = list(module.parameters())

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.kept = torch.get_rng_state(), batch

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [parameter.grad for parameter in self.parameters]
        values = [each._values() if each.is_sparse else each for each in gradients]
        torch.stack(torch._foreach_norm(values)).tolist()


# Each monitor: the monitor that it is compared with, and the Trainer's arguments.
MONITORS = {
    "nothing": (None, lambda root: {}),
    "noise": ("nothing", lambda root: {}),
    "guard": ("nothing", lambda root: {"callbacks": [Guard()]}),
    "floor": ("nothing", lambda root: {"callbacks": [Floor()]}),
    "locator": ("nothing", lambda root: {"callbacks": [AnomalyLocator()]}),
    "skip": ("locator", lambda root: {"callbacks": [AnomalyLocator(on_finding="skip")]}),
    "rollback": ("skip", lambda root: {"callbacks": [AnomalyLocator(on_finding="rollback")]}),
    "update": ("nothing", lambda root: {"callbacks": [UpdateCheck()]}),
    "learning": ("nothing", lambda root: {"callbacks": [LearningCheck()]}),
    "board": (None, lambda root: {"logger": TensorBoardLogger(root)}),
    "guard+board": (
        "board",
        lambda root: {"callbacks": [Guard()], "logger": TensorBoardLogger(root)},
    ),
    "spike_detection": ("nothing", lambda root: {"callbacks": [SpikeDetection(atol=1e9)]}),
    "detect_anomaly": ("nothing", lambda root: {"detect_anomaly": True}),
}
DEFAULT_MONITORS = ["guard", "guard+board", "floor", "spike_detection", "detect_anomaly", "noise"]


class TakingTurns(Classifier):
    """Trains for one turn, reports its time, and waits to be called again."""

    def __init__(self, workload, referee):
        super().__init__(workload)
        self.steps_per_turn = workload.steps_per_turn
        self.referee = referee
        self.turn_began = 0.0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % self.steps_per_turn == 0:
            self.referee.send(self.now() - self.turn_began)
            self.referee.recv()
            self.turn_began = self.now()

    def now(self):
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()


def train(workload, monitor, accelerator, referee):
    torch.manual_seed(0)
    module = TakingTurns(workload, referee)
    batches = [[part.to(accelerator) for part in batch] for batch in workload.batches(TURNS)]
    stream = (batches[n % TURNS] for n in range(TURNS * workload.steps_per_turn))
    with tempfile.TemporaryDirectory() as root, open(os.devnull, "w") as sys.stderr:
        options = MONITORS[monitor][1](root)
        bare_trainer(root, accelerator=accelerator, **options).fit(module, stream)


def race(workload, monitors, accelerator, train=train):
    """Return each monitor's seconds per step."""
    if accelerator != "cpu":  # the wait that ends a turn would hide a stall in each step
        workload = workload._replace(steps_per_turn=max(workload.steps_per_turn, 4))
    context = multiprocessing.get_context("fork")
    runners = {}
    for monitor in monitors:
        runners[monitor], theirs = context.Pipe()
        arguments = (workload, monitor, accelerator, theirs)
        context.Process(target=train, args=arguments, daemon=True).start()
        theirs.close()
    for runner in runners.values():
        runner.recv()
    seconds = {monitor: [] for monitor in monitors}
    for _ in range(TURNS - 1):
        for monitor in random.sample(monitors, len(monitors)):
            runners[monitor].send(None)
            seconds[monitor].append(runners[monitor].recv())
    for runner in runners.values():
        runner.send(None)
    for process in multiprocessing.active_children():
        process.join()
    steps = workload.steps_per_turn
    return {m: statistics.mean(turns[WARM_UP_TURNS:]) / steps for m, turns in seconds.items()}


def steady_the_process(accelerator):
    if accelerator == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    # glibc's adaptive thresholds make page faults differ between otherwise identical processes.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(EVERY))
    parser.add_argument("--monitors", nargs="+", default=DEFAULT_MONITORS, choices=MONITORS)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--accelerator", default="cpu")
    options = parser.parse_args()
    be_quiet()
    steady_the_process(options.accelerator)

    peers = {monitor: MONITORS[monitor][0] for monitor in options.monitors}
    everyone = list(dict.fromkeys(["nothing", *peers.values(), *peers]))
    print(f"{'workload':14}{'step':>9}" + "".join(f"{monitor:>17}" for monitor in peers))
    for name in options.workloads:
        runs = [race(EVERY[name], everyone, options.accelerator) for _ in range(options.runs)]
        step = statistics.median(run["nothing"] for run in runs)
        extras = (statistics.median(r[m] / r[peer] - 1 for r in runs) for m, peer in peers.items())
        print(f"{name:14}{step * 1e3:6.1f} ms" + "".join(f"{x:+17.1%}" for x in extras), flush=True)


if __name__ == "__main__":
    main()
