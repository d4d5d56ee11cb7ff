"""A tagger's loss looks better than it is and changes with the batch's longest sentence. The labels
are padded with 0, the "outside" tag, and the loss has neither an ignore_index nor the batch's mask,
so about half of what it averages is padding.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

TRUTH = {"check": "learning", "healthy": False, "cause": ["padding_in_loss"]}


def collate(sentences):
    words, tags = (
        pad_sequence(column, batch_first=True) for column in zip(*sentences, strict=True)
    )
    return {"words": words, "tags": tags, "mask": words != 0}


class Tagger(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = nn.Linear(16, 5)

    def training_step(self, batch, batch_idx):
        hidden = self.layer(self.embed(batch["words"]), src_key_padding_mask=~batch["mask"])
        return F.cross_entropy(self.head(hidden).flatten(0, 1), batch["tags"].flatten())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    sentences = []
    for length in torch.randint(3, 24, (512,)).tolist():
        words = torch.randint(1, 60, (length,))
        sentences.append((words, (words + (torch.rand(length) < 0.3)) % 5))
    loader = DataLoader(sentences, batch_size=16, shuffle=True, collate_fn=collate)
    return Tagger(), {"train_dataloaders": loader}, {"max_epochs": 3}
