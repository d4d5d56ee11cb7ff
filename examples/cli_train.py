"""A training script with `--guard.*` flags, whose data has one corrupt row.

python examples/cli_train.py fit                                   # stops, and names the row
python examples/cli_train.py fit --guard.anomaly.on_finding=skip   # drops its batch
python examples/cli_train.py fit -c configs/long_run.yaml -c configs/sparse.yaml
lightning-guard report lightning_logs
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GuardCLI

ITEMS = 1000


class Recommender(L.LightningModule):
    """Predicts an item's rating from a sparse embedding.

    Args:
        width: The size of an item's embedding.
        lr: The learning rate.
    """

    def __init__(self, width: int = 16, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.items = nn.Embedding(ITEMS, width, sparse=True)
        self.head = nn.Linear(width, 1)

    def training_step(self, batch):
        items, ratings = batch
        return nn.functional.mse_loss(self.head(self.items(items)).squeeze(1), ratings)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


class Ratings(L.LightningDataModule):
    """Random ratings.

    Args:
        batch_size: Ratings in a batch.
        corrupt_row: The row whose rating is NaN, or null for clean data.
    """

    def __init__(self, batch_size: int = 32, corrupt_row: int | None = 100):
        super().__init__()
        self.batch_size = batch_size
        self.corrupt_row = corrupt_row

    def train_dataloader(self):
        items, ratings = torch.randint(ITEMS, (256,)), torch.rand(256)
        if self.corrupt_row is not None:
            ratings[self.corrupt_row] = torch.nan
        return DataLoader(TensorDataset(items, ratings), batch_size=self.batch_size)


def main(args=None):
    defaults = {"max_epochs": 1, "log_every_n_steps": 1}
    return GuardCLI(
        Recommender, Ratings, trainer_defaults=defaults, seed_everything_default=0, args=args
    )


if __name__ == "__main__":
    main()
