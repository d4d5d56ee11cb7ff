"""A sequence model is worse with accumulation than with one batch of the same total size. Each
small batch averages over its own unpadded tokens, so tokens of short sequences weigh far more.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": False, "cause": ["uneven_weighting"]}


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = (
            nn.Embedding(12, 16),
            nn.GRU(16, 16, batch_first=True),
            nn.Linear(16, 12),
        )

    def loss(self, tokens):
        logits = self.out(self.rnn(self.embed(tokens[:, :-1]))[0])
        return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=0)

    def training_step(self, batch, batch_idx):
        return self.loss(batch[0])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch[0]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def texts(count):
    short = torch.rand(count, 1) < 0.7
    steps = torch.where(short, 1, 3) * torch.arange(20)
    tokens = (torch.randint(11, (count, 1)) + steps) % 11 + 1
    return TensorDataset(tokens * (torch.arange(20) < torch.where(short, 3, 20)))


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    batch_size, accumulate = 2, 8
    train, val = DataLoader(texts(128), batch_size, shuffle=True), DataLoader(texts(128), 128)
    loaders = {"train_dataloaders": train, "val_dataloaders": val}
    return LanguageModel(), loaders, {"max_epochs": 4, "accumulate_grad_batches": accumulate}
