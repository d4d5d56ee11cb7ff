"""Small models for the command line, and ways to run it."""

import inspect
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GuardCLI

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
QUIET_FLAGS = [f"--trainer.{name}={value}" for name, value in QUIET.items()]


class Regression:
    def __init__(self, bad_row: int | None = None, sparse: bool = False):
        super().__init__()
        self.save_hyperparameters()
        self.table = nn.Embedding(16, 1, sparse=sparse)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.table(batch[0]), batch[1])

    validation_step = test_step = predict_step = training_step

    def train_dataloader(self):
        targets = torch.full((16, 1), 100.0)
        if self.hparams.bad_row is not None:
            targets[self.hparams.bad_row] = torch.nan
        return DataLoader(TensorDataset(torch.arange(16), targets), batch_size=4)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Model(Regression, L.LightningModule):
    pass


class LegacyModel(Regression, pl.LightningModule):
    pass


def take_rows(batch, rows):
    return [column[rows] for column in batch]


HEARD = []


def hear(finding):
    HEARD.append(finding)


def build(*args, cli=GuardCLI, model=Model, **options):
    """Return a CLI that has made its Trainer and run nothing."""
    return cli(model, args=list(args), **{"run": False, "trainer_defaults": QUIET} | options)


def run(*args, cli=GuardCLI, model=Model, **options):
    return build(*args, cli=cli, model=model, run=True, **options)


def refusal(capsys, *args, **options):
    """Return the error with which a CLI exits."""
    with pytest.raises(SystemExit, match="2"):
        build(*args, **options)
    return capsys.readouterr().err.partition("error:")[2]


def config(name, **content):
    Path(name).write_text(yaml.safe_dump(content))
    return f"--config={name}"


def settings(callback):
    """Return the constructor arguments that a Guard or a part holds."""
    names = inspect.signature(type(callback)).parameters.keys() - {"preset"}
    values = {name: getattr(callback, name) for name in names}
    return {k: settings(v) if isinstance(v, L.Callback) else v for k, v in values.items()}
