"""RAM grows by 200 MB with every cycle of training and validation. What holds it?

The loader is fed by a generator that shuffles the corpus at the start of each pass, and keeps the
copy. `MemoryTracker` names the list in the fourth epoch; the second run has the fix and is silent.
"""

import tempfile

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_guard import MemoryTracker

FEATURES = 5000


class Corpus(IterableDataset):
    def __init__(self, megabytes, keep_passes):
        self.rng = np.random.default_rng(0)
        self.rows = self.rng.random((megabytes * 50, FEATURES), dtype=np.float32)
        self.keep_passes = keep_passes
        self.shuffled_passes = []

    def __iter__(self):
        shuffled = self.rng.permutation(self.rows)
        if self.keep_passes:
            self.shuffled_passes.append(shuffled)  # the leak
        for batch in np.split(shuffled, 10):
            yield torch.tensor(batch[:, :8]), torch.tensor(batch[:, :1])


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        return nn.functional.mse_loss(self.head(inputs), targets)

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def train(megabytes, keep_passes):
    tracker = MemoryTracker(on_finding="stop")
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            callbacks=[tracker],
            max_epochs=6,
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            logger=False,
        )
        training = DataLoader(Corpus(megabytes, keep_passes), batch_size=None)
        validation = DataLoader(Corpus(1, keep_passes=False), batch_size=None)
        trainer.fit(Regressor(), training, validation)
    return tracker.findings


def main(megabytes=200):
    leaking = train(megabytes, keep_passes=True)
    fixed = train(megabytes, keep_passes=False)
    print(f"Findings: {len(leaking)} with the leak, {len(fixed)} without.")
    return leaking, fixed


if __name__ == "__main__":
    main()
