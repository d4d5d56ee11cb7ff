"""A fused optimizer's update is gated on the device, and its test is read afterwards."""

from contextlib import suppress
from functools import partial, wraps
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.optim import lr_scheduler
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset

from lightning_guard import AnomalyLocator, Guard, GuardError, read_findings
from lightning_guard.checks.anomaly.detect.training import TrainingDetector
from lightning_guard.engine.gate import GatedUpdate, can_be_gated
from lightning_guard.hosts.trainer import gating
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    half_precision,
    log_loss,
    make_data,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.simulated_device import on_simulated_device
from tests.support import Notebook, alarms, assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
ADAMW = partial(torch.optim.AdamW, fused=True)
SGD = partial(torch.optim.SGD, fused=True, momentum=0.9)
BATCHES, BAD_BATCH = 72, 61  # after the warm-up of the spike detector
ROW = BAD_BATCH * SIZE + 1


class Scheduled(Model):
    """Has what a late test could get wrong: buffers, random draws, a counter and a schedule."""

    def __init__(self, loss=plain_loss, optimizer=ADAMW, **options):
        super().__init__(loss, optimizer, norm=True, **options)
        self.net[2] = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Dropout(0.1))
        self.seen = 0

    def training_step(self, batch, batch_idx):
        self.seen += 1
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", plain_loss(self, *batch))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 200)]
        schedule = lr_scheduler.SequentialLR(optimizer, parts, [5])
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Averaging(Scheduled):
    def __init__(self, *args):
        super().__init__(*args)
        self.register_buffer("average", torch.zeros(1, 8))

    def on_train_batch_end(self, *args):
        self.average.lerp_(self.net[3].weight.detach(), 0.1)


def heavy_loss(module, features, targets):
    """Leaps on a large first feature, which BatchNorm would absorb."""
    return plain_loss(module, features, targets * features[:, :1].clamp(min=1.5) / 1.5)


def steep_loss(module, features, targets):
    """Only its gradient leaps."""
    output = module.net(features)
    return (
        plain_loss(module, features, targets)
        + ((output - output.detach()) * (features[:, :1] - 2).relu()).mean()
    )


def hinge_loss(module, features, targets):
    """Is 0 on a batch with a negative feature."""
    return plain_loss(module, features, targets) * (features.min() > 0)


def timed_division(module, features, targets):
    loss = plain_loss(module, features, targets)
    return loss / torch.tensor(float(module.global_step != BAD_BATCH))


@pytest.fixture
def gate(monkeypatch):
    """Gate on the CPU too, whose fused kernels obey. Notes each update that was left out."""
    left_out, revisited = Notebook(), GatedUpdate.revisited

    def noting(update):
        left_out.append(True)
        return revisited(update)

    def switch(is_on):
        monkeypatch.setattr(gating, "is_worth_gating", lambda trainer: is_on)
        return left_out

    monkeypatch.setattr(GatedUpdate, "revisited", noting)
    return switch


def outcome(module, value, *callbacks, rows=(ROW,), **options):
    options = {key: each() if key == "plugins" else each for key, each in options.items()}
    trainer = quiet_trainer(*callbacks, **options)
    torch.manual_seed(0)
    try:
        trainer.fit(module, make_loader(BATCHES, bad=rows, value=value), make_loader(1))
    except GuardError:
        state = {"module": module.state_dict(), "global_step": trainer.global_step}
        state["optimizers"] = [optimizer.state_dict() for optimizer in trainer.optimizers]
    else:
        state = run_state(trainer) | {"seen": module.seen}
    state["schedule"] = trainer.lr_scheduler_configs[0].scheduler.state_dict()
    state["scaler"] = trainer.precision_plugin.state_dict()
    assert not {"found_inf", "grad_scale"} & vars(trainer.optimizers[0]).keys()
    return state


def described(findings):
    fields = ("severity", "cause", "summary", "hint", "batch_idx", "global_step", "line", "samples")
    return [
        (*(getattr(finding, name) for name in fields), finding.evidence.get("dataset_indices"))
        for finding in alarms(findings)
    ]


