"""Train a large sparse embedding with value clipping.

    python examples/sparse_embedding.py

A few popular items fill most of each batch, so their gradients are sums of hundreds of rows. Stock
Lightning cannot clip them at all, and clamping the stored rows would leave the sums unclipped.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import GuardPrecision

LIMIT = 1.0


class Ratings(L.LightningModule):
    def __init__(self, items, width):
        super().__init__()
        self.table = nn.Embedding(items, width, sparse=True)
        self.head = nn.Linear(width, 1)
        nn.init.zeros_(self.table.weight)
        self.errors, self.largest_entry = [], 0.0

    def training_step(self, batch, batch_idx):
        ids, ratings = batch
        squares = (self.head(self.table(ids)).squeeze(1) - ratings).square()
        self.errors.append(squares.mean().item())
        return squares.sum()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        entry = self.table.weight.grad.coalesce().values().abs().max().item()
        self.largest_entry = max(self.largest_entry, entry)

    def configure_optimizers(self):
        table = {"params": self.table.parameters(), "lr": 0.02}
        # The head sees every sample, so it gets a rule of its own.
        head = {"params": self.head.parameters(), "lr": 0.01, "gradient_clip_algorithm": "norm"}
        return torch.optim.SGD([table, head])


def batches(items, size, count):
    popularity = torch.arange(1, items + 1) ** -1.1
    true_ratings = torch.randn(items)
    ids = torch.multinomial(popularity, size * count, replacement=True).view(count, size)
    return DataLoader([(row, true_ratings[row]) for row in ids], batch_size=None)


def main(items=1_000_000, width=64, steps=200):
    L.seed_everything(0)
    model = Ratings(items, width)
    trainer = L.Trainer(
        plugins=[GuardPrecision("32-true")],
        gradient_clip_val=LIMIT,
        gradient_clip_algorithm="value",
        devices=1,
        max_epochs=1,
        log_every_n_steps=10,  # guard/clipping/* in TensorBoard
        enable_checkpointing=False,
    )
    trainer.fit(model, batches(items, 4096, steps))
    print(f"mean squared error: {model.errors[0]:.3f} at first, {model.errors[-1]:.3f} at last")
    print(f"largest entry of the table's gradient: {model.largest_entry} (limit {LIMIT})")
    return model


if __name__ == "__main__":
    main()
