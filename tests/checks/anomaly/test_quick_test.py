"""The quick test of ordinary steps must give what the whole monitor gives."""

import math
import random
import sys
from contextlib import suppress
from statistics import median

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import Logger

from lightning_guard import AnomalyLocator, Guard, GuardError
from lightning_guard.checks.anomaly.detect import training
from lightning_guard.checks.anomaly.detect.quick_test import QuickTest
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    fault,
    log_loss,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.hosts.loop import programs as loops
from tests.simulated_device import DeviceTensor, on_simulated_device
from tests.support import assert_identical, quiet_trainer

pytestmark = loops.quiet
LATE = 77
ROW = LATE * SIZE + 1


class Scalars(Logger):
    name = version = ""

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, {k: v for k, v in metrics.items() if "anomaly" in k}))

    def log_hyperparams(self, params):
        pass


class At(L.Callback):
    def __init__(self, act):
        self.act = act

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == LATE:
            self.act(module, trainer.optimizers[0])


class Skipping(Model):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure() if batch_idx == LATE else optimizer.step(closure)


def late(loss):
    """Use `loss` in the late step and from then on."""
    return lambda module, *batch: (loss if module.global_step >= LATE else plain_loss)(
        module, *batch
    )


def raising(module, features, targets):
    return torch.distributions.Normal(module.net(features), 1).log_prob(targets).neg().mean()


def counting(module, features, targets):
    module.seen.append(None)
    return plain_loss(module, features, targets) / (LATE + 1 - len(module.seen))


def with_list(module):
    module.seen = []
    return module


def set_rate(rate):
    return At(lambda module, optimizer: optimizer.param_groups[0].update(lr=rate))


def frozen(module):
    module.net[0].requires_grad_(False)
    return module


SGD, NAN = torch.optim.SGD, math.nan
PROGRAMS = {
    "healthy": lambda: (Model(), 1.0),
    "input": lambda: (Model(), NAN),
    "forward": lambda: (Model(log_loss), -1),
    "backward": lambda: (Model(root_loss), 0),
    "buffer": lambda: (Model(norm=True), 1e30),
    "spike": lambda: (Model(lambda m, x, y: plain_loss(m, x, y * x[:, :1])), 1e4),
    "exception": lambda: (Model(raising), NAN),
    "state": lambda: (with_list(Model(counting)), 1.0),
    "no loss": lambda: (Model(late(lambda *_: None)), 1.0),
    "no update": lambda: (Skipping(log_loss), -1),
    "violent rate": lambda: (Model(optimizer=SGD), 1.0, set_rate(1e38)),
    "nan rate": lambda: (Model(optimizer=SGD), 1.0, set_rate(NAN)),
    "divergence": lambda: (Model(optimizer=SGD), 1.0, set_rate(1.5)),
    "unfrozen": lambda: (frozen(Model(root_loss)), 0, At(lambda m, _: m.requires_grad_())),
    "frozen": lambda: (Model(), 1.0, At(lambda module, _: frozen(module))),
    "lbfgs": lambda: (Model(log_loss, torch.optim.LBFGS, max_iter=2), -1),
}


def described(findings):
    return [(f.cause, f.severity, f.summary, f.line, f.batch_idx, f.samples) for f in findings]


@pytest.fixture
def both_ways(monkeypatch):
    def compare(run, is_used=True):
        passed, close = [], QuickTest._close
        monkeypatch.setattr(QuickTest, "_close", lambda self: passed.append(close(self)))
        quick = run()
        assert len(passed) > 50 or not is_used
        monkeypatch.setattr(training, "_ORDINARY_BEFORE_QUICK", math.inf)
        whole = run()
        assert quick[0] == whole[0]
        assert_identical(quick[1], whole[1])
        return quick[0][0]

    return compare


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_trainer_gets_the_same_findings_scalars_and_state(both_ways, name):
    def run():
        (module, value, *others), locator, logger = PROGRAMS[name](), AnomalyLocator(), Scalars()
        trainer = quiet_trainer(locator, *others, logger=logger, log_every_n_steps=40)
        with suppress(GuardError, ValueError):
            trainer.fit(module, make_loader(130, [ROW], value))
        state = module.state_dict()
        seen = described(locator.findings), logger.rows, locator.state_dict()["spikes"]
        return seen, {key: tensor.nan_to_num() for key, tensor in state.items()}

    findings = both_ways(run, is_used=name not in ("lbfgs", "no update"))
    assert bool(findings) == (name not in ("healthy", "frozen", "no loss"))


def spoil(model):
    model[0].weight.grad.div_(0)


