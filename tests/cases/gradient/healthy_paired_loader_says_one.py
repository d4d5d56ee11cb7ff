"""A semi-supervised model reads from a DataLoader subclass that pairs the batches of two inner
loaders. The subclass never passes a batch size to its base, so its `batch_size` attribute is the
default 1, while each of its batches holds sixteen samples of either kind.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": True}


class PairedLoader(DataLoader):
    def __init__(self, labelled, unlabelled, size):
        super().__init__(labelled)
        self.inner = [DataLoader(data, batch_size=size) for data in (labelled, unlabelled)]

    def __len__(self):
        return min(map(len, self.inner))

    def __iter__(self):
        return zip(*self.inner, strict=False)


class SemiSupervised(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 24), nn.ReLU())
        self.decoder = nn.Linear(24, 10)
        self.head = nn.Linear(24, 3)

    def training_step(self, batch, batch_idx):
        (cells, kinds), (unlabelled,) = batch
        reconstruction = F.mse_loss(self.decoder(self.encoder(unlabelled)), unlabelled)
        return F.cross_entropy(self.head(self.encoder(cells)), kinds) + reconstruction

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    cells, unlabelled = torch.randn(2, 128, 10)
    labelled = TensorDataset(cells, cells[:, :3].argmax(dim=1))
    loader = PairedLoader(labelled, TensorDataset(unlabelled), size=16)
    return SemiSupervised(), {"train_dataloaders": loader}, {"max_epochs": 1}