@pytest.mark.parametrize(
    ("loss", "value", "actions", "options"),
    [
        (plain_loss, torch.nan, {"on_finding": "raise"}, {}),
        (root_loss, 0, {"on_finding": "raise"}, {"gradient_clip_val": 0.1}),
        (log_loss, -1, {"on_finding": "skip"}, {}),
        (log_loss, -1, {"on_finding": "skip"}, {"val_check_interval": BAD_BATCH + 1}),
        (log_loss, -1, {"on_finding": "skip"}, {"max_steps": BAD_BATCH + 1}),
        (log_loss, -1, {"on_finding": "skip"}, {"plugins": partial(half_precision, 8.0)}),
        (root_loss, 0, {"on_finding": "rollback"}, {"accumulate_grad_batches": 2}),
        (log_loss, -1, {"on_finding": "stop"}, {}),
        (root_loss, 0, {"on_finding": "warn"}, {}),
        (timed_division, 1, {"on_finding": "skip"}, {}),
        (heavy_loss, 1e3, {}, {}),
        (steep_loss, 1e5, {"on_spike": "skip"}, {"gradient_clip_val": 0.1}),
    ],
)
def test_findings_and_weights_are_those_of_a_blocking_read(gate, loss, value, actions, options):
    results = []
    for is_on in (False, True):
        left_out, locator = gate(is_on), AnomalyLocator(**actions)
        state = outcome(Scheduled(loss), value, locator, **options)
        results.append((state, described(locator.findings)))
    assert left_out.read()
    assert results[0][1][0][4] == BAD_BATCH
    assert_identical(*results)


@pytest.mark.parametrize(
    ("kind", "loss", "value", "optimizer", "options"),
    [
        (Scheduled, heavy_loss, 1e3, ADAMW, {}),
        (Scheduled, steep_loss, 1e5, SGD, {"gradient_clip_val": 0.1}),
        (Scheduled, hinge_loss, -1, ADAMW, {"val_check_interval": BAD_BATCH + 1}),
        (Scheduled, heavy_loss, 30, ADAMW, {"plugins": partial(half_precision, 8.0)}),
        (Scheduled, steep_loss, 3e4, ADAMW, {"plugins": partial(half_precision, 1024.0)}),
        (Averaging, heavy_loss, 1e3, ADAMW, {}),
    ],
)
def test_an_update_that_stands_is_made_after_all(gate, kind, loss, value, optimizer, options):
    left_out = gate(True)
    guarded, plain = (
        outcome(kind(loss, optimizer), value, *callbacks, **options)
        for callbacks in ([Guard()], [])
    )
    assert left_out.read()
    assert_identical(guarded, plain)


def test_a_checkpoint_holds_such_an_update(gate):
    left_out, saved = gate(True), []
    for name, callbacks in (("guarded", [AnomalyLocator()]), ("plain", [])):
        saver = ModelCheckpoint(name, "it", every_n_train_steps=BAD_BATCH + 1)
        outcome(Scheduled(heavy_loss), 1e3, saver, *callbacks, enable_checkpointing=True)
        content = torch.load(f"{name}/it.ckpt", weights_only=True)
        saved.append([content[key] for key in ("state_dict", "optimizer_states", "lr_schedulers")])
    assert left_out.read()
    assert_identical(*saved)


def test_a_diverging_run_is_rolled_back_and_slowed_alike(gate):
    class Restarting(Scheduled):
        def configure_optimizers(self):
            optimizer = Model.configure_optimizers(self)
            schedule = lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 30 else 4096)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    results = []
    for is_on in (False, True):
        gate(is_on)
        locator = AnomalyLocator(on_finding="rollback", on_spike="rollback", max_rollbacks=1)
        state = outcome(Restarting(optimizer=SGD), 1, locator, rows=())
        results.append((state["optimizers"][0]["param_groups"], described(locator.findings)[:1]))
    assert results[0][1]
    assert_identical(*results)


