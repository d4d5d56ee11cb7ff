"""A run that meets bad data and goes on: it skips, names the rows, and hands over a bundle.

Three sensor readings are negative, so their logarithm is NaN; one target is a thousand times too
large, which is finite but a spike; and one validation row has a missing value.

    python examples/survive_bad_batches.py
"""

import logging
import tempfile
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, replay

NEGATIVE_ROWS = [77, 512, 1300]


class Forecaster(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, readings):
        return self.net(readings.log())

    def training_step(self, batch, batch_idx):
        readings, target = batch
        return F.mse_loss(self(readings), target)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class FixedForecaster(Forecaster):
    def forward(self, readings):
        return super().forward(readings.clamp_min(1e-3))


def make_loaders():
    readings = 0.5 + torch.rand(2064, 8)
    target = readings.log().sum(dim=1, keepdim=True)
    readings[NEGATIVE_ROWS, 3] = -1
    target[1800] = 1000
    readings[2005, 0] = torch.nan
    training = TensorDataset(readings[:2000], target[:2000])
    return DataLoader(training, 16), DataLoader(TensorDataset(readings[2000:], target[2000:]), 16)


def main():
    L.seed_everything(0, verbose=False)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    locator = AnomalyLocator(on_finding="skip")
    with tempfile.TemporaryDirectory() as log_dir:
        trainer = L.Trainer(
            callbacks=[locator],
            max_epochs=1,
            devices=1,
            num_sanity_val_steps=0,
            default_root_dir=log_dir,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Forecaster(), *make_loaders())
        bundle = locator.findings[0].evidence["bundle"]
        replays = [replay(bundle, model()).cause for model in (Forecaster, FixedForecaster)]
    print(f"\nRows to clean: {locator.dataset_indices}")
    print("The bundle replays as `{}`, and with the fix as `{}`.".format(*replays))
    return locator, replays


if __name__ == "__main__":
    main()
