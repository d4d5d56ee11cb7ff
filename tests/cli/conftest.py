import sys

import pytest

from tests.cli import models


@pytest.fixture(autouse=True)
def own_command_line(monkeypatch):
    """Hide pytest's arguments from LightningCLI, and undo the command's change to `sys.path`."""
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def heard(monkeypatch):
    """The findings that `tests.cli.models.hear` gets."""
    monkeypatch.setattr(models, "HEARD", [])
    return models.HEARD
