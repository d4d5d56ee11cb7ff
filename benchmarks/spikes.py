"""False alarms and detections of spikes, beside Lightning's `SpikeDetection`.

    python benchmarks/spikes.py

Twelve kinds of run on scikit-learn's digits train with two seeds each. Every run is repeated with
two corrupt samples, both mislabelled: one with features, and later one with a loss weight, that are
300 times too large. A network that normalises its activations may take the first in its stride.

Then the same runs get a loss that rises for a reason, and last a learning rate that becomes 1,000
times too high. There we count the runs with a `divergence` finding.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import SpikeDetection
from sklearn.datasets import load_digits
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from workloads import bare_trainer, be_quiet

from lightning_guard import AnomalyLocator

STEPS, SEEDS = 500, (0, 1)
PLANTED = {"features": 300, "weight": 420}
CHANGE_AT = 200
CHANGES = ("a growing weight", "a new term", "a curriculum", "a restart", "too high a rate")
RATE_FACTORS = {"a restart": 5, "too high a rate": 1000}
DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data).float() / 16, torch.tensor(DIGITS.target)


def mlp(outputs=10):
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, outputs))


def cnn():
    convolution = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(288, 10))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 16)), layer, nn.Flatten(), nn.Linear(64, 10))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = (
            nn.RNN(8, 32, nonlinearity="relu", batch_first=True),
            nn.Linear(32, 10),
        )

    def forward(self, images):
        return self.head(self.rnn(images.view(-1, 8, 8))[1][0])


def classify(output, images, labels):
    return F.cross_entropy(output, labels, reduction="none")


def reconstruct(output, images, labels):
    return (output - images).square().mean(dim=1)


def gaussian(output, images, labels):
    variance = F.softplus(output[:, 1]) + 1e-3
    return F.gaussian_nll_loss(output[:, 0], labels / 9, variance, reduction="none")


class Recipe(NamedTuple):
    net: Callable = mlp
    loss: Callable = classify
    optimizer: Callable = lambda parameters: Adam(parameters, 3e-3)
    schedule: Callable = lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0)
    batch_size: int = 32
    rows: int = len(IMAGES)
    unfreeze_at: int = 0


RECIPES = {
    "mlp": Recipe(),
    "batch of 2": Recipe(batch_size=2),
    "cnn, momentum": Recipe(cnn, optimizer=lambda p: SGD(p, 0.05, momentum=0.9), batch_size=8),
    "transformer, warm-up": Recipe(
        transformer, schedule=lambda o: lr_scheduler.LinearLR(o, 1e-3, 1, 200)
    ),
    "recurrent": Recipe(Recurrent),
    "restarts": Recipe(
        optimizer=lambda p: Adam(p, 2e-2),
        schedule=lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 150),
    ),
    "one cycle": Recipe(cnn, schedule=lambda o: lr_scheduler.OneCycleLR(o, 3e-2, STEPS)),
    "unfreezing": Recipe(unfreeze_at=200),
    "loss goes to zero": Recipe(optimizer=lambda p: Adam(p, 2e-2), rows=100, batch_size=8),
    "autoencoder": Recipe(lambda: mlp(64), reconstruct),
    "exact fit": Recipe(lambda: nn.Linear(64, 64), reconstruct, lambda p: Adam(p, 3e-2), rows=20),
    "negative loss": Recipe(lambda: mlp(2), gaussian),
}


class Learner(L.LightningModule):
    def __init__(self, recipe, change=None):
        super().__init__()
        self.recipe, self.net, self.change = recipe, recipe.net(), change
        self.losses = []

    def on_train_batch_start(self, batch, batch_idx):
        if self.recipe.unfreeze_at:
            self.net[0].requires_grad_(batch_idx >= self.recipe.unfreeze_at)

    def training_step(self, batch, batch_idx):
        images, labels, weights = batch
        progress = min(max(batch_idx - CHANGE_AT, 0) / 100, 1)
        if self.change == "a curriculum":
            images = images + 20 * progress * torch.randn_like(images)
        output = self.net(images)
        loss = (weights * self.recipe.loss(output, images, labels)).mean()
        if self.change == "a growing weight":
            loss = loss + 50 * progress * (output - 1).square().mean()
        if self.change == "a new term":
            loss = loss + 50 * (progress > 0) * output.square().mean()
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(float(outputs["loss"]))

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        factor = RATE_FACTORS.get(self.change, 1) if batch_idx >= CHANGE_AT else 1
        if self.change == "a restart":
            factor = 1 + (factor - 1) * max(1 - (batch_idx - CHANGE_AT) / 50, 0)
        rate = optimizer.param_groups[0]["lr"]
        optimizer.param_groups[0]["lr"] = rate * factor
        optimizer.step(closure)
        optimizer.param_groups[0]["lr"] = rate

    def configure_optimizers(self):
        optimizer = self.recipe.optimizer(self.parameters())
        return [optimizer], [{"scheduler": self.recipe.schedule(optimizer), "interval": "step"}]


class CountingSpikeDetection(SpikeDetection):
    """Lightning's detector at its defaults, noting the batch where it would have raised."""

    def __init__(self):
        super().__init__()
        self.batches = []

    def _handle_spike(self, fabric, batch_idx):
        self.batches.append(batch_idx)


