"""A VAE's learning rate is hundreds of times too high. The first update alone makes the log-
variance so large that `exp` overflows. The report must point at the rate, and not only at the
`exp`.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "anomaly", "healthy": False, "cause": ["overflow"], "says": ["learning rate"]}
TRUTH["fix_verified"] = False  # clamping the `exp` leaves a huge loss


class Vae(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 64), nn.Sigmoid())

    def training_step(self, batch, batch_idx):
        [x] = batch
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        divergence = (log_variance.exp() + mean.square() - log_variance - 1).sum(1).mean() / 2
        return F.mse_loss(self.decoder(code), x) + divergence

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.5)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    return (
        Vae(),
        {"train_dataloaders": DataLoader(TensorDataset(torch.rand(256, 64)), 16)},
        {"max_epochs": 2},
    )
