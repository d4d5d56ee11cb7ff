"""A prototypical network: each batch is one episode, whose first half is the support set and whose
second half is the queries. A sample's role depends on its position by design.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": True, "verdicts": ["batch_coupled", "not_checked"]}
CLASSES, WAYS, SHOTS, EACH = 10, 5, 4, 40


class Prototypes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 8))

    def training_step(self, batch, batch_idx):
        (support, queries), (known, wanted) = self.embed(batch[0]).chunk(2), batch[1].chunk(2)
        classes = known.unique()
        centres = torch.stack([support[known == c].mean(0) for c in classes])
        distances = (queries[:, None] - centres).square().sum(2)
        return F.cross_entropy(-distances, (wanted[:, None] == classes).long().argmax(1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def episode():
    rows = torch.stack(
        [c * EACH + torch.randperm(EACH)[: 2 * SHOTS] for c in torch.randperm(CLASSES)[:WAYS]]
    )
    return rows[:, :SHOTS].flatten().tolist() + rows[:, SHOTS:].flatten().tolist()


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    labels = torch.arange(CLASSES).repeat_interleave(EACH)
    data = TensorDataset(torch.randn(CLASSES, 12)[labels] + torch.randn(len(labels), 12), labels)
    loader = DataLoader(data, batch_sampler=[episode() for _ in range(12)])
    return Prototypes(), {"train_dataloaders": loader}, {"max_epochs": 1}
