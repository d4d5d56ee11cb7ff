"""The training loss falls and the validation loss is hundreds of times larger, which looks like
overfitting. Only the training features were standardised; validation gets them in their raw units.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "learning", "healthy": False, "cause": ["input_mismatch"]}


class PriceModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def loss(self, batch):
        features, prices = batch
        return F.mse_loss(self.net(features).squeeze(1), prices)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    factors = torch.randn(1280, 8)
    features, prices = (
        40 + 12 * factors,
        factors[:, 0] + factors[:, 1].abs() + 0.3 * torch.randn(1280),
    )
    train, val = features[:1024], features[1024:]
    train = (train - train.mean(0)) / train.std(0)
    loaders = {
        "train_dataloaders": DataLoader(
            TensorDataset(train, prices[:1024]), batch_size=32, shuffle=True
        ),
        "val_dataloaders": DataLoader(TensorDataset(val, prices[1024:]), batch_size=64),
    }
    return PriceModel(), loaders, {"max_epochs": 4}
