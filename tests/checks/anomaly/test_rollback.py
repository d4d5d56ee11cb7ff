"""A rollback undoes all or nothing, and a seeded run recovers in the same way every time."""

import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from torch import nn

from lightning_guard import AnomalyLocator
from lightning_guard.remedies.rollback import KeptState
from tests.checks.anomaly.programs import Model, make_data, make_loader, plain_loss
from tests.support import assert_identical, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")


class Leaping(Model):
    """Its rate leaps to one that diverges at `step`."""

    def __init__(self, step, rate=0.02):
        super().__init__(optimizer=torch.optim.SGD)
        self.net[2], self.step, self.rate = nn.Identity(), step, rate

    def configure_optimizers(self):
        groups = [{"params": layer.parameters()} for layer in (self.net[0], self.net[3])]
        return torch.optim.SGD(groups, self.rate)

    def on_train_batch_start(self, batch, batch_idx):
        self.leap = 60 if self.global_step >= self.step and not self.locator.rollbacks else 1

    def training_step(self, batch, batch_idx):
        loss = plain_loss(self, *batch)
        return loss.detach() + self.leap * (loss - loss.detach())


def fit(module, *callbacks, epochs=8):
    module.locator = AnomalyLocator(on_finding="rollback", on_spike="rollback")
    trainer = quiet_trainer(*callbacks, module.locator, max_epochs=epochs)
    trainer.fit(module, make_loader(16))
    assert module.locator.rollbacks == 1
    return trainer


def test_a_rate_that_groups_share_is_lowered_once():
    trainer = fit(Leaping(60, torch.tensor(0.02)))
    assert [float(g["lr"]) for g in trainer.optimizers[0].param_groups] == pytest.approx([0.01] * 2)


def test_a_pruned_model_is_rolled_back_and_its_rate_lowered():
    module = Leaping(20)
    trainer = fit(module, ModelPruning("l1_unstructured", amount=0.02))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01
    assert plain_loss(module, *make_data().tensors) < 0.05


@pytest.mark.parametrize("step", [66, 98], ids=["begun since", "begun before"])
def test_an_average_of_the_weights_stays_sound(step):
    module = Leaping(step)
    fit(module, StochasticWeightAveraging(0.02, swa_epoch_start=5, annealing_epochs=1))
    assert plain_loss(module, *make_data().tensors) < 0.01


def test_the_state_that_is_returned_to_does_not_depend_on_the_clock(monkeypatch):
    quick = fit(Leaping(90)).lightning_module.state_dict()
    keep = KeptState.__init__
    monkeypatch.setattr(KeptState, "__init__", lambda *args: time.sleep(0.1) or keep(*args))
    assert_identical(fit(Leaping(90)).lightning_module.state_dict(), quick)