def test_the_loggers_get_the_same_values_at_the_same_steps(gate):
    tables = []
    for is_on in (False, True):
        gate(is_on)
        options = {"logger": (logger := CSVLogger(f"{is_on}")), "log_every_n_steps": 4}
        outcome(Scheduled(log_loss), -1, AnomalyLocator(on_finding="skip"), **options)
        tables.append(Path(logger.log_dir, "metrics.csv").read_text())
    assert tables[0] == tables[1]
    assert "gradient_norm_max" in tables[0]


def test_an_exception_in_the_next_batch_does_not_hide_the_finding(gate):
    def collate(samples, batches=iter(range(BATCHES))):  # noqa: B008
        if next(batches) > BAD_BATCH:
            raise OSError("no such file")
        return torch.utils.data.default_collate(samples)

    left_out, locator = gate(True), AnomalyLocator()
    with pytest.raises(OSError, match="no such file"):
        quiet_trainer(locator, limit_val_batches=0).fit(
            Scheduled(), make_loader(BATCHES, bad=[ROW], collate_fn=collate)
        )
    assert left_out.read()
    assert [(f.cause, f.batch_idx) for f in locator.findings] == [("bad_input", BAD_BATCH)]


@pytest.mark.parametrize("is_stream", [False, True])
def test_data_that_the_model_makes_sees_every_update(gate, is_stream):
    class Labelled(IterableDataset if is_stream else torch.utils.data.Dataset):
        def __init__(self, module):
            self.data, self.head = make_data(BATCHES, [ROW], 1e3), module.net[3]

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            features, target = self.data[index]
            return features, target + self.head.bias.detach()

        def __iter__(self):
            return map(self.__getitem__, range(len(self)))

    left_out, states = gate(True), []
    for callbacks in ([AnomalyLocator()], []):
        module, trainer = Scheduled(heavy_loss), quiet_trainer(*callbacks, limit_val_batches=0)
        data = Labelled(module) if is_stream else ConcatDataset([Labelled(module)])
        trainer.fit(module, DataLoader(data, SIZE))
        states.append(run_state(trainer))
    assert left_out.read()
    assert_identical(*states)


def test_a_step_hook_is_called_once_for_each_update(gate):
    class Hooked(Scheduled):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: calls.append(None))

    calls = []
    gate(True)
    outcome(Hooked(heavy_loss), 1e3, AnomalyLocator())
    assert len(calls) == BATCHES


class Forgetting(Scheduled):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == BAD_BATCH:
            self.trainer.optimizers[0].state.clear()


class Wrapping(Scheduled):
    def on_train_start(self):
        optimizer = self.trainer.optimizers[0]

        @wraps(step := optimizer.step)
        def shrinking(*args, **kwargs):
            step(*args, **kwargs)
            self.net[3].weight.data.mul_(0.99)

        optimizer.step = shrinking


class ShrinkingSchedule(Scheduled):
    def configure_optimizers(self):
        class Schedule(lr_scheduler.ConstantLR):
            def step(self):
                super().step()
                self.optimizer.param_groups[0]["params"][0].data.mul_(0.99)

        optimizer = Model.configure_optimizers(self)
        return [optimizer], [{"scheduler": Schedule(optimizer), "interval": "step"}]


@pytest.mark.parametrize("kind", [Forgetting, Wrapping, ShrinkingSchedule])
def test_a_spike_changes_nothing_where_the_update_has_code_around_it(gate, kind):
    gate(True)
    locator = AnomalyLocator()
    guarded, plain = (outcome(kind(heavy_loss, SGD), 1e3, *each) for each in ([locator], []))
    assert locator.findings[0].cause == "spike"
    assert_identical(guarded, plain)


def test_a_skipped_loss_decides_no_checkpoint(gate):
    gate(True)
    saver = ModelCheckpoint(monitor="loss_step", every_n_train_steps=BAD_BATCH + 1)
    locator = AnomalyLocator(on_finding="skip")
    outcome(Scheduled(log_loss), -1, saver, locator, enable_checkpointing=True)
    assert saver.best_model_score.isfinite()


