"""A student learns from a frozen teacher. Probabilities do go into cross_entropy and kl_div, but as
the targets, which is where they belong. The student's side is logits and log-probabilities.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

TRUTH = {"check": "learning", "healthy": True}


class Distiller(L.LightningModule):
    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher.requires_grad_(False)
        self.student = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 5))

    def training_step(self, batch, batch_idx):
        logits, taught = self.student(batch), 6 * self.teacher(batch)
        softened = F.kl_div(
            (logits / 4).log_softmax(1), (taught / 4).softmax(1), reduction="batchmean"
        )
        return F.cross_entropy(logits, taught.softmax(1)) + 16 * softened

    def configure_optimizers(self):
        return torch.optim.Adam(self.student.parameters(), lr=5e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    loader = DataLoader(torch.randn(1024, 12), batch_size=32, shuffle=True)
    return Distiller(nn.Linear(12, 5)), {"train_dataloaders": loader}, {"max_epochs": 11}
