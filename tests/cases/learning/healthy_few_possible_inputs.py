"""A survey has four questions with three answers each, one-hot encoded. Nearly every validation row
also occurs in training, because only 81 rows are possible. The respondents are split correctly.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

TRUTH = {"check": "learning", "healthy": True}


class SurveyModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    answers = torch.randint(3, (1280, 4))
    renews = (answers.sum(1) + 0.5 * torch.randn(1280) > 4).long()
    train, val = random_split(
        TensorDataset(F.one_hot(answers).flatten(1).float(), renews), [1024, 256]
    )
    loaders = {
        "train_dataloaders": DataLoader(train, batch_size=32, shuffle=True),
        "val_dataloaders": DataLoader(val, batch_size=64),
    }
    return SurveyModel(), loaders, {"max_epochs": 11}
