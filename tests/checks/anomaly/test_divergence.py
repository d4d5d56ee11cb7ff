"""Weights that run away, and losses that rise for a reason."""

from statistics import median

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, GuardError
from lightning_guard.checks.anomaly.detect.loss_history import LossCurve, LossPoint
from tests.support import alarms, assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard ")

JUMP = 120


def regression(module, x, y):
    return F.mse_loss(module.net(x), y)


def jumping(factor):
    """Return a schedule whose rate leaps at step `JUMP`. Its state can be pickled."""
    return lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [JUMP], factor)


class Regressor(L.LightningModule):
    def __init__(self, optimizer=SGD, lr=0.02, schedule=None, loss=regression):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 12), nn.LeakyReLU(0.4), nn.Linear(12, 2))
        self.recipe, self.loss = (optimizer, lr, schedule), loss

    def training_step(self, batch):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        kind, lr, schedule = self.recipe
        optimizer = kind(self.parameters(), lr=lr)
        return [optimizer], [
            {"scheduler": schedule(optimizer), "interval": "step"}
        ] * 1 if schedule else []


class ManualRegressor(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self, *batch))
        self.optimizers().step()
        self.lr_schedulers().step()


def data(bad=()):
    x = torch.randn(640, 5, generator=torch.Generator().manual_seed(2))
    y = x[:, :2] * 2 + x[:, 2:4].abs()
    x[list(bad)] = torch.nan
    return DataLoader(TensorDataset(x, y), 16)


def train(module, *callbacks, steps=240, loader=None, **options):
    trainer = quiet_trainer(*callbacks, max_steps=steps, **options)
    trainer.fit(module, loader or data())
    return trainer


@pytest.mark.filterwarnings("ignore:The lr scheduler dict contains")
@pytest.mark.parametrize("kind", [Regressor, ManualRegressor])
def test_a_warning_comes_first_and_the_nan_gets_its_cause(kind, accelerator):
    locator = AnomalyLocator()
    with pytest.raises(GuardError):
        train(kind(schedule=jumping(60)), locator, accelerator=accelerator)
    warning, error = (finding for finding in locator.findings if finding.cause != "spike")
    assert (warning.severity, error.severity) == ("warning", "error")
    for finding in (warning, error):
        assert (finding.cause, finding.line) == ("divergence", None)
        assert JUMP - 5 <= finding.evidence["since_step"] <= JUMP + 3
        assert "MultiStepLR" in finding.evidence["facts"]["Rate"]
        assert finding.module in ("net.0", "net.2")
    assert not any(finding.samples for finding in locator.findings)
    assert locator.dataset_indices == {}


@pytest.mark.parametrize(("optimizer", "lr"), [(SGD, 3), (SGD, 1e12), (Adam, 30)])
def test_a_rate_that_is_too_high_from_the_start(optimizer, lr):
    locator = AnomalyLocator(on_spike="raise")
    with pytest.raises(GuardError) as caught:
        train(Regressor(optimizer, lr), locator)
    evidence = caught.value.finding.evidence
    assert caught.value.finding.cause == "divergence"
    assert (evidence["since_step"], evidence["learning_rate"]) == (0, lr)


class Classifier(Regressor):
    """After `JUMP` its labels move on by `shift` classes."""

    def __init__(self, shift=0, **options):
        super().__init__(**options)
        self.net = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 10))
        self.shift, self.losses = shift, []

    def training_step(self, batch):
        labels = torch.cat([batch[0], -batch[0]], 1).argmax(1) + self.shift * (
            self.global_step > JUMP
        )
        loss = F.cross_entropy(self.net(batch[0]), labels % 10)
        self.losses.append(loss.item())
        return loss


def test_a_run_that_loses_what_it_had_learned_is_rolled_back():
    train(plain := Classifier(optimizer=Adam, schedule=jumping(25)))
    first, last = plain.losses[0], median(plain.losses[-40:])
    assert first < last < 4 * first
    locator = AnomalyLocator(on_spike="rollback", ignore=["spike"])
    train(guarded := Classifier(optimizer=Adam, schedule=jumping(25)), locator, steps=400)
    assert {each.cause for each in alarms(locator.findings)} == {"divergence"}
    assert locator.rollbacks >= 1
    assert median(guarded.losses[-40:]) < first / 2


def test_a_new_task_that_is_learned_slowly_is_no_divergence():
    model, locator = Classifier(shift=1, optimizer=Adam, schedule=jumping(0.05)), AnomalyLocator()
    train(model, locator)
    assert min(model.losses[JUMP + 1 : JUMP + 60]) > model.losses[0]
    assert "divergence" not in [each.cause for each in locator.findings]


