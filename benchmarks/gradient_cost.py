"""What GradientMeanCheck costs on a healthy model, in ordinary steps and in copies of the gradient.

    python benchmarks/gradient_cost.py [MODEL ...]

The peer is the plain way to ask the same question: one backward pass for each sample. Times are
CPU seconds on one thread. Exit status 1 means that a target was missed.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import weakref

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from workloads import Classifier, Workload, bare_trainer, be_quiet, cnn, mlp, transformer

from lightning_guard import GradientMeanCheck

MOST_STEPS = 6
MOST_EXTRA_COPIES = 1
BATCH_SIZES = (32, 320)
STEPS = 4


class Recurrent(nn.GRU):
    def forward(self, sequences):
        return super().forward(sequences)[0][:, -1]


def gru():
    return nn.Sequential(Recurrent(32, 128, batch_first=True), nn.Linear(128, 10))


# Each model, and the shape of one sample.
MODELS = {
    "cnn": (cnn, (3, 32, 32)),
    "transformer": (transformer, (32, 128)),
    "wide-mlp": (lambda: mlp(2048), (64,)),
}
# Shown, but not judged: at these sizes a pass takes about as long for one sample as for all.
TINY = {"tiny-mlp": (mlp, (64,)), "tiny-gru": (gru, (30, 32))}


class CountingCopies(Classifier):
    def __init__(self, workload):
        super().__init__(workload)
        self.copies = GradientCopies(self.net)

    def backward(self, loss):
        loss.backward()
        self.copies.count()


class Timer(Callback):
    """Times each batch. The first one holds the check."""

    def __init__(self):
        self.seconds = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.began = time.process_time()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.seconds.append(time.process_time() - self.began)


class GradientCopies(Dataset):
    """The most sets of gradients alive at one time. A probe's edits to a Dataset are not undone."""

    def __init__(self, net):
        self.weight = max(net.parameters(), key=torch.numel)
        self.storages, self.most = [], 0

    def count(self):
        gradient = self.weight.grad
        self.storages.append(weakref.ref(gradient.untyped_storage()))
        self.most = max(self.most, sum(alive() is not None for alive in self.storages))


def per_sample_seconds(model, batch):
    began, counted = time.process_time(), 8
    for sample in range(counted):
        model.zero_grad()
        model.training_step([member[sample : sample + 1] for member in batch], 0).backward()
    return (time.process_time() - began) / counted * len(batch[1])


def measure(net, shape, size):
    torch.manual_seed(0)
    workload = Workload(net, lambda: torch.randn(size, *shape))
    model, check, timer = CountingCopies(workload), GradientMeanCheck(), Timer()
    [batch] = workload.batches(1)
    loader = DataLoader(TensorDataset(*batch), size, sampler=list(range(size)) * STEPS)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        bare_trainer(root, callbacks=[check, timer]).fit(model, loader)
    [note] = check.findings
    assert note.cause in ("verified", "batch_coupled"), note
    step, most = statistics.median(timer.seconds[1:]), model.copies.most
    peer = per_sample_seconds(model, batch)
    return step, timer.seconds[0] / step - 1, peer / step, most


def main():
    be_quiet()
    measure(*TINY["tiny-mlp"], 4)  # imports and caches
    print("model        batch  step (ms)  check (steps)  per-sample loop  gradient copies")
    missed = False
    for name in sys.argv[1:] or [*MODELS, *TINY]:
        for size in BATCH_SIZES:
            step, cost, peer, copies = measure(*(MODELS | TINY)[name], size)
            print(f"{name:12} {size:5} {step * 1e3:10.1f} {cost:14.1f} {peer:16.1f} {copies:16}")
            missed |= copies > MOST_EXTRA_COPIES or (name in MODELS and cost > MOST_STEPS)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
