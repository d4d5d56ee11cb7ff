"""A warm-up that leads to too high a learning rate: once as it ends, and once with rollbacks.

python examples/too_high_a_rate.py
"""

import logging
import tempfile
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, Guard, GuardError

PEAK_RATE = 1.5


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 96), nn.ELU(), nn.Linear(96, 48), nn.Linear(48, 10))

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=PEAK_RATE, momentum=0.9)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=600)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def train(locator, log_dir):
    """Return the accuracy on digits that were held out."""
    L.seed_everything(0, verbose=False)
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    loader = DataLoader(TensorDataset(images[~held_out], labels[~held_out]), 32, shuffle=True)
    trainer = L.Trainer(
        callbacks=[Guard(anomaly=locator)],
        max_epochs=20,
        accelerator="cpu",
        default_root_dir=log_dir,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Classifier(), loader)
    return (module.net(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    error = None
    with tempfile.TemporaryDirectory() as scratch:
        print("Training at the defaults ...\n", flush=True)
        try:
            train(AnomalyLocator(), scratch)
        except GuardError as raised:
            error = raised
        print("\nThe same run with rollbacks ...\n", flush=True)
        locator = AnomalyLocator(on_finding="rollback", on_spike="rollback")
        accuracy = train(locator, scratch)
    print(f"\nAccuracy after {locator.rollbacks} rollbacks: {accuracy:.1%}")
    return error, locator, accuracy


if __name__ == "__main__":
    main()
