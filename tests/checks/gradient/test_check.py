"""The callback in one process: options, timing, what it leaves behind, and what it cannot check."""

import pickle
import re

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from lightning_guard import GradientMeanCheck, GuardError, GuardWarning, read_findings
from tests.checks.gradient.models import blamed_code
from tests.support import Case, Notebook, alarms, assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


class Steps:
    def __init__(self, reduction="mean"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))
        self.reduction, self.batch_size, self.lr = reduction, 8, 0.1

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction=self.reduction)

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        features = torch.randn(64, 6, generator=generator)
        return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


class Model(Steps, L.LightningModule):
    pass


class Scalars(DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))


def findings(model, check=None, loader=None, **options):
    check = check or GradientMeanCheck()
    quiet_trainer(check, **options).fit(model, loader)
    return check.findings


def causes(*args, **options):
    return [finding.cause for finding in findings(*args, **options)]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"on_finding": "skip"}, "'raise', 'stop', 'warn'"),
        ({"ignore": ["domain"]}, "'sum_reduction'"),
        ({"batch_sizes": 8}, "list of sizes"),
        ({"batch_sizes": [1]}, "2 or more"),
        ({"batch_sizes": [4, 0]}, "at least 1"),
        ({"every_n_steps": 0}, "at least 1"),
        ({"split_batch": "rows"}, "function"),
        ({"cpu_seconds": -1}, "at least 0"),
    ],
)
def test_a_wrong_option_fails_at_construction(option, message):
    with pytest.raises(ValueError, match=message):
        GradientMeanCheck(**option)


def test_a_pass_prints_one_line_and_stores_the_table(capsys, tmp_path):
    [note] = findings(Model())
    assert capsys.readouterr().err == (
        "lightning_guard note: gradient/verified: The gradient is repeatable, finite and the mean "
        "of its parts at batch size 8. Left out: dropout and other noise, which were switched "
        "off.\n"
    )
    assert read_findings(tmp_path) == [note]
    assert (note.batch_idx, note.global_step, note.phase, note.rank) == (0, 0, "train", 0)
    table = note.evidence["table"]
    assert [row["size"] for row in table] == [8]
    assert list(table[-1]) == ["size", "gradient_norm", "error", "spread", "tolerance"]
    assert all(row["error"] < 1e-5 and row["spread"] == 0 for row in table[1:])


def test_each_policy():
    with pytest.warns(GuardWarning, match="sum_reduction"):
        assert causes(Model("sum")) == ["sum_reduction"]
    trainer = quiet_trainer(GradientMeanCheck(on_finding="stop"))
    trainer.fit(Model("sum"))
    assert trainer.global_step == 1
    model = Model("sum")
    with pytest.raises(GuardError) as raised:
        findings(model, GradientMeanCheck(on_finding="raise"))
    assert raised.value.finding.op == "nll_loss"
    assert_identical(model.state_dict(), Model().state_dict())
    assert not causes(Model("sum"), GradientMeanCheck(on_finding="raise", ignore=["sum_reduction"]))


def test_sizes_above_the_loaders_show_a_fault_before_it_is_reached():
    class BreaksAtThirtyTwo(Model):
        def loss(self, batch):
            return super().loss(batch) / (len(batch[1]) < 32)

    assert causes(BreaksAtThirtyTwo()) == ["verified"]
    [finding] = findings(BreaksAtThirtyTwo(), GradientMeanCheck(batch_sizes=[8, 16, 32]))
    assert (finding.cause, finding.evidence["first_bad_size"]) == ("nonfinite", 32)
    assert [row["size"] for row in finding.evidence["table"]] == [8, 16, 32]


def test_repeats_catch_a_later_fault_and_report_it_once():
    class SumsLater(Model):
        def on_train_batch_end(self, *args):
            self.reduction = "sum" if self.global_step >= 3 else "mean"

    found = findings(SumsLater(), GradientMeanCheck(every_n_steps=2))
    assert [(f.cause, f.global_step) for f in found] == [
        ("verified", 0),
        ("verified", 2),
        ("sum_reduction", 4),
    ]


