"""Peak memory with a Guard, over that of the same job without one (Linux).

    python benchmarks/peak_memory.py [JOB ...] [--accelerator cuda]

Each run has a process of its own. A tiny run loads the code first, and the figure is what the real
one then adds at its peak: resident memory on the CPU, allocated memory on an accelerator. A job
with a fault is compared with a plain run on healthy data.
"""

import argparse
import ctypes
import multiprocessing
import os
import resource
import sys
import tempfile
from contextlib import suppress
from functools import partial

import lightning as L
import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import bare_trainer, be_quiet

from lightning_guard import Guard, GuardError

M_MMAP_THRESHOLD = -3


class Job(L.LightningModule):
    """`scale` is 1 for the real job. `expected` is the cause that the Guard must report."""

    expected, precision = "verified", "32-true"

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


class Deep(Job):
    """Many activations and few weights, under a loss that couples the samples."""

    expected = "batch_coupled"

    def __init__(self, scale, faulty, loss, recomputes=False):
        super().__init__()
        self.loss, self.recomputes = loss, recomputes
        self.net = nn.ModuleList(
            nn.Sequential(nn.Conv1d(16, 16, 1), nn.GroupNorm(2, 16), nn.GELU()) for _ in range(24)
        )
        self.batches = 2 * [torch.randn(4, 16, int(16384 * scale)) + torch.randn(4, 16, 1)]

    def training_step(self, x, batch_idx):
        for block in self.net:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x))
        return self.loss(x)


def dice(x):
    probabilities = x.sigmoid()
    return 1 - 2 * probabilities[:, 0].sum() / (probabilities.sum() + 1)


def contrastive(x):
    embeddings = F.normalize(x.mean(2))
    return F.cross_entropy(5 * embeddings @ embeddings.T, torch.arange(len(x), device=x.device))


class Language(Job):
    """Its logits are most of its memory. In the last batch, every label is ignored."""

    expected, precision = "empty_reduction", "bf16-mixed"

    def __init__(self, scale, faulty):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(8000, 16), nn.Linear(16, 8000))
        tokens = torch.randint(8000, (3, 4, int(768 * scale)))
        self.batches = [[each, each.clone()] for each in tokens]
        if faulty:
            self.batches[-1][1].fill_(-100)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())


class LogOfSoftmax(Language):
    """The NaN is born in a tensor as large as the logits."""

    expected = "domain"

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0]) * torch.where(batch[1] < 0, 1e4, 1).unsqueeze(-1).bfloat16()
        return -logits.softmax(-1).log().mean()


class Heavy(Job):
    """Its weights are most of its memory. The last batch holds a NaN, so a bundle is written."""

    expected = "bad_input"

    def __init__(self, scale, faulty):
        super().__init__()
        width = int(2048 * scale)
        self.net = nn.Sequential(*(nn.Linear(width, width) for _ in range(12)))
        self.batches = list(torch.randn(3, 4, width))
        if faulty:
            self.batches[-1][1, 0] = torch.nan

    def training_step(self, x, batch_idx):
        return self.net(x).square().mean()


class Manual(Heavy):
    expected = "verified"

    def __init__(self, scale, faulty):
        super().__init__(scale, faulty=False)
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(x, batch_idx))
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.optimizers().step()


JOBS = {
    "dice": partial(Deep, loss=dice),
    "checkpointed_dice": partial(Deep, loss=dice, recomputes=True),
    "contrastive": partial(Deep, loss=contrastive),
    "ignored_labels": Language,
    "log_of_softmax": LogOfSoftmax,
    "bundle": Heavy,
    "manual": Manual,
}


def fit(name, scale, guarded, accelerator):
    torch.manual_seed(0)
    job, guards = JOBS[name](scale, guarded), [Guard()] * guarded
    options = {"callbacks": guards, "precision": job.precision, "accelerator": accelerator}
    with tempfile.TemporaryDirectory() as root, suppress(GuardError):
        bare_trainer(root, **options).fit(job, iter(job.batches))
    return all(guard.findings[-1].cause == job.expected for guard in guards)


def peak_bytes(name, guarded, accelerator):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 128 * 1024)  # freed tensors go back to the system
    fit(name, 1 / 128, guarded, accelerator)
    before = psutil.Process().memory_info().rss
    assert fit(name, 1, guarded, accelerator), f"{name} did not get the expected finding"
    if accelerator != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--accelerator", default="cpu")
    options = parser.parse_args()
    be_quiet()
    print(f"{'job':20}{'plain':>10}{'guarded':>10}{'ratio':>8}")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in options.jobs:
            runs = ((name, guarded, options.accelerator) for guarded in (False, True))
            plain, guarded = (pool.apply(peak_bytes, run) / 1e6 for run in runs)
            print(f"{name:20}{plain:7.0f} MB{guarded:7.0f} MB{guarded / plain:8.2f}", flush=True)


if __name__ == "__main__":
    main()
