"""What a resume has lost, and resumes that lose nothing."""

import lightning as L
import pytest
import torch
from torch.optim import lr_scheduler

from lightning_guard import UpdateCheck
from tests.checks.learning.programs import Model, cross_entropy, loader, points, quiet
from tests.support import quiet_trainer

pytestmark = [
    quiet,
    pytest.mark.filterwarnings("ignore:You're resuming", "ignore:Be aware that when using"),
]


def resumed(build, was_guarded=True):
    model, *callbacks = build()
    first = quiet_trainer(*callbacks, *[UpdateCheck()] * was_guarded, max_epochs=3)
    first.fit(model, data := loader(*points(512)))
    first.save_checkpoint("first.ckpt")
    model, *callbacks = build()
    second = quiet_trainer(*callbacks, check := UpdateCheck(), max_epochs=6, limit_train_batches=4)
    torch.load("first.ckpt", weights_only=True)  # our record must hold only builtins
    second.fit(model, data, ckpt_path="first.ckpt")
    return [(each.cause, each.evidence["reason"]) for each in check.findings], check.findings


class Probe(L.Callback):
    def __init__(self, saves):
        self.weight, self.saves = torch.ones(1, requires_grad=True), saves
        self.optimizer = torch.optim.Adam([self.weight])

    def on_train_batch_end(self, *args):
        self.weight.sum().backward()
        self.optimizer.step()

    def state_dict(self):
        return self.optimizer.state_dict() if self.saves else {}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def test_an_optimizer_that_begins_again():
    kinds, [finding] = resumed(lambda: (Model(), Probe(saves=False)))
    assert kinds == [("bad_resume", "missing_state")]
    assert finding.evidence["missing"] == ["callbacks.Probe.optimizer"]
    assert resumed(lambda: (Model(), Probe(saves=True)))[0] == []
    assert resumed(lambda: (Model(), Probe(saves=False)), was_guarded=False)[0] == []


class Scheduled(Model):
    def __init__(self, schedule):
        super().__init__()
        self.schedule = schedule

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = self.schedule(optimizer, 16 * self.trainer.max_epochs)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


SCHEDULES = {
    "stretched": lambda o, total: lr_scheduler.LambdaLR(o, lambda n: max(1 - n / total, 0.02)),
    "fixed": lambda o, total: lr_scheduler.LambdaLR(o, lambda n: 1 - n % 48 / 49),
    "restarts": lambda o, total: lr_scheduler.CosineAnnealingWarmRestarts(o, 48, eta_min=1e-4),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_only_a_schedule_that_has_changed_is_a_jump(name):
    kinds = resumed(lambda: [Scheduled(SCHEDULES[name])])[0]
    assert kinds == [("bad_resume", "rate_jump")] * (name == "stretched")


class Centring(Model):
    def __init__(self):
        super().__init__(lambda m, x, y: cross_entropy(m, x + m.offset, y))
        self.offset = torch.tensor([40.0, *[0] * 7])

    def on_train_start(self):
        if self.global_step == 0:
            self.offset = torch.zeros(8)


def test_a_loss_that_jumps():
    assert resumed(lambda: [Centring()])[0] == [("bad_resume", "loss_jump")]


def test_a_schedule_that_counts_its_calls_is_not_disturbed():
    def counting(optimizer, total):
        calls.append(own := [])
        return lr_scheduler.LambdaLR(optimizer, lambda step: own.append(step) or 1.0)

    calls = []
    resumed(lambda: [Scheduled(counting)])
    assert calls[1] == [0, *range(49, 61)]