def test_the_noise_scale_matches_the_per_sample_gradients():
    model, logger = Model().eval(), Scalars()
    model.lr = 0.0
    features = torch.randn(1024, 6)
    labels = features[:, :3].argmax(1)

    def gradient(x, y):
        return torch.cat([g.flatten() for g in torch.autograd.grad(model.loss((x, y)), parameters)])

    parameters = list(model.parameters())
    each = torch.stack([gradient(x, y) for x, y in zip(features, labels, strict=True)])
    expected = float(each.var(dim=0).sum() / each.mean(dim=0).square().sum())
    loader = DataLoader(TensorDataset(features, labels), batch_size=64)
    findings(model, GradientMeanCheck(every_n_steps=1), loader, logger=logger)
    scales = [row["guard/gradient/noise_scale_samples"] for _, row in logger.rows]
    assert len(scales) == 16
    assert scales[-1] == pytest.approx(expected, rel=0.3)


def test_probes_leave_no_trace():
    class Busy(Model):
        def __init__(self):
            super().__init__()
            self.norm, self.mean, self.seen, self.calls = nn.BatchNorm1d(6), MeanMetric(), [], 0

        def training_step(self, batch, batch_idx):
            batch[0].mul_(2)
            loss = self.loss((self.norm(batch[0]), batch[1]))
            self.mean.update(loss.detach())
            self.log("loss", loss, on_epoch=True)
            self.seen.append(loss.item())
            self.calls += 1
            return loss

    states = []
    for callbacks in ([], [GradientMeanCheck(every_n_steps=2)]):
        trainer = quiet_trainer(*callbacks, accumulate_grad_batches=2)
        trainer.fit(model := Busy())
        states.append([run_state(trainer), model.seen, model.calls, model.mean.compute()])
        assert not any(p._backward_hooks for p in model.parameters())
        assert "running_mean" not in vars(model.norm)
    assert_identical(*states)


@pytest.mark.parametrize("size", [32, 320])
def test_the_work_is_a_few_batched_passes(size):
    calls = Notebook()

    class Counting(Model):
        def loss(self, batch):
            calls.append(len(batch[1]))
            return super().loss(batch)

    data = TensorDataset(torch.randn(size, 6), torch.randint(3, (size,)))
    assert causes(Counting(), loader=DataLoader(data, size)) == ["verified"]
    sizes = calls.read()
    assert 2 * size < sum(sizes[:-1]) < 8.5 * size
    assert len(sizes[:-1]) <= 3 * size.bit_length() + 4


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_batch_that_the_step_skips_is_followed_by_the_next():
    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) if batch_idx >= self.first else None

    Skipping.first = 2
    assert [(f.cause, f.batch_idx) for f in findings(Skipping())] == [("verified", 2)]
    Skipping.first = 7
    for options in ({}, {"max_steps": 2}):
        [note] = findings(Skipping(), **options)
        assert (note.cause, "no loss" in note.summary) == ("not_checked", True)


def test_lazy_layers_are_checked_once_they_exist():
    model = Model()
    model.net[0] = nn.LazyLinear(16)
    assert [(f.cause, f.batch_idx) for f in findings(model)] == [("verified", 1)]


class DrawsItself(Model):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class HoldsAnIterator(Model):
    def on_train_start(self):
        self.extra = iter(range(100))

    def loss(self, batch):
        return super().loss(batch) + next(self.extra)


class RunsOutOfMemory(Model):
    def loss(self, batch):
        if len(batch[1]) == 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(batch)


class NeedsEight(Model):
    def loss(self, batch):
        return super().loss((batch[0].view(8, 6), batch[1]))


class OneAtATime(Model):
    def setup(self, stage):
        self.batch_size = 1


