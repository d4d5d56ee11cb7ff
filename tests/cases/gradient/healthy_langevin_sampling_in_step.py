"""An energy-based model draws its negatives with six Langevin steps inside `training_step`, from a
pool whose size is the loader's batch size, and chunks the joint output into real and drawn halves.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "check": "gradient",
    "healthy": True,
    "verdicts": ["verified", "batch_coupled", "not_checked"],
}
SIZE = 16


class Energy(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1)
        )

    def negatives(self):
        x = torch.rand(SIZE, 4) * 2 - 1
        for _ in range(6):
            x = (x + 0.005 * torch.randn_like(x)).requires_grad_()
            [slope] = torch.autograd.grad(self.net(x).sum(), x)
            x = (x.detach() + 10 * slope.clamp(-0.03, 0.03)).clamp(-1, 1)
        return x

    def training_step(self, batch, batch_idx):
        real, drawn = self.net(torch.cat([batch[0], self.negatives()])).chunk(2)
        return drawn.mean() - real.mean() + 0.1 * (real.square().mean() + drawn.square().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    data = TensorDataset(0.3 * torch.randn(128, 4))
    return Energy(), {"train_dataloaders": DataLoader(data, SIZE)}, {"max_epochs": 1}