def test_a_parameter_on_another_device_is_not_gated():
    def scenario(simulated):
        weights = [torch.ones(2, device=each) for each in (simulated.device, "cpu")]
        optimizer, answers = ADAMW(weights), []
        for weight in weights:
            weight.grad = torch.ones_like(weight)
            optimizer.step()
            answers.append(can_be_gated(optimizer, simulated.device))
        return answers

    assert on_simulated_device(scenario) == [True, False]


def on_two_ranks(module, *callbacks, **loader):
    trainer = quiet_trainer(*callbacks, strategy="ddp_fork", devices=2, limit_val_batches=0)
    trainer.fit(module, make_loader(2 * BATCHES, **loader))
    return module.state_dict()


def test_a_bad_batch_of_one_rank_is_skipped_on_all(gate):
    results = []
    for is_on in (False, True):
        left_out, locator = gate(is_on), AnomalyLocator(on_finding="skip")
        state = on_two_ranks(Scheduled(root_loss), locator, bad=[ROW], value=0)
        results.append((state, described(locator.findings)))
    assert len(left_out.read()) == 2
    assert results[0][1][0][-1] == [ROW]
    assert_identical(*results)


@pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.DegradedWarning")
def test_a_rank_that_fails_costs_no_rank_an_update(gate, monkeypatch):
    judge = TrainingDetector.judge_gated

    def failing(detector, optimizer):
        if dist.get_rank() == 1 and detector.batch.position["batch_idx"] == 9:
            raise KeyError("ours")
        judge(detector, optimizer)

    monkeypatch.setattr(TrainingDetector, "judge_gated", failing)
    left_out = gate(True)
    assert_identical(on_two_ranks(Scheduled(), AnomalyLocator()), on_two_ranks(Scheduled()))
    assert left_out.read()
    assert [finding.cause for finding in read_findings(".")] == ["not_checked"]


class Metered(Model):
    """Notes the syncs and the waits up to each step, since a hook would have to be waited for."""

    def __init__(self, simulated, counts, optimizer):
        super().__init__(optimizer=optimizer, norm=True)
        self.note = lambda: counts.append((simulated.syncs, simulated.waits))

    def training_step(self, batch, batch_idx):
        self.note()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("optimizer", "options", "syncs"),
    [
        (ADAMW, {}, 0),
        (ADAMW, {"gradient_clip_val": 1.0, "enable_progress_bar": True}, 0),
        (SGD, {"accumulate_grad_batches": 3, "enable_checkpointing": True}, 0),
        (torch.optim.SGD, {}, 1),
    ],
)
def test_a_healthy_step_never_waits_for_the_work_that_it_has_just_queued(optimizer, options, syncs):
    window = options.get("accumulate_grad_batches", 1)

    def scenario(simulated):
        counts, every = Notebook(), simulated.trainer_options() | options
        callbacks = Guard(gradient=False), LearningRateMonitor()
        trainer = quiet_trainer(*callbacks, logger=True, log_every_n_steps=1000, **every)
        trainer.fit(Metered(simulated, counts, optimizer), make_loader(140 * window))
        return counts.read()[20 * window :: window]

    (first_syncs, first_waits), *later = on_simulated_device(scenario)
    assert later[-1][0] - first_syncs == syncs * len(later)
    assert later[-1][1] - first_waits < 1.1 * (1 - syncs) * len(later) + 1


@pytest.mark.parametrize(("action", "window"), [("skip", 1), ("raise", 3)])
def test_a_device_with_a_queue_gives_the_finding_and_the_weights_of_the_cpu(gate, action, window):
    def scenario(simulated):
        left_out = gate(simulated is not None)
        locator, module = AnomalyLocator(on_finding=action), Model(root_loss, SGD)
        options = simulated.trainer_options() if simulated else {}
        trainer = quiet_trainer(locator, accumulate_grad_batches=window, **options)
        with suppress(GuardError):
            trainer.fit(module, make_loader(15, [7 * SIZE + 1], 0))
        assert len(left_out.read()) == 1
        weights = {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}
        return described(locator.findings), trainer.global_step, weights

    *found, weights = on_simulated_device(scenario)
    *expected, reference = scenario(None)
    assert (found, found[0][0][4]) == (expected, 7)
    torch.testing.assert_close(weights, reference)
