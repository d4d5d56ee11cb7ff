"""Small models whose data decides where they fail."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, GuardError
from tests.support import quiet_trainer

SIZE = 4


def make_data(batches=8, bad=(), value=float("nan"), column=0, seed=1):
    """Return positive features and targets, with `value` planted in the `bad` rows."""
    generator = torch.Generator().manual_seed(seed)
    features = 0.5 + torch.rand(batches * SIZE, 6, generator=generator)
    targets = features.sum(dim=1, keepdim=True) / 6
    features[list(bad), column] = value
    return TensorDataset(features, targets)


def make_loader(batches=8, bad=(), value=float("nan"), seed=1, **options):
    return DataLoader(make_data(batches, bad, value, seed=seed), batch_size=SIZE, **options)


def plain_loss(module, features, targets):
    return F.mse_loss(module.net(features), targets)


def log_loss(module, features, targets):
    """Fails in the forward pass on a negative feature, and in backward on 0."""
    return F.mse_loss(module.net(features.log()), targets)


def root_loss(module, features, targets):
    """Stays finite, and fails in the backward pass, on a first feature of 0."""
    return (module.net(features).square() * features[:, :1]).sqrt().mean()


class Model(L.LightningModule):
    def __init__(self, loss=plain_loss, optimizer=torch.optim.Adam, norm=False, **options):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(6, 8), middle, nn.Tanh(), nn.Linear(8, 1))
        self.loss = loss
        self.optimizer = optimizer
        self.options = {"lr": 0.01} | options

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), **self.options)


class TwoOptimizers(Model):
    """Steps the head on a harmless loss, and then the stem on `loss`."""

    def __init__(self, loss=root_loss, *args, **options):
        super().__init__(loss, *args, **options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        features, targets = batch
        losses = (
            lambda: plain_loss(self, features.nan_to_num(), targets),
            lambda: self.loss(self, *batch),
        )
        for optimizer, compute in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            loss = compute()
            optimizer.zero_grad()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 10.0, "value")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("loss", loss, on_epoch=True)

    def configure_optimizers(self):
        parts = (self.net[3], self.net[:3])
        return [self.optimizer(part.parameters(), **self.options) for part in parts]


def half_precision(scale=2.0**16):
    """Return a real float16 GradScaler plugin for the CPU."""
    scaler = torch.GradScaler("cpu", init_scale=scale)
    return L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)


def fault(module, loader, locator=None, **options):
    """Train until the locator raises, and return its finding."""
    with pytest.raises(GuardError) as caught:
        quiet_trainer(locator or AnomalyLocator(), **options).fit(module, loader)
    return caught.value.finding


def source_of(finding):
    return finding.evidence["source"]["lines"][
        finding.line - finding.evidence["source"]["first_line"]
    ]


def is_finite(module):
    return all(tensor.isfinite().all() for tensor in module.state_dict().values())
