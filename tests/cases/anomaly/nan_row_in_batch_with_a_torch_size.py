"""One image is NaN, and each batch carries a `torch.Size` beside its tensors, as every TensorDict
does. The NaN must still be stopped before it reaches the weights.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "anomaly", "healthy": False, "cause": ["bad_input"], "batch": 2, "samples": [5]}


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
    images = torch.randn(128, 4, 4)
    images[37] = float("nan")
    loader = DataLoader(TensorDataset(images, torch.randint(3, (128,))), 16, collate_fn=collate)
    return Classifier(), {"train_dataloaders": loader}, {"max_epochs": 1}
