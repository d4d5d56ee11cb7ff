"""The rate climbs from almost nothing over the first half of the run, so the model is still at
chance after 300 updates. It then learns the task well.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "learning", "healthy": True}


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        warmup = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: 1e-4 ** max(0, 1 - step / 500)
        )
        return [optimizer], [{"scheduler": warmup, "interval": "step"}]


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    features = torch.randn(1600, 12)
    loader = DataLoader(
        TensorDataset(features, features[:, :4].argmax(1)), batch_size=16, shuffle=True
    )
    return Classifier(), {"train_dataloaders": loader}, {"max_epochs": 10}
