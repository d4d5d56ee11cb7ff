"""RAM climbs through every epoch. Each step's loss and metrics are appended to a list for the
epoch's summary without being detached, and a metric that is never backpropagated keeps its
activations.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "check": "memory",
    "healthy": False,
    "process": "main",
    "cause": ["retained_graph"],
    "holder": "outputs",
}


class DepthNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ELU(), nn.Conv2d(4, 1, 1))
        self.outputs = []

    def training_step(self, batch, batch_idx):
        images, depth = batch
        predicted = self.net(images)
        loss = F.l1_loss(predicted, depth)
        relative = ((predicted - depth).abs() / depth).mean()
        self.outputs.append({"loss": loss, "abs_rel": relative})  # culprit
        return loss

    def on_train_epoch_end(self):
        self.log("abs_rel", torch.stack([out["abs_rel"] for out in self.outputs]).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    images = torch.rand(32, 3, 96, 96)
    data = TensorDataset(images, 1 + images.mean(1, keepdim=True))
    loader = DataLoader(torch.utils.data.ConcatDataset([data] * 125), batch_size=4, shuffle=True)
    return DepthNet(), {"train_dataloaders": loader}, {"max_epochs": 1}
