"""A masked language model has unshifted labels and reads in both directions, and some of the chosen
tokens are left as they are. That is the task, and neither a leak nor a missing shift.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

TRUTH = {"check": "learning", "healthy": True}

MASK = 20


def collate(rows):
    tokens = torch.stack(rows)
    chosen = torch.rand(tokens.shape) < 0.2
    hidden = chosen & (torch.rand(tokens.shape) < 0.8)
    return {
        "input_ids": tokens.masked_fill(hidden, MASK),
        "labels": tokens.masked_fill(~chosen, -100),
    }


class MaskedModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(21, 16)
        self.rnn = nn.LSTM(16, 24, batch_first=True, bidirectional=True)
        self.head = nn.Linear(48, 20)

    def training_step(self, batch, batch_idx):
        logits = self.head(self.rnn(self.embed(batch["input_ids"]))[0])
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    text = (torch.randint(20, (512, 1)) + torch.randint(1, 3, (512, 12)).cumsum(1)) % 20
    loader = DataLoader(text, batch_size=16, shuffle=True, collate_fn=collate)
    return MaskedModel(), {"train_dataloaders": loader}, {"max_epochs": 10}
