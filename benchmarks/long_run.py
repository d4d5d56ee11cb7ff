"""Whether `Guard()` stays as quick and as small over 100,000 steps as it starts (Linux).

    python benchmarks/long_run.py

A guarded and an unguarded run of a tiny model, both logging to TensorBoard, share one core, so
that the machine's drift touches both alike.
"""

import contextlib
import io
import multiprocessing
import os
import tempfile
import time

import lightning as L
import psutil
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from workloads import Classifier, Workload, bare_trainer, be_quiet, sgd

from lightning_guard import Guard

STEPS, STRETCH = 100_000, 20_000
TINY = Workload(lambda: torch.nn.Linear(8, 10), lambda: torch.randn(8, 8), optimizer=sgd)


class Meter(L.Callback):
    """Sends the CPU time and the memory of every hundred steps, and waits for its next turn."""

    def __init__(self, referee):
        self.referee, self.began = referee, time.process_time()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx % 100 == 99:
            seconds = time.process_time() - self.began
            self.referee.send((seconds, psutil.Process().memory_info().rss))
            self.referee.recv()
            self.began = time.process_time()


def train(guards, referee):
    torch.manual_seed(0)
    batches = TINY.batches(100)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        callbacks = [*guards, Meter(referee)]
        trainer = bare_trainer(root, callbacks=callbacks, logger=TensorBoardLogger(root))
        trainer.fit(Classifier(TINY), (batches[n % 100] for n in range(STEPS)))


def main():
    be_quiet()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    context, runners = multiprocessing.get_context("fork"), []
    for guards in ([], [Guard()]):
        ours, theirs = context.Pipe()
        context.Process(target=train, args=(guards, theirs)).start()
        theirs.close()
        runners.append(ours)
    print(f"{'up to step':>10}{'time, guarded / plain':>24}{'extra resident memory':>24}")
    for end in range(STRETCH, STEPS + 1, STRETCH):
        turns = []
        for _ in range(STRETCH // 100):
            turns.append([runner.recv() for runner in runners])
            for runner in runners:
                runner.send(None)
        seconds, resident = torch.tensor(turns[1:], dtype=torch.float64).unbind(dim=2)
        ratio = seconds[:, 1].sum() / seconds[:, 0].sum()
        print(
            f"{end:10,}{ratio:24.2f}{(resident[-1, 1] - resident[-1, 0]) / 1e6:21.1f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
