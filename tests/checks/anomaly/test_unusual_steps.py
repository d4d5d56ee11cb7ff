"""Steps that go around Lightning, and hooks that come after ours."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, Guard, replay
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    fault,
    is_finite,
    log_loss,
    make_data,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.support import alarms, assert_identical, quiet_trainer

ROW = 2 * SIZE + 1
THIRD_BATCH = range(2 * SIZE, 3 * SIZE)
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")


def vanishing(module, features, targets):
    """Has a gradient of exactly 0 when the first features are."""
    return (module.net(features) * features[:, :1]).mean()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript_submodules(traced):
    module = Model(log_loss, norm=True)
    net = module.net
    module.net = torch.jit.trace(net, torch.rand(4, 6)) if traced else torch.jit.script(net)
    assert fault(module, make_loader(bad=[ROW], value=-1)).op == "log"
    assert is_finite(module)


@pytest.mark.filterwarnings("ignore:.*configure_optimizers")
@pytest.mark.parametrize("is_own", [False, True])
def test_an_optimizer_that_bypasses_lightning(is_own):
    class Raw(Model):
        def __init__(self):
            super().__init__(root_loss)
            self.automatic_optimization = False
            self.own = super().configure_optimizers() if is_own else None

        def training_step(self, batch, batch_idx):
            optimizer = self.own or self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.loss(self, *batch))
            optimizer.step()

        def configure_optimizers(self):
            return None if is_own else super().configure_optimizers()

    guard, batches = (
        Guard(anomaly=AnomalyLocator(on_finding="skip")),
        list(make_loader(bad=[ROW], value=0)),
    )
    quiet_trainer(guard).fit(guarded := Raw(), iter(batches))
    quiet_trainer().fit(plain := Raw(), iter(batches[:2] + batches[3:]))
    assert [(f.op, f.samples) for f in alarms(guard.findings)] == [("sqrt", [1])]
    assert_identical(guarded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("hook", ["on_before_optimizer_step", "configure_gradient_clipping"])
def test_a_nan_from_the_modules_own_hook_is_not_applied(hook):
    def normalise(self, optimizer, *args, **kwargs):
        for parameter in self.parameters():
            parameter.grad /= parameter.grad.norm()

    normalising = type("Normalising", (Model,), {hook: normalise})
    finding = fault(module := normalising(vanishing), make_loader(bad=THIRD_BATCH, value=0))
    assert (finding.cause, finding.batch_idx, finding.file) == ("division_by_zero", 2, __file__)
    assert is_finite(module)
    assert hook not in vars(module)
    assert replay(finding.evidence["bundle"], normalising(vanishing)).line == finding.line


def test_a_custom_optimizers_nan_is_found_at_its_batch():
    class Normalised(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self, closure):
            closure()
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad / parameter.grad.norm()

    finding = fault(Model(vanishing, Normalised), make_loader(bad=THIRD_BATCH, value=0))
    assert (finding.stage, finding.batch_idx, finding.op) == ("optimizer", 2, "Normalised.step")


def test_a_schedulers_nan_is_named_although_it_has_moved_on():
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            factor = torch.optim.lr_scheduler.LambdaLR(
                optimizer, lambda n: math.nan if n == 3 else 1
            )
            return [optimizer], [{"scheduler": factor, "interval": "step"}]

    finding = fault(Scheduled(), make_loader())
    assert finding.batch_idx == 3
    assert "lr = NaN" in finding.summary


@pytest.mark.parametrize("size", [6, 100_000])
def test_a_frozen_parameter_that_the_step_edits_counts_as_a_buffer(size):
    def loss(module, features, targets):
        module.average.data = 0.9 * module.average.data + features.log().mean()
        module.totals["loss"] += features.log().mean()
        return plain_loss(module, features, targets)

    locator, states = AnomalyLocator(on_finding="skip"), []
    batches = list(make_loader(bad=[ROW], value=-1))
    for callbacks, data in (([locator], batches), ([], batches[:2] + batches[3:])):
        module = Model(loss)
        module.average = nn.Parameter(torch.zeros(size), requires_grad=False)
        module.totals = {"loss": torch.zeros(())}
        quiet_trainer(*callbacks).fit(module, iter(data))
        states.append([module.state_dict(), module.totals])
    assert [(f.op, f.batch_idx) for f in locator.findings] == [("log", 2)]
    assert_identical(*states)


def test_infinities_that_a_step_writes_on_purpose():
    def loss(module, features, targets):
        module.mask = torch.ones(SIZE, SIZE).tril().log()
        module.log_prior.copy_(torch.tensor([0.0, 0.5]).log())
        module.transitions.data[0] = -math.inf
        return (module.net(features) + module.transitions).logsumexp(dim=1).mean()

    module, locator = Model(loss), AnomalyLocator()
    module.transitions = nn.Parameter(torch.zeros(3))
    module.register_buffer("mask", torch.zeros(0))
    module.register_buffer("log_prior", torch.zeros(2))
    quiet_trainer(locator).fit(module, make_loader())
    assert locator.findings == []


def test_a_member_that_the_batch_holds_twice():
    def loss(module, features, same):
        features -= 0.5
        return module.net(same.log()).mean()

    batches = ((x.clone(),) * 2 for x, _ in make_loader(bad=[ROW], value=0.25))
    assert fault(Model(loss), batches).cause == "domain"


@pytest.mark.parametrize("rows", [[77], [3, 60, 100]])
def test_samples_are_found_in_a_large_batch_without_a_clue(rows):
    module = Model(lambda m, x, y: plain_loss(m, x, y) + x.min().log())
    finding = fault(module, DataLoader(make_data(32, rows, value=-1), 128))
    assert finding.samples
    assert set(finding.samples) <= set(rows)
    assert len(rows) > 1 or finding.samples == rows


def test_only_the_harmful_one_of_a_members_bad_values_is_listed():
    def loss(module, features, targets):
        return (module.net(features) - targets)[~targets.isnan()].square().mean()

    loader = make_loader()
    loader.dataset.tensors[1][::SIZE] = math.nan
    loader.dataset.tensors[1][ROW] = math.inf
    assert fault(Model(loss), loader).samples == [1]


def test_rows_when_one_loader_also_validates_mid_epoch():
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            pass

    locator, loader = AnomalyLocator(on_finding="skip"), make_loader(bad=[21], shuffle=True)
    quiet_trainer(locator, val_check_interval=1, max_epochs=2).fit(Validating(), loader, loader)
    assert locator.dataset_indices == {"train": [21]}


def test_replay_keeps_what_hooks_have_set_and_has_a_trainer():
    class Annealing(Model):
        def __init__(self):
            super().__init__()
            self.temperature = 3.0

        def on_train_start(self):
            self.offset = 1

        def on_train_batch_end(self, *args):
            self.temperature -= 1

        def training_step(self, batch, batch_idx):
            rate = self.optimizers().param_groups[0]["lr"] / self.trainer.max_epochs
            return rate * (plain_loss(self, *batch) + self.offset) / self.temperature

    finding = fault(Annealing(), make_loader())
    assert replay(finding.evidence["bundle"], Annealing()).cause == "division_by_zero"


@pytest.mark.parametrize("convert", [lambda x: x.numpy(), lambda x: x.sum().item()])
def test_predictions_as_arrays_or_floats(convert):
    class Predicting(Model):
        def predict_step(self, batch):
            return convert(self.net(batch[0].log()))

    locator = AnomalyLocator()
    quiet_trainer(locator).predict(Predicting(), make_loader(bad=[ROW], value=-1))
    assert [(f.op, f.samples) for f in locator.findings] == [("log", [1])]


def test_stop_overrules_min_epochs():
    trainer = quiet_trainer(AnomalyLocator(on_finding="stop"), min_epochs=3, max_epochs=3)
    trainer.fit(Model(), make_loader(bad=[ROW]))
    assert (trainer.fit_loop.total_batch_idx, trainer.min_epochs) == (2, 3)


def test_a_nan_in_a_buffer_is_no_mask_although_it_began_as_one():
    def loss(module, features, targets):
        chances = features.detach()[:, 0]
        module.entropy -= (chances * chances.log()).sum()
        return plain_loss(module, features, targets)

    module = Model(loss)
    module.register_buffer("entropy", torch.zeros(()))
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert (finding.op, finding.evidence["reached"]) == ("log", "the buffer entropy")


@pytest.mark.parametrize("norm", [False, True])
def test_a_buffer_that_is_registered_late_is_watched(norm):
    def loss(module, features, targets):
        if module.global_step == 20:
            module.register_buffer("logs", torch.zeros(()))
        if module.global_step >= 20:
            module.logs += features.detach().log().sum()
        return plain_loss(module, features, targets)

    finding = fault(Model(loss, norm=norm), make_loader(30, [22 * SIZE], value=-1))
    assert (finding.op, finding.batch_idx) == ("log", 22)
    assert finding.evidence["reached"] == "the buffer logs"
