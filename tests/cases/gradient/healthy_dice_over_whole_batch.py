"""A lesion segmenter sums the Dice overlap over the whole batch before it takes the ratio, as is
usual when some images hold almost no lesion. The smoothing constant is not small against such an
overlap, but the loss stays between 0 and 1 at any batch size, and its gradient is plain autograd.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": True}

SMOOTH = 1.0


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 1, 1))

    def training_step(self, batch, batch_idx):
        images, masks = batch
        guess = self.net(images).sigmoid()
        return 1 - (2 * (guess * masks).sum() + SMOOTH) / (guess.sum() + masks.sum() + SMOOTH)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    masks = torch.zeros(32, 1, 64, 64)
    for mask, side in zip(masks, torch.randint(1, 8, (32,)), strict=True):
        mask[:, :side, :side] = 1
    loader = DataLoader(TensorDataset(3 * masks + torch.randn_like(masks), masks), batch_size=8)
    return Segmenter(), {"train_dataloaders": loader}, {"max_steps": 8}
