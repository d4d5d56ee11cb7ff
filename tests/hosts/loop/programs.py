"""A small regression that the tests of loops train, and what they compare."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, Guard
from tests.hosts.loop.adapter import Unwatched
from tests.support import alarms

quiet = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")
BATCH = 4


def network(*between):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), *between, nn.Tanh(), nn.Linear(8, 1))


def dataset(batches=6, bad_rows=(), seed=1):
    """The log of a bad row is NaN."""
    features = 0.5 + torch.rand(batches * BATCH, 3, generator=torch.Generator().manual_seed(seed))
    targets = features.sum(dim=1, keepdim=True)
    features[list(bad_rows), 0] = -1
    return TensorDataset(features, targets)


def loader(batches=6, bad_rows=(), seed=1, **options):
    return DataLoader(dataset(batches, bad_rows, seed), BATCH, **options)


def regression(model):
    def loss_of(batch):
        features = batch[0].log()
        return (model(features).float() - batch[1]).square().mean()

    return loss_of


LOG_LINE = regression(None).__code__.co_firstlineno + 1


def only_anomalies(on_finding="raise", **options):
    locator = AnomalyLocator(on_finding=on_finding, **options)
    return Guard(anomaly=locator, gradient=False, update=False, memory=False)


def watching(guard, *args, **options):
    return guard.watch(*args, **options) if guard else nullcontext(Unwatched())


def train(watch, loss_of, optimizer, batches):
    for batch in batches:
        watch.step(loss_of, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(*parts):
    streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    return [*(part.state_dict() for part in parts), streams]


def causes(guard):
    return [finding.cause for finding in alarms(guard.findings)]
