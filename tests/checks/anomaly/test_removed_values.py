"""A NaN that the user's code removes is a warning. Only one that reaches an update ends the run."""

import pytest
import torch

from lightning_guard import AnomalyLocator, GuardError
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    fault,
    is_finite,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.hosts.loop import programs as loops
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = loops.quiet
ROW = 2 * SIZE + 1


def clean(module):
    for parameter in module.parameters():
        parameter.grad.nan_to_num_(0, 0, 0)


class AfterBackward(Model):
    on_after_backward = clean


class BeforeStep(Model):
    def on_before_optimizer_step(self, optimizer):
        if not all(p.grad.isfinite().all() for p in self.parameters()):
            self.zero_grad()


class InClipping(Model):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        clean(self)


class ManualCleaning(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self, *batch))
        self.finish()

    def finish(self):
        clean(self)
        self.optimizers().step()


class ManualSkipping(ManualCleaning):
    def finish(self):
        if all(p.grad.isfinite().all() for p in self.parameters()):
            self.optimizers().step()


@pytest.mark.parametrize(
    ("model", "window"),
    [
        *((model, n) for model in (AfterBackward, BeforeStep, InClipping) for n in (1, 2)),
        (ManualCleaning, 1),
        (ManualSkipping, 1),
    ],
)
@pytest.mark.parametrize(
    ("loss", "value", "cause"),
    [(root_loss, 0, "singular_gradient"), (plain_loss, float("nan"), "bad_input")],
)
def test_a_module_that_removes_it_is_warned_and_unchanged(model, window, loss, value, cause):
    locator, states = AnomalyLocator(), []
    for callbacks in [locator], []:
        trainer = quiet_trainer(*callbacks, accumulate_grad_batches=window)
        trainer.fit(model(loss), make_loader(bad=[ROW], value=value))
        states.append(run_state(trainer))
    [finding] = locator.findings
    assert (finding.severity, finding.cause, finding.batch_idx) == ("warning", cause, 2)
    assert "No update has applied" in str(finding)
    assert_identical(*states)


def test_a_hook_on_the_parameters_may_remove_it():
    module, locator = Model(), AnomalyLocator()
    for parameter in module.parameters():
        parameter.register_hook(torch.nan_to_num)
    quiet_trainer(locator).fit(module, make_loader(bad=[ROW]))
    assert [finding.severity for finding in locator.findings] == ["warning"]


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("hook", ["on_after_backward", "configure_gradient_clipping"])
def test_a_hook_that_removes_nothing_excuses_nothing(hook, window):
    module = type("Idle", (Model,), {hook: lambda self, *args, **kwargs: None})(root_loss)
    finding = fault(module, make_loader(bad=[ROW], value=0), accumulate_grad_batches=window)
    assert (finding.cause, finding.batch_idx, finding.samples) == ("singular_gradient", 2, [1])
    assert is_finite(module)


def test_a_nan_that_gets_past_the_cleaning_ends_the_run_however_many_were_removed():
    class Tiring(ManualCleaning):
        def finish(self):
            if self.global_step < 7:
                clean(self)
            self.optimizers().step()

    module = Tiring(root_loss)
    finding = fault(module, make_loader(bad=range(0, 8 * SIZE, SIZE), value=0))
    assert (finding.cause, finding.batch_idx) == ("singular_gradient", 7)
    assert is_finite(module)


@pytest.mark.parametrize("skips", [False, True])
def test_a_loop_may_clean_its_gradients_or_leave_the_update_out(skips):
    guard, model = loops.only_anomalies(), loops.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with guard.watch(model, optimizer) as watch:
        for batch in loops.loader(6, [9, 13]):
            optimizer.zero_grad()
            (loss := watch.step(loops.regression(model), batch)).backward()
            if skips and loss.isnan():
                continue
            clean(model)
            optimizer.step()
    [finding] = guard.findings
    assert (finding.severity, finding.line) == ("warning", loops.LOG_LINE)
    assert is_finite(model)


def test_a_loop_runs_again_after_an_error():
    model = loops.network()
    optimizer = torch.optim.AdamW(model.parameters())

    def cell(bad_rows):
        with (guard := loops.only_anomalies()).watch(model, optimizer) as watch:
            loops.train(watch, loops.regression(model), optimizer, loops.loader(6, bad_rows))
        return guard.findings

    with pytest.raises(GuardError):
        cell([13])
    assert cell([]) == []
