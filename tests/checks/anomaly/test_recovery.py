"""Rollbacks, and the checkpoint that is saved before we raise."""

import copy
import math

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.optim import SGD, Adam, lr_scheduler

from lightning_guard import AnomalyLocator, Guard, GuardError, read_findings
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    half_precision,
    is_finite,
    log_loss,
    make_loader,
)
from tests.checks.anomaly.test_distributed import Weights
from tests.checks.anomaly.test_divergence import (
    JUMP,
    ManualRegressor,
    Regressor,
    data,
    jumping,
    regression,
    train,
)
from tests.simulated_device import on_simulated_device
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings(
    "ignore:lightning_guard ", "ignore:The lr scheduler dict", "ignore:.*returned `None`"
)

ROW = 2 * SIZE + 1


def recovering(**options):
    return AnomalyLocator(**{"on_finding": "rollback", "on_spike": "rollback"} | options)


def loss_of(module):
    return regression(module.cpu(), *data().dataset.tensors).item()


class SetByHand(Regressor):
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = 1.2 if self.global_step >= JUMP else 0.02


class Rates(L.Callback):
    """Notes the rate with which each update is really made."""

    def on_train_start(self, trainer, module):
        self.used = used = []
        note = lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"])  # noqa: E731
        trainer.optimizers[0].register_step_post_hook(note)


def closed_form(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 60 if step >= JUMP else 1)


class SetBesideAScheduler(Regressor):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        optimizer.param_groups[0]["lr"] = 1.2 if self.global_step >= JUMP else 0.02


def giving_up(module, x, y):
    return loss if (loss := regression(module, x, y)).isfinite() else None


DIVERGING = {
    "by hand and scheduled": lambda: SetBesideAScheduler(schedule=jumping(1)),
    "handled": lambda: Regressor(schedule=jumping(60), loss=giving_up),
    "chained": lambda: Regressor(schedule=jumping(60)),
    "closed form": lambda: Regressor(schedule=closed_form),
    "manual": lambda: ManualRegressor(schedule=closed_form),
    "by hand": SetByHand,
}


@pytest.mark.parametrize("on_spike", ["rollback", "warn"])
@pytest.mark.parametrize("name", DIVERGING)
def test_a_diverging_run_ends_trained_at_a_lower_rate(name, on_spike, accelerator):
    module, locator, rates = DIVERGING[name](), recovering(on_spike=on_spike), Rates()
    train(module, locator, rates, accelerator=accelerator)
    assert locator.rollbacks >= 1
    assert rates.used[-1] == pytest.approx(1.2 * 0.5**locator.rollbacks)
    assert loss_of(module) < loss_of(Regressor()) / 3
    assert {finding.severity for finding in locator.findings} == {"warning"}


@pytest.mark.parametrize("name", ["chained", "closed form", "by hand"])
def test_a_resumed_run_remembers_the_lower_rate(name, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")  # Lightning 2.5 has no argument
    before, after = Rates(), Rates()
    train(DIVERGING[name](), recovering(), before).save_checkpoint("saved.ckpt")
    trainer = quiet_trainer(locator := recovering(), after, max_steps=250)
    trainer.fit(DIVERGING[name](), data(), ckpt_path="saved.ckpt")
    assert after.used == pytest.approx([before.used[-1]] * 10)
    assert locator.rollbacks >= 1


def test_an_average_that_a_callback_holds_is_rolled_back_too():
    class Averaging(L.Callback):
        def setup(self, trainer, module, stage):
            self.average = torch.optim.swa_utils.AveragedModel(module.net)

        def on_train_batch_end(self, trainer, module, *args):
            self.average.update_parameters(module.net)

    train(DIVERGING["chained"](), averaging := Averaging(), recovering(on_spike="warn"))
    assert max(p.abs().max() for p in averaging.average.parameters()) < 10


def test_no_rollback_is_spent_on_what_it_cannot_restore():
    class Weighted(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.weight = torch.tensor(math.nan if batch_idx > 2 else 1.0)

    module, locator = Weighted(lambda m, x, y: m.weight * log_loss(m, x, y)), recovering()
    assert (fault(module, make_loader(), locator).cause, locator.rollbacks) == ("bad_state", 0)


def test_a_new_run_with_the_same_callback_starts_at_its_own_rate():
    locator, rates = recovering(), Rates()
    train(DIVERGING["closed form"](), locator)
    train(DIVERGING["closed form"](), locator, rates, steps=5)
    assert rates.used == [0.02] * 5


def test_after_max_rollbacks_it_raises_and_names_a_checkpoint_from_before_the_climb():
    locator = recovering(max_rollbacks=2, lr_backoff=1)
    with pytest.raises(GuardError, match="divergence") as caught:
        train(Regressor(schedule=jumping(100)), locator, enable_checkpointing=True)
    assert locator.rollbacks == 2
    module = Regressor()
    module.load_state_dict(torch.load(caught.value.finding.evidence["checkpoint"])["state_dict"])
    assert loss_of(module) <= loss_of(Regressor())


class States(L.Callback):
    """Keeps the state before every batch, and then spoils a weight before one."""

    def __init__(self, spoil_at):
        self.spoil_at, self.at_start = spoil_at, {}

    def note(self, trainer, module):
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        state = module.state_dict(), optimizers, scaler and scaler.state_dict()
        return trainer.global_step, copy.deepcopy(state)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.at_start[batch_idx] = self.note(trainer, module)
        if batch_idx == self.spoil_at:
            module.net[0].weight.data[0, 0] = math.nan


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Model(norm=True), {}),
        (Model(norm=True), {"accumulate_grad_batches": 2}),
        (Model(norm=True), {"plugins": half_precision(scale=64)}),
        (TwoOptimizers(log_loss, norm=True), {}),
    ],
)
def test_damage_is_undone_exactly_and_the_rate_stays(module, options):
    locator, states = recovering(), States(spoil_at=141)
    trainer = quiet_trainer(states, locator, **options)
    trainer.fit(module, make_loader(150))
    (finding,) = locator.findings
    assert (finding.cause, locator.rollbacks) == ("bad_state", 1)
    restored = int(finding.evidence["facts"]["Rollback"].rstrip(".").rpartition(" ")[2])
    assert restored <= finding.global_step
    assert_identical(
        states.at_start[142][1], next(s for n, s in states.at_start.values() if n == restored)
    )
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01
    assert is_finite(module)


