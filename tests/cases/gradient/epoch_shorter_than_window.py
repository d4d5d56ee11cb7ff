"""Accumulation is silently ignored. An epoch has fewer batches than accumulate_grad_batches, and
Lightning always steps on an epoch's last batch, so updates come eight times as often as planned,
each with an eighth of the gradient.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": False, "cause": ["short_window"]}


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        features, targets = batch
        return F.mse_loss(self.net(features + 0.1 * torch.randn_like(features)), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.03)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    features = torch.randn(16, 12)
    data = TensorDataset(features, features[:, :3].sum(1, keepdim=True))
    loader = DataLoader(data, batch_size=8, shuffle=True)
    return (
        Regressor(),
        {"train_dataloaders": loader},
        {"max_steps": 40, "accumulate_grad_batches": 16},
    )
