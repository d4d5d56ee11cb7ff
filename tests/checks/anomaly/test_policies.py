"""`on_finding`, the GradScaler, damaged state and checkpoints."""

import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_guard import AnomalyLocator, GuardError, GuardWarning, read_findings
from lightning_guard.findings.errors import DegradedWarning
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    half_precision,
    is_finite,
    log_loss,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.support import assert_identical, quiet_trainer, run_state

ROW = 2 * SIZE + 1
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")


@pytest.mark.parametrize("model", [Model, TwoOptimizers])
def test_stop_ends_cleanly_before_the_update(model):
    locator, module = AnomalyLocator(on_finding="stop"), model(log_loss, norm=True)
    trainer = quiet_trainer(locator, max_epochs=3, gradient_clip_algorithm="value")
    trainer.fit(module, make_loader(bad=[ROW], value=0))
    assert [finding.cause for finding in locator.findings] == ["domain"]
    assert trainer.fit_loop.total_batch_idx == 2
    assert is_finite(module)


@pytest.mark.parametrize("model", [Model, TwoOptimizers])
def test_warn_reports_once_and_changes_nothing(model):
    locator, states = AnomalyLocator(on_finding="warn"), []
    for callbacks in ([locator], []):
        trainer = quiet_trainer(*callbacks, max_epochs=2)
        trainer.fit(model(root_loss, norm=True), make_loader(bad=[ROW], value=0))
        states.append(run_state(trainer))
    assert [(f.cause, f.severity) for f in locator.findings] == [("singular_gradient", "error")]
    assert_identical(*states)


def test_warn_warns():
    with pytest.warns(GuardWarning, match="anomaly/bad_input"):
        quiet_trainer(AnomalyLocator(on_finding="warn")).fit(Model(), make_loader(bad=[ROW]))


def test_an_ignored_cause_is_silent(tmp_path):
    locator = AnomalyLocator(ignore=["bad_input"])
    quiet_trainer(locator).fit(Model(), make_loader(bad=[ROW]))
    assert locator.findings == read_findings(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_finding": "halt"}, "'raise', 'stop', 'skip', 'rollback', 'warn'"),
        ({"ignore": ["nan"]}, "'bad_input'"),
        ({"patience": 0}, "at least 1"),
        ({"max_bundle_mb": math.nan}, "max_bundle_mb"),
        ({"rerun": "no"}, "True or False"),
    ],
)
def test_a_wrong_option_fails_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        AnomalyLocator(**options)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_scaler_finding_its_scale_is_no_alarm(fused, accumulate):
    locator, states = AnomalyLocator(), []
    for callbacks in ([locator], []):
        plugin = half_precision(scale=2.0**34)
        trainer = quiet_trainer(*callbacks, plugins=plugin, accumulate_grad_batches=accumulate)
        trainer.fit(Model(fused=fused), make_loader(batches=25 * accumulate))
        states.append(run_state(trainer) | {"scaler": plugin.state_dict()})
    assert plugin.scaler.get_scale() < 2**20
    assert locator.findings == []
    assert_identical(*states)


@pytest.mark.parametrize("model", [Model, TwoOptimizers])
def test_a_nan_loss_that_the_scaler_survives_is_a_warning(model):
    def loss(module, features, targets):
        return log_loss(module, features, targets).float()

    class Unclipped(model):
        def clip_gradients(self, *args, **kwargs):
            pass

    locator, module = AnomalyLocator(), Unclipped(loss)
    loader = make_loader(batches=12, bad=[ROW, ROW + SIZE, ROW + 2 * SIZE], value=-1)
    quiet_trainer(locator, plugins=half_precision(2.0**8)).fit(module, loader)
    assert [(f.cause, f.severity, f.samples) for f in locator.findings] == [
        ("domain", "warning", [1])
    ]
    assert is_finite(module)


@pytest.mark.parametrize(("loss", "value", "last"), [(log_loss, -1, 10), (root_loss, 0, 17)])
def test_a_fault_that_keeps_coming_under_a_scaler_raises(loss, value, last):
    loader = make_loader(batches=40, bad=range(0, 40 * SIZE, SIZE), value=value)
    finding = fault(Model(loss), loader, plugins=half_precision())
    assert (finding.severity, finding.batch_idx, finding.samples) == ("error", last, [0])
    assert "loss scale has fallen" in str(finding)


def test_a_scale_that_collapses_on_and_off_raises():
    loader = make_loader(batches=60, bad=range(0, 60 * SIZE, 2 * SIZE), value=0)
    finding = fault(Model(root_loss), loader, plugins=half_precision(4.0))
    assert finding.cause == "singular_gradient"


def test_poisoned_statistics_are_an_error_under_a_scaler_too():
    module = Model(log_loss, norm=True)
    assert fault(module, make_loader(bad=[ROW], value=0), plugins=half_precision()).batch_idx == 2
    assert is_finite(module)


