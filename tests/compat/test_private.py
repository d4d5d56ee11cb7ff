import pytest
from lightning.pytorch.demos.boring_classes import BoringModel
from torch.utils.data._utils import worker

from lightning_guard import Guard
from lightning_guard.compat.private import missing_names
from lightning_guard.findings.errors import DegradedWarning
from tests.support import quiet_trainer


def test_this_torch_has_every_name():
    assert missing_names() == {}


def test_a_missing_name_costs_one_warning_that_says_what_is_lost(monkeypatch):
    monkeypatch.delattr(worker, "_worker_loop")
    trainer = quiet_trainer(Guard(), max_steps=2, limit_val_batches=0)
    with pytest.warns(DegradedWarning, match="_worker_loop.*iterator is not searched") as caught:
        trainer.fit(BoringModel())
    assert [each.category for each in caught].count(DegradedWarning) == 1
    assert trainer.global_step == 2