@pytest.mark.parametrize(
    ("bad_rows", "late_edit", "is_stepped"),
    [([ROW], None, True), ([], spoil, True), ([], None, False), ([ROW], None, False)],
)
def test_a_loop_gets_the_same_findings_and_weights(both_ways, bad_rows, late_edit, is_stepped):
    def run():
        model, guard = loops.network(), loops.only_anomalies()
        optimizer, loss_of = torch.optim.Adam(model.parameters()), loops.regression(model)
        with suppress(GuardError), guard.watch(model, optimizer) as watch:
            for index, batch in enumerate(watch.loader(loops.loader(120, bad_rows))):
                optimizer.zero_grad()
                watch.step(loss_of, batch).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                if index == LATE and late_edit:
                    late_edit(model)
                if index != LATE or is_stepped:
                    optimizer.step()
        return [described(guard.findings)], model.state_dict()

    assert bool(both_ways(run)) == bool(bad_rows or late_edit)


def test_a_checkpoint_holds_the_steps_that_have_passed(tmp_path):
    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == LATE:
                trainer.save_checkpoint(tmp_path / "late.ckpt")

    locator = AnomalyLocator()
    quiet_trainer(locator, Saving()).fit(Model(), make_loader(90))
    state = torch.load(tmp_path / "late.ckpt")["callbacks"][locator.state_key]
    assert [series["count"] for series in state["spikes"]] == [LATE + 1] * 2


def scaling_in_place(module, features, targets):
    return log_loss(module, features.sub_(0.4), targets)


def scaling_in_numpy(module, features, targets):
    features.numpy()[:] -= 0.4
    return log_loss(module, features, targets)


@pytest.mark.parametrize("loss", [scaling_in_place, scaling_in_numpy])
def test_a_step_that_edits_its_batch_is_rerun_from_a_copy(loss):
    finding = fault(Model(loss), make_loader(90, [ROW], 0.1))
    assert (finding.op, finding.samples) == ("log", [1])
    assert "Inexact" not in finding.evidence["facts"]


def drawing(draw):
    def loss(module, features, targets):
        return log_loss(module, features + 0.01 * draw(), targets)

    return loss


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_step_that_draws_in_python_is_rerun_with_its_draws(draw):
    finding = fault(Model(drawing(draw)), make_loader(90, [ROW], -1))
    assert (finding.op, "Inexact" in finding.evidence["facts"]) == ("log", False)


def late_draw(module, features, targets):
    noise = random.random() if module.global_step >= module.first_step else 0
    return log_loss(module, features + 0.01 * noise, targets)


@pytest.mark.parametrize(("first_step", "is_exact"), [(LATE, False), (LATE - 50, True)])
def test_draws_that_begin_late_are_learnt_or_said_to_be_inexact(first_step, is_exact):
    (module := Model(late_draw)).first_step = first_step
    finding = fault(module, make_loader(90, [ROW], -1))
    assert ("Inexact" not in finding.evidence["facts"]) == is_exact


@pytest.mark.parametrize(("first_step", "cause"), [(LATE, "unknown"), (LATE - 1, "domain")])
def test_a_late_edit_of_the_batch_is_never_taken_for_a_bad_input(first_step, cause):
    def loss(module, features, targets):
        logs = features.log_() if module.global_step >= first_step else features.log()
        return plain_loss(module, logs, targets)

    finding = fault(Model(loss), make_loader(90, [ROW], -1))
    assert (finding.cause, "batch[0]" in finding.summary) == (cause, False)


@pytest.mark.filterwarnings("ignore:.*yielded None")
def test_batches_that_are_none_do_not_shift_the_position():
    batches = list(make_loader(90, [ROW]))
    batches[LATE - 4 : LATE - 2] = None, None
    finding = fault(Model(), torch.utils.data.DataLoader(batches, None, collate_fn=lambda b: b))
    assert (finding.batch_idx, finding.global_step) == (LATE, LATE - 2)


def test_an_ordinary_step_makes_few_calls_of_ours():
    class Counting(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            steps.append(0)
            if batch_idx == 105:
                sys.setprofile(count)
            if batch_idx == 115:
                sys.setprofile(None)

    def count(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("lightning_guard"):
            steps[-1] += 1

    steps = []
    quiet_trainer(Guard(memory=False)).fit(Counting(), make_loader(120))
    assert 0 < median(steps[105:115]) < 30  # a few steps are sampled


@pytest.mark.parametrize("scales", [False, True])
def test_an_update_takes_one_sync_which_a_scaler_shares(scales):
    def scenario(simulated):
        class Metered(Model):
            def training_step(self, batch, batch_idx):
                counts.append(simulated.syncs + simulated.waits)
                return super().training_step(batch, batch_idx)

        counts, options = [], simulated.trainer_options()
        if scales:
            DeviceTensor.double = DeviceTensor.float  # the scaler inverts its scale in float64
            scaler = torch.GradScaler(simulated.device.type, init_scale=4.0)
            options["plugins"] = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        trainer = quiet_trainer(Guard(gradient=False), **options)
        trainer.fit(Metered(optimizer=SGD, norm=True), make_loader(221))
        return counts[-1] - counts[20]

    assert on_simulated_device(scenario) == 200