def test_an_exception_at_the_end_of_a_climb():
    def checked(module, x, y):
        if not (loss := regression(module, x, y)).isfinite():
            raise ArithmeticError
        return loss

    locator = AnomalyLocator()
    with pytest.raises(ArithmeticError):
        train(Regressor(schedule=jumping(60), loss=checked), locator)
    assert (locator.findings[-1].cause, locator.findings[-1].severity) == ("divergence", "error")


def test_a_bad_row_during_a_climb_is_still_a_bad_row():
    with pytest.raises(GuardError, match="bad_input"):
        train(Regressor(Adam, 30), AnomalyLocator(), loader=data(bad=[500]))


def test_so_is_one_that_fails_in_an_op_before_any_weight():
    def logarithmic(module, x, y):
        return regression(module, (x.nan_to_num(-9) + 8).log(), y)

    with pytest.raises(GuardError, match="domain"):
        train(Regressor(Adam, 30, loss=logarithmic), AnomalyLocator(), loader=data(bad=[500]))


def test_ignoring_divergence_does_not_ignore_the_nan():
    with pytest.raises(GuardError, match="overflow"):
        train(Regressor(lr=3), AnomalyLocator(ignore=["divergence"]))


def test_without_a_rerun_the_growth_of_the_weights_decides():
    with pytest.raises(GuardError, match="divergence"):
        train(Regressor(lr=3), AnomalyLocator(rerun=False))


def after(module, factor, steps=1):
    return factor ** min(max(module.global_step - 90, 0) / steps, 1)


REASONS = {
    "a weight that jumps": lambda m, x, y: (
        regression(m, x, y) + after(m, 1e3) * m.net(x).square().mean() / 50
    ),
    "a growing penalty": lambda m, x, y: (
        regression(m, x, y) + after(m, 1e5, 60) * sum(p.abs().sum() for p in m.parameters()) / 1e3
    ),
    "larger targets": lambda m, x, y: regression(m, x, y * after(m, 300, 80)),
    "larger inputs": lambda m, x, y: regression(m, x * after(m, 100), y),
    "a loss that starts at 0": lambda m, x, y: regression(m, x, y) * min(m.global_step, 100),
}


@pytest.mark.parametrize("reason", REASONS)
def test_a_loss_that_rises_for_a_reason_is_no_divergence(reason):
    losses, locator, states = [], AnomalyLocator(ignore=["spike"]), []

    class Watching(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            losses.append(float(outputs["loss"]))

    for callback in (locator, Watching()):
        states.append(run_state(train(Regressor(Adam, 0.03, loss=REASONS[reason]), callback)))
    assert max(losses) > 10 * losses[0]
    assert alarms(locator.findings) == []
    assert_identical(*states)


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=80))
def test_any_curve_has_a_start_of_its_rise(losses):
    curve = LossCurve()
    for step, loss in enumerate(losses):
        curve.add(LossPoint(step, loss, 0.1))
    assert 0 <= curve.start_of_rise() < len(losses)


def test_a_long_curve_stays_short_and_finds_the_last_rise():
    curve = LossCurve()
    for step in range(20_000):
        level = 1.0 if step < 5000 else 3.0
        curve.add(LossPoint(step, level * 1.1 ** max(step - 19_900, 0), 0.1))
    assert len(curve.points) <= 512
    assert 19_895 <= curve.points[curve.start_of_rise()].step <= 19_915


class Factors(Regressor):
    """Tables that start tiny, and so grow many times over in a healthy run."""

    def __init__(self, penalty, sparse=False, **options):
        super().__init__(**options)
        self.net, self.penalty = nn.Embedding(64, 8, sparse=sparse), penalty
        nn.init.normal_(self.net.weight, std=0.01 if penalty else 1)

    def training_step(self, batch):
        x, y = batch
        users, items = (self.net((x[:, n] * 9).long() % 32 + 32 * n) for n in (0, 1))
        weight = self.penalty * min(max(self.global_step - 60, 0) / 30, 1)
        return F.mse_loss((users * items).sum(1), y[:, 0]) + weight * users.square().mean()


def test_healthy_growth_before_a_rise_is_not_held_against_the_weights():
    train(Factors(3000, optimizer=Adam), locator := AnomalyLocator(ignore=["spike"]), steps=120)
    assert locator.findings == []


def test_sparse_tables_that_diverge():
    with pytest.raises(GuardError, match="divergence"):
        train(Factors(0, sparse=True, lr=3), AnomalyLocator())


def test_an_objective_that_leaps_is_no_spike():
    module = Regressor(Adam, 0.003, loss=lambda m, x, y: regression(m, x, y) * after(m, 100))
    train(module, locator := AnomalyLocator(on_spike="skip"), steps=120)
    assert (locator.findings, locator.skipped_batches) == ([], 0)
