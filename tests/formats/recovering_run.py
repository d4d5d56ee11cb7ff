"""The program behind the samples in `release_0_2`, which commit f173cad wrote.

Its run skips a bad batch, has a layer that no optimizer holds, diverges and is rolled back.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RATE, LEAP, LEAP_STEP, STEPS = 0.02, 60, 100, 200


class Recovering(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        features, targets = batch
        return F.mse_loss(self.head(3 * self.stem(features.log())), targets)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.head.parameters(), lr=RATE)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: LEAP if step >= LEAP_STEP else 1
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(bad=()):
    noise = torch.randn(8 * STEPS, 5, generator=torch.Generator().manual_seed(1))
    features, targets = noise[:, :4].exp(), noise.sum(1, keepdim=True) / 4
    features[list(bad), 0] = -1
    return DataLoader(TensorDataset(features, targets), batch_size=8)