def alarms(recipe, seed, planted):
    """Return the batches that we flag, and those that Lightning flags."""
    torch.manual_seed(seed)

    def make_batch(n):
        rows = torch.randint(recipe.rows, (recipe.batch_size,))
        batch = {"features": IMAGES[rows], "labels": LABELS[rows], "weight": torch.ones(len(rows))}
        for member, at in PLANTED.items():
            if planted and n == at:
                batch[member][1] *= 300
                batch["labels"][1] = (batch["labels"][1] + 5) % 10
        return tuple(batch.values())

    ours, theirs = AnomalyLocator(), CountingSpikeDetection()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        steps = range(PLANTED["weight"] + 1 if planted else STEPS)
        bare_trainer(root, callbacks=[ours, theirs]).fit(Learner(recipe), map(make_batch, steps))
    for finding in () if planted else ours.findings:
        print(f"  false alarm at batch {finding.batch_idx}: {finding.summary}")
    return [finding.batch_idx for finding in ours.findings], theirs.batches


def divergence(recipe, seed, change):
    """Return whether the loss rose tenfold above its first, and whether we call that divergence."""
    torch.manual_seed(seed)
    draws = (torch.randint(recipe.rows, (recipe.batch_size,)) for _ in range(400))
    batches = ((IMAGES[rows], LABELS[rows], torch.ones(len(rows))) for rows in draws)
    locator, learner = AnomalyLocator(on_finding="stop"), Learner(recipe, change)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        bare_trainer(root, callbacks=[locator]).fit(learner, batches)
    is_high = not all(loss < 10 * abs(learner.losses[0]) for loss in learner.losses)
    return is_high, any(finding.cause == "divergence" for finding in locator.findings)


def main():
    be_quiet()
    columns = ("false alarms", "features found", "weight found")
    print("ours / SpikeDetection".ljust(24) + "".join(column.rjust(16) for column in columns))
    totals = torch.zeros(3, 2, dtype=torch.int64)
    for name, recipe in RECIPES.items():
        counts = torch.zeros_like(totals)
        for seed in SEEDS:
            counts[0] += torch.tensor([len(found) for found in alarms(recipe, seed, False)])
            flagged = alarms(recipe, seed, True)
            counts[1:] += torch.tensor(
                [[at in found for found in flagged] for at in PLANTED.values()]
            )
        totals += counts
        print_row(name, counts)
    print_row(f"all {len(RECIPES) * len(SEEDS)} runs", totals)

    print(f"\n{'':24}{'rose tenfold':>16}{'divergence':>16}")
    for change in CHANGES:
        runs = [divergence(recipe, seed, change) for recipe in RECIPES.values() for seed in SEEDS]
        cells = (f"{sum(flags)} of {len(runs)}".rjust(16) for flags in zip(*runs, strict=True))
        print(f"{change:24}{''.join(cells)}", flush=True)


def print_row(name, counts):
    cells = (f"{ours} / {theirs}".rjust(16) for ours, theirs in counts.tolist())
    print(f"{name:24}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