class Exploding(Model):
    """Its learning rate is infinite on the third batch of the second epoch."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 10:
            self.trainer.optimizers[0].param_groups[0]["lr"] = math.inf


def test_a_bad_learning_rate_is_blamed_on_the_optimizer():
    finding = fault(Exploding(), make_loader(), max_epochs=2)
    assert (finding.stage, finding.total_batch_idx, finding.cause) == ("optimizer", 10, "overflow")
    assert finding.evidence["parameter"] == "net.0.weight"
    assert "lr = inf" in finding.summary


def test_the_state_key_is_named():
    finding = fault(Model(), make_loader(bad=range(SIZE), value=0), precision="16-true")
    assert (finding.stage, finding.evidence["state_key"]) == ("optimizer", "exp_avg_sq")


def test_an_update_that_ruins_the_next_optimizers_loss():
    module = TwoOptimizers(plain_loss, lr=math.inf)
    finding = fault(module, make_loader())
    assert (finding.stage, finding.evidence["parameter"][:5]) == ("optimizer", "net.3")


def test_a_weight_that_a_hook_spoils_is_bad_state():
    class Spoiling(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.net[0].weight.data[0, 0] = math.nan

    finding = fault(Spoiling(), make_loader())
    assert (finding.cause, finding.batch_idx) == ("bad_state", 2)
    assert finding.evidence["hooks"] == [Spoiling.on_train_batch_start.__qualname__]
    assert "train batch 3" in finding.summary
    assert finding.evidence["place"] == "net.0.weight"


@pytest.mark.parametrize("policy", ["raise", "stop", "warn"])
@pytest.mark.parametrize("every", [{}, {"every_n_train_steps": 1}])
@pytest.mark.parametrize("source", ["update", "gradient", "hook"])
def test_no_damaged_checkpoint_replaces_a_good_one(policy, every, source, tmp_path):
    class Spoiled(Exploding if source == "update" else Model):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss * (math.nan if source == "gradient" and self.global_step == 10 else 1)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if source == "hook" and self.global_step == 16:
                self.net[0].weight.data[0, 0] = math.nan

    checkpoint = ModelCheckpoint(tmp_path / "saved", save_last=True, **every)
    on_exception = OnExceptionCheckpoint(tmp_path / "saved", "last")
    locator = AnomalyLocator(on_finding=policy)
    trainer = quiet_trainer(
        locator, checkpoint, on_exception, max_epochs=3, enable_checkpointing=True
    )
    try:
        trainer.fit(Spoiled(), make_loader())
    except GuardError:
        assert policy == "raise"
    assert len(locator.findings) == 1
    files = list((tmp_path / "saved").glob("*.ckpt"))
    assert Path(checkpoint.best_model_path) in files
    for file in files:
        assert all(t.isfinite().all() for t in torch.load(file)["state_dict"].values()), file


def test_a_full_disk_loses_the_bundle_and_the_file_but_not_the_finding(tmp_path):
    (tmp_path / "guard").write_text("a file where the folder should be")
    with pytest.warns(DegradedWarning, match="could not s"):
        finding = fault(Model(), make_loader(bad=[ROW]))
    assert finding.cause == "bad_input"
    assert "bundle" not in finding.evidence


def test_a_missing_private_name_costs_the_line_and_not_the_finding(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr")
    with pytest.warns(DegradedWarning, match="lacks a private name"):
        finding = fault(Model(log_loss), make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.batch_idx) == ("unknown", 2)


@pytest.mark.parametrize("bad", [[], [ROW]])
def test_nothing_is_left_behind(bad):
    module, loader = Model(), make_loader(bad=bad)
    trainer = quiet_trainer(AnomalyLocator(), enable_checkpointing=True)
    owners = [trainer, trainer.strategy, trainer.precision_plugin, trainer.checkpoint_callback]
    owners += [loader, module]

    def methods_on_instances():
        return [
            {n for n in vars(owner) if callable(getattr(type(owner), n, None))} for owner in owners
        ]

    before = methods_on_instances()
    if bad:
        with pytest.raises(GuardError):
            trainer.fit(module, loader)
    else:
        trainer.fit(module, loader)
    assert methods_on_instances() == before
    assert isinstance(loader.batch_sampler, torch.utils.data.BatchSampler)


def test_the_learning_rate_finder_may_diverge():
    locator = AnomalyLocator()
    trainer, module = quiet_trainer(locator), Model(optimizer=torch.optim.SGD)
    module.lr = 0.01
    tuner = L.pytorch.tuner.Tuner(trainer)
    options = {"max_lr": 1e30, "num_training": 30, "early_stop_threshold": None}
    tuner.lr_find(module, make_loader(), update_attr=False, **options)
    trainer.fit(module, make_loader())
    assert locator.findings == []
