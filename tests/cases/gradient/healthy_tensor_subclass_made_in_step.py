"""The step wraps its output in a tensor subclass that carries column names, as PINA's LabelTensor
does. `Tensor.__new__(cls, tensor)` works in the real step and raises under any dispatch mode.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": True}


class Named(torch.Tensor):
    def __new__(cls, values, columns):
        return super().__new__(cls, values)

    def __init__(self, values, columns):
        self.columns = columns

    def column(self, name):
        return self.as_subclass(torch.Tensor)[:, self.columns.index(name)]


class Field(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        points, measured = batch
        field = Named(self.net(points), ["u", "v"])
        return F.mse_loss(field.column("u") + field.column("v"), measured)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    points = torch.rand(128, 2)
    return (
        Field(),
        {"train_dataloaders": DataLoader(TensorDataset(points, points.sum(1).sin()), 16)},
        {"max_epochs": 1},
    )
