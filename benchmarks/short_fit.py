"""What `Guard()` adds to the CPU time of a whole fit of 30 steps, with its first checks (Linux).

    python benchmarks/short_fit.py [WORKLOAD ...]

Each fit runs in a fork, and each figure is the median of five pairs. The target is the time of six
steps or half a second, whichever is more, plus 6% of the fit. Exit status 1 means a miss.
"""

import contextlib
import io
import multiprocessing
import statistics
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS, Classifier, Workload, bare_trainer, be_quiet

from lightning_guard import Guard

STEPS, PAIRS = 30, 5


class Recurrence(nn.Module):
    """A Python loop over time, whose cost is the number of its ops."""

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRUCell(16, 64), nn.Linear(64, 10)

    def forward(self, inputs):
        hidden = inputs.new_zeros(len(inputs), 64)
        for step in range(inputs.shape[1]):
            hidden = self.cell(inputs[:, step], hidden)
        return self.out(hidden)


def narrow_stack():
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(250)]
    return nn.Sequential(*blocks, nn.Linear(16, 10))


FITS = {name: WORKLOADS[name] for name in ("mlp", "cnn", "transformer")} | {
    "recurrence": Workload(Recurrence, lambda: torch.randn(32, 100, 16)),
    "narrow_stack": Workload(narrow_stack, lambda: torch.randn(32, 16)),
}


def fit_seconds(name, is_guarded):
    torch.manual_seed(0)
    model, batches = Classifier(FITS[name]), FITS[name].batches(STEPS)
    data = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        began = time.process_time()
        trainer = bare_trainer(root, callbacks=[Guard()] if is_guarded else [])
        trainer.fit(model, DataLoader(data, len(data) // STEPS))
        return time.process_time() - began


def in_fork(*args):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(fit_seconds, args)


def main():
    be_quiet()
    fit_seconds("mlp", is_guarded=False)  # torch's own imports are no part of either side
    print("workload        fit (s)  extra (s)  in steps  target (s)")
    missed = False
    for name in sys.argv[1:] or FITS:
        pairs = [(in_fork(name, False), in_fork(name, True)) for _ in range(PAIRS)]
        plain = statistics.median(plain for plain, _ in pairs)
        extra = statistics.median(guarded - plain for plain, guarded in pairs)
        target = max(0.5, 6 * plain / STEPS) + 0.06 * plain
        print(f"{name:14}{plain:9.2f}{extra:11.2f}{extra / plain * STEPS:10.0f}{target:12.2f}")
        missed |= extra > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
