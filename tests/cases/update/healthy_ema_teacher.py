"""A student is pulled towards a teacher that is a moving average of itself. The teacher is in the
optimizer, has requires_grad set and shapes the loss, yet gets no gradient: it runs under no_grad
and is updated by copying.
"""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "update", "healthy": True}


class MeanTeacher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 4))
        self.teacher = copy.deepcopy(self.student)

    def training_step(self, batch, batch_idx):
        features, labels = batch
        logits = self.student(features)
        with torch.no_grad():
            targets = self.teacher(features).softmax(1)
        return F.cross_entropy(logits, labels) + F.mse_loss(logits.softmax(1), targets)

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, current in zip(
            self.teacher.parameters(), self.student.parameters(), strict=True
        ):
            average.lerp_(current, 0.05)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    features = torch.randn(512, 12)
    loader = DataLoader(TensorDataset(features, features[:, :4].argmax(1)), batch_size=16)
    return MeanTeacher(), {"train_dataloaders": loader}, {"max_epochs": 4}
