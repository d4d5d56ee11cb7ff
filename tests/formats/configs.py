"""Run a LightningCLI config that a release has saved."""

import sys

import pytest
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_guard import Guard


def fit_from(config, cli, monkeypatch):
    """Return the Trainer and its one Guard."""
    saved_by = config.read_text().splitlines()[0].removeprefix("# lightning.pytorch==")
    pytest.importorskip("lightning", saved_by)  # an older one refuses Lightning's later options
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", str(config)])
    trainer = cli(BoringModel).trainer
    [guard] = [callback for callback in trainer.callbacks if isinstance(callback, Guard)]
    return trainer, guard
