"""A fine-tune whose backbone never trains, the line that is why, and the same run without it.

The model began as a linear probe, which detaches its features. Later the backbone was added to the
optimizer, and the `.detach()` stayed. The loss still falls, since the head learns.

    python examples/backbone_never_trains.py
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

from lightning_guard import Guard

FEATURES = 16


class Classifier(L.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(FEATURES, 5)

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


class FormerProbe(Classifier):
    def forward(self, images):
        features = self.backbone(images).detach()
        return self.head(features)


def train(module, first_digit, log_dir, callbacks):
    """Train on five of the ten digits, and return the accuracy on images that were held out."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    chosen = (first_digit <= labels) & (labels < first_digit + 5)
    images, labels = images[chosen], labels[chosen] - first_digit
    held_out = torch.arange(len(labels)) % 4 == 0
    trainer = L.Trainer(
        callbacks=callbacks,
        max_epochs=5,
        accelerator="cpu",
        default_root_dir=log_dir,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    rows = TensorDataset(images[~held_out], labels[~held_out])
    trainer.fit(module, DataLoader(rows, 32, shuffle=True))
    return (module(images[held_out]).argmax(dim=1) == labels[held_out]).float().mean().item()


def fine_tune(kind, log_dir):
    """Pretrain a backbone on the digits 0 to 4, and fine-tune it on 5 to 9."""
    L.seed_everything(0, verbose=False)
    backbone = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, FEATURES), nn.GELU())
    train(Classifier(backbone), 0, log_dir, [])
    guard = Guard()
    accuracy = train(kind(backbone), 5, log_dir, [guard])
    print(f"\nAccuracy: {accuracy:.1%}\n", flush=True)
    return [finding for finding in guard.findings if finding.severity != "note"], accuracy


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    with tempfile.TemporaryDirectory() as scratch:
        print("Fine-tuning ...\n", flush=True)
        before = fine_tune(FormerProbe, scratch)
        print("Fine-tuning again without the .detach() ...\n", flush=True)
        return before, fine_tune(Classifier, scratch)


if __name__ == "__main__":
    main()
