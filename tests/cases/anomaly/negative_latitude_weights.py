"""A weather model gives NaN in its first epoch. The latitudes were saved wrongly, here as 0 to 180,
so half of the cosine weights are negative. The weighted squared error goes negative, training
drives it down without bound, and its root is NaN.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "check": "anomaly",
    "healthy": False,
    "cause": ["domain"],
    "ends": "finishes",
    "says": ["area"],
    "never_says": ["rounding"],
}


class Forecaster(L.LightningModule):
    def __init__(self, latitudes):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(2, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 2, 3, padding=1)
        )
        weights = torch.cos(torch.deg2rad(latitudes))
        self.register_buffer("area", (weights / weights.mean()).view(1, 1, -1, 1))

    def weighted_mse(self, batch):
        today, tomorrow = batch
        return ((self.net(today) - tomorrow).square() * self.area).mean()

    def training_step(self, batch, batch_idx):
        return self.weighted_mse(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_rmse", self.weighted_mse(batch).sqrt())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def days(count):
    today = torch.randn(count, 2, 8, 16)
    return TensorDataset(today, today.roll(1, -1) + 0.1 * torch.randn_like(today))


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    latitudes = torch.arange(0, 180, 22.5)
    train, val = DataLoader(days(480), 8, shuffle=True), DataLoader(days(32), 8)
    return (
        Forecaster(latitudes),
        {"train_dataloaders": train, "val_dataloaders": val},
        {"max_epochs": 5},
    )