@pytest.mark.parametrize(
    ("model", "reason", "remedy"),
    [
        (DrawsItself, "dataloader_iter", "verify_gradients"),
        (HoldsAnIterator, r"iterator \(`extra`\)", "verify_gradients"),
        (RunsOutOfMemory, "6 samples ran out of memory", "batch_sizes"),
        (NeedsEight, "on a part of the batch.*RuntimeError", "split_batch"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_what_cannot_be_checked_says_why_and_training_goes_on(model, reason, remedy):
    check, logger = GradientMeanCheck(on_finding="raise"), Scalars()
    trainer = quiet_trainer(check, max_steps=3, logger=logger)
    trainer.fit(model())
    [note] = check.findings
    assert (note.cause, trainer.global_step) == ("not_checked", 3)
    assert re.search(reason, note.summary)
    assert remedy in note.hint
    assert logger.rows[0][1]["guard/gradient/checked"] == 0


def test_batches_of_one_sample_are_checked_for_what_they_can_show():
    [note] = findings(OneAtATime(), max_steps=4)
    assert (note.cause, note.batch_idx) == ("verified", 2)
    assert "no larger one was tried" in note.summary


def test_an_engine_that_hides_its_gradients_is_named_once():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    check = GradientMeanCheck(every_n_steps=1)
    [note] = findings(Model(), check, strategy=DeepSpeedStrategy(), accelerator="auto")
    assert (note.cause, "DeepSpeed" in note.summary) == ("not_checked", True)


@pytest.mark.parametrize(("reduction", "cause"), [("mean", "verified"), ("sum", "sum_reduction")])
def test_manual_optimization_with_clipping(reduction, cause):
    class Manual(Model):
        def setup(self, stage):
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            nn.utils.clip_grad_norm_(self.parameters(), 0.01)
            optimizer.step()

    plain, guarded = quiet_trainer(), quiet_trainer(check := GradientMeanCheck())
    plain.fit(Manual(reduction))
    expected = run_state(plain)
    guarded.fit(Manual(reduction))
    assert [finding.cause for finding in check.findings] == [cause]
    assert_identical(run_state(guarded), expected)


def test_a_hook_that_clips_a_parameters_gradient_is_no_alarm_and_stays():
    model = Model()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    assert causes(model, max_steps=1) == ["verified"]
    assert max(p.grad.abs().max() for p in model.parameters()) == pytest.approx(0.01)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_submodule():
    model = Model("sum")
    model.net = torch.jit.script(model.net)
    assert causes(model, max_steps=4) == ["sum_reduction"]


@pytest.mark.parametrize("precision", ["16-true", "bf16-true", "64-true", "bf16-mixed", "scaler"])
@pytest.mark.parametrize(("reduction", "cause"), [("mean", "verified"), ("sum", "sum_reduction")])
def test_each_precision(precision, reduction, cause):
    options = {"precision": precision}
    if precision == "scaler":
        options = {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}
    assert causes(Model(reduction), max_steps=1, accumulate_grad_batches=2, **options) == [cause]


class ClassWeighted(Model):
    def loss(self, batch):
        weight = torch.tensor([1.0, 2.5, 7.0])
        return F.cross_entropy(self.net(batch[0]), batch[1], weight=weight)  # culprit


class Masked(Model):
    def loss(self, batch):
        losses, mask = F.cross_entropy(self.net(batch[0]), batch[1], reduction="none"), batch[1] > 1
        total = (losses * mask).sum()
        return total / mask.sum().clamp(min=1)  # culprit


class DividesAgain(Model):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss / self.trainer.accumulate_grad_batches  # culprit


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (ClassWeighted, "uneven_weighting"),
        (Masked, "uneven_weighting"),
        (DividesAgain, "wrong_scale"),
    ],
)
def test_a_loss_that_is_right_only_without_accumulation(model, cause):
    assert causes(model(), max_steps=1) == ["verified"]
    [finding] = findings(model(), accumulate_grad_batches=4)
    assert (finding.cause, finding.severity) == (cause, "warning")
    assert blamed_code(finding).endswith("# culprit")


def test_equal_counts_accumulate_correctly():
    balanced = TensorDataset(torch.randn(48, 6), torch.arange(48) % 3)
    loader = DataLoader(balanced, batch_size=6)
    assert causes(ClassWeighted(), loader=loader, accumulate_grad_batches=2) == ["verified"]


def test_accumulation_that_a_scheduler_starts_later():
    check, scheduler = GradientMeanCheck(), GradientAccumulationScheduler({1: 4})
    quiet_trainer(check, scheduler, max_epochs=2).fit(ClassWeighted())
    assert [(f.cause, f.epoch) for f in check.findings] == [
        ("verified", 0),
        ("uneven_weighting", 1),
    ]


def test_gradients_that_are_cleared_within_a_window():
    class Clearing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.zero_grad()

    [finding] = findings(Clearing(), accumulate_grad_batches=4)
    assert (finding.cause, "Only the last" in finding.summary) == ("wrong_scale", True)


def test_a_short_last_window_is_one_note():
    found = findings(Model(), accumulate_grad_batches=3, max_epochs=2)
    assert [(f.cause, f.severity) for f in found] == [
        ("verified", "note"),
        ("short_window", "note"),
    ]
    assert "2 of 3 batches" in found[1].summary
    assert causes(Model(), accumulate_grad_batches=3, max_steps=1) == ["verified"]


def test_quick_runs_the_tuner_and_further_fits():
    assert causes(Model(), fast_dev_run=True, accumulate_grad_batches=2) == ["verified"]
    trainer, model = quiet_trainer(check := GradientMeanCheck()), Model()
    Tuner(trainer).scale_batch_size(model, steps_per_trial=1, max_trials=2)
    trainer.fit(model)
    findings(Model("sum"), check)
    assert [finding.cause for finding in check.findings] == ["verified", "sum_reduction"]
    assert pickle.loads(pickle.dumps(check)).findings == check.findings


def test_state_resumes_from_a_weights_only_checkpoint():
    trainer = quiet_trainer(first := GradientMeanCheck(every_n_steps=4))
    trainer.fit(Model())
    trainer.save_checkpoint("last.ckpt")
    state = torch.load("last.ckpt", weights_only=True)["callbacks"][first.state_key]
    (second := GradientMeanCheck(every_n_steps=4)).load_state_dict(state)
    assert second.state_dict() == first.state_dict()
    assert state["noise"][0] > 0


def test_the_older_namespace():
    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    check = GradientMeanCheck()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pytorch_lightning.Trainer(callbacks=check, max_steps=1, **options).fit(Older("sum"))
    assert [(finding.cause, finding.module) for finding in check.findings] == [
        ("sum_reduction", "")
    ]


def test_a_compiled_model_is_compiled_once_and_stays_so():
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(None) or graph(*args)

    model = Model()
    model.net.insert(1, nn.BatchNorm1d(16))
    model.net = torch.compile(model.net, backend=backend, fullgraph=True)
    check = GradientMeanCheck(every_n_steps=2)
    assert causes(model, check, accumulate_grad_batches=2) == 2 * ["batch_coupled"]
    assert (len(graphs), len(runs)) == (1, 8)


def test_the_probes_keep_to_their_time():
    [note] = findings(Model(), GradientMeanCheck(max_seconds=0))
    assert (note.cause, note.batch_idx) == ("not_checked", 0)
    assert "`max_seconds`" in note.hint


def test_a_loss_that_is_nan_for_every_sample_takes_a_few_probes():
    calls = Notebook()

    class Broken(Model):
        def loss(self, batch):
            calls.append(len(batch[1]))
            return super().loss(batch) * torch.nan

    assert causes(Broken(), max_steps=1) == ["not_checked"]
    assert set(calls.read()) == {1, 8}
    assert len(calls.read()) <= 7


@pytest.mark.parametrize(
    "case",
    [case for case in Case.all("gradient", healthy=False) if "ddp" not in case.name],
    ids=str,
)
def test_a_trace_that_keeps_part_of_each_value_blames_the_same_line(case, monkeypatch):
    monkeypatch.setattr("lightning_guard.engine.ops.graph.KEPT_BYTES", 0)
    monkeypatch.setattr("lightning_guard.engine.ops.thinning.KEPT_BYTES", 0)
    truth, module, data, options = case.load()
    quiet_trainer(check := GradientMeanCheck(), **options).fit(module, **data)
    assert alarms(check.findings)[0].cause in truth["cause"]
    assert case.culprit_line() in (None, alarms(check.findings)[0].line)
