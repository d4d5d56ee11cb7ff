"""A generator and a discriminator are updated in turn with toggle_optimizer. Each has no gradient
and stands still while the other steps, and each keeps its applied gradient until its own next turn
clears it.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

TRUTH = {"check": "update", "healthy": True}


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
        self.discriminator = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))

    def generator_loss(self, real, noise):
        return F.softplus(-self.discriminator(self.generator(noise))).mean()

    def discriminator_loss(self, real, noise):
        fake = self.generator(noise).detach()
        return (F.softplus(-self.discriminator(real)) + F.softplus(self.discriminator(fake))).mean()

    def training_step(self, real, batch_idx):
        noise = torch.randn(len(real), 4, device=self.device)
        losses = self.generator_loss, self.discriminator_loss
        for optimizer, loss_of in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss_of(real, noise))
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(n.parameters(), lr=0.005, betas=(0.5, 0.999)) for n in networks]


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    loader = DataLoader(2 + 0.5 * torch.randn(512, 2), batch_size=16)
    return GAN(), {"train_dataloaders": loader}, {"max_epochs": 4}
