"""The loss goes negative and keeps falling, while accuracy stays poor. The log_softmax was lost
when the head was replaced, so NLLLoss is given raw logits and rewards making all of them large.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {"check": "learning", "healthy": False, "cause": ["wrong_loss_input"]}


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
        self.head = nn.Linear(32, 6)
        self.criterion = nn.NLLLoss()

    def training_step(self, batch, batch_idx):
        features, labels = batch
        output = self.head(self.body(features))
        self.log("acc", (output.argmax(1) == labels).float().mean(), on_step=False, on_epoch=True)
        return self.criterion(output, labels)  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build():
    """Return (module, fit_kwargs, trainer_kwargs)."""
    L.seed_everything(0, verbose=False)
    features = torch.randn(1024, 16)
    loader = DataLoader(
        TensorDataset(features, features[:, :6].argmax(1)), batch_size=32, shuffle=True
    )
    return Classifier(), {"train_dataloaders": loader}, {"max_epochs": 4}
