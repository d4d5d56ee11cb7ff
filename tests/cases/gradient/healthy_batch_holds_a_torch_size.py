"""Each batch carries a `torch.Size` beside its tensors, as every TensorDict does (rl4co, TorchRL)
and as a collate function does that notes the images' shape. Copying the batch must not fail on it.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "gradient", "healthy": True}


def collate(rows):
    images = torch.stack([image for image, _ in rows])
    return {
        "pixels": images.flatten(1),
        "label": torch.stack([label for _, label in rows]),
        "shape": images.shape[1:],
    }


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch["pixels"]), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    dataset = TensorDataset(torch.randn(128, 4, 4), torch.randint(3, (128,)))
    return (
        Classifier(),
        {"train_dataloaders": DataLoader(dataset, 16, collate_fn=collate)},
        {"max_epochs": 1},
    )