def test_an_overflowed_optimizer_state_is_rolled_back():
    locator, module = (
        recovering(on_spike="warn"),
        Model(lambda m, x, y: m.net[3].bias.sum() * x.sum()),
    )
    trainer = quiet_trainer(locator)
    trainer.fit(module, make_loader(bad=[ROW], value=1e25))
    assert (locator.findings[-1].stage, locator.rollbacks) == ("optimizer", 1)
    assert all(v.isfinite().all() for s in trainer.optimizers[0].state.values() for v in s.values())


def test_a_skip_is_enough_for_a_bad_batch():
    states = []
    for action in ("rollback", "skip"):
        trainer = quiet_trainer(locator := AnomalyLocator(on_finding=action))
        trainer.fit(Model(norm=True), make_loader(bad=[ROW]))
        states.append(run_state(trainer))
        assert (locator.skipped_batches, locator.rollbacks) == (1, 0)
    assert_identical(*states)


def test_a_healthy_run_is_bit_identical(accelerator):
    states, guard = [], Guard(anomaly=recovering())
    for callbacks in ([guard], []):
        module = Regressor(Adam, schedule=jumping(0.1))
        states.append(run_state(train(module, *callbacks, accelerator=accelerator)))
    assert_identical(*states)
    assert [finding.cause for finding in guard.findings] == ["verified"]


def rolled_back_on(simulated):
    module, locator = Regressor(lr=1.2), recovering(lr_backoff=0.05)
    train(module, locator, steps=80, **simulated.trainer_options())
    return [finding.cause for finding in locator.findings], locator.rollbacks, loss_of(module)


def test_on_a_device():
    causes, rollbacks, loss = on_simulated_device(rolled_back_on)
    assert causes.count("divergence") == rollbacks >= 1
    assert loss < loss_of(Regressor()) / 3


def test_all_ranks_roll_back_together(tmp_path):
    weights, strategy = Weights(), DDPStrategy(start_method="fork")
    module = Regressor(SGD, schedule=jumping(60))
    train(module, recovering(), weights, steps=200, strategy=strategy, devices=2)
    module.load_state_dict(weights.load())
    assert loss_of(module) < loss_of(Regressor()) / 3
    assert any("New rate" in finding.evidence["facts"] for finding in read_findings(tmp_path))


@pytest.mark.parametrize("kind", [Model, TwoOptimizers])
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint", "ignore:Checkpoint dir")
def test_the_checkpoint_that_is_saved_before_raising_resumes(kind):
    module, loader = kind(log_loss, norm=True), make_loader(bad=[ROW], value=-1)
    finding = fault(module, loader, enable_checkpointing=True)
    path = finding.evidence["checkpoint"]
    assert path in str(finding)
    assert_identical(torch.load(path)["state_dict"], module.state_dict())

    resumed, locator = kind(log_loss, norm=True), AnomalyLocator(on_finding="skip")
    trainer = quiet_trainer(locator, max_epochs=2, enable_checkpointing=True)
    trainer.fit(resumed, loader, ckpt_path=path)
    assert (trainer.current_epoch, is_finite(resumed)) == (2, True)
    assert locator.findings[-1].cause == "domain"


@pytest.mark.parametrize(
    ("module", "loader", "is_on"),
    [(Model(), make_loader(bad=[ROW]), False), (Regressor(lr=3), data(), True)],
)
def test_no_checkpoint_if_they_are_off_or_the_state_is_not_good(module, loader, is_on, tmp_path):
    assert "checkpoint" not in fault(module, loader, enable_checkpointing=is_on).evidence
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("options", [{"lr_backoff": 0}, {"lr_backoff": 2}, {"max_rollbacks": -1}])
def test_wrong_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        AnomalyLocator(**options)
