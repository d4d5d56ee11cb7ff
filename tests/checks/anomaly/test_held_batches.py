"""Where a read costs a sync or a collective, accumulated batches are judged with their update."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing import ProcessRaisedException

from lightning_guard import AnomalyLocator, Guard, GuardError, read_findings
from lightning_guard.checks.anomaly.detect.training import TrainingDetector
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_loader, plain_loss, root_loss
from tests.simulated_device import on_simulated_device
from tests.support import Notebook, alarms, assert_identical, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
WINDOW = 4
ROW = 5 * SIZE + 1  # in the second batch of the second window


class Meter(L.Callback):
    """Notes how far a count has moved during each batch."""

    def __init__(self, count, steps):
        self.count, self.steps, self.last = count, steps, 0

    def on_train_batch_end(self, trainer, *args):
        if trainer.is_global_zero:
            self.steps.append(-self.last + (now := self.count()))
            self.last = now


class Evaluated(Model):
    def validation_step(self, batch, batch_idx):
        pass


def test_only_the_update_syncs():
    def scenario(simulated):
        meter = Meter(lambda: simulated.syncs + simulated.waits, [])
        options = simulated.trainer_options() | {"accumulate_grad_batches": WINDOW}
        trainer = quiet_trainer(Guard(gradient=False), meter, logger=True, **options)
        trainer.fit(Model(optimizer=torch.optim.SGD, norm=True), make_loader(batches=80))
        return meter.steps[2 * WINDOW :]

    assert on_simulated_device(scenario) == [0, 0, 0, 1] * 18


def test_only_the_update_reduces(monkeypatch):
    calls, steps, reduce = [], Notebook(), dist.all_reduce

    def counting(*args, **kwargs):
        calls.extend([None] * (not kwargs))  # Lightning's own calls name their arguments
        return reduce(*args, **kwargs)

    monkeypatch.setattr(dist, "all_reduce", counting)
    options = {"strategy": "ddp_fork", "devices": 2, "accumulate_grad_batches": WINDOW}
    trainer = quiet_trainer(AnomalyLocator(), Meter(calls.__len__, steps), **options)
    trainer.fit(Model(), make_loader(batches=24))
    assert steps.read() == [0, 0, 0, 1] * 3


def test_our_ops_do_not_grow_with_the_number_of_tensors():
    def added(simulated, depth):
        counts = []
        for callbacks in ([Guard(gradient=False)], []):
            module, meter = Model(optimizer=torch.optim.SGD), Meter(lambda: simulated.ops, [])
            blocks = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(depth)]
            module.net = nn.Sequential(*blocks, nn.Linear(6, 1))
            trainer = quiet_trainer(*callbacks, meter, **simulated.trainer_options())
            trainer.fit(module, make_loader(batches=15))
            counts.append(min(meter.steps))
        return counts[0] - counts[1]

    assert 0 < on_simulated_device(added, 1) == on_simulated_device(added, 4) < 16


def outcome(options, loss, value, action, limits=None, **trainer_options):
    locator, module = (
        AnomalyLocator(on_finding=action, **limits or {}),
        Evaluated(loss, torch.optim.SGD, norm=True),
    )
    trainer = quiet_trainer(locator, accumulate_grad_batches=WINDOW, **options, **trainer_options)
    try:
        trainer.fit(module, make_loader(12, bad=[ROW], value=value), make_loader(1))
    except GuardError:
        assert action == "raise"
    fields = ("severity", "cause", "batch_idx", "global_step", "op", "line", "samples")
    found = [
        (*(getattr(finding, name) for name in fields), finding.evidence.get("dataset_indices"))
        for finding in alarms(locator.findings)
    ]
    return found, {name: tensor.cpu().numpy() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("loss", "value", "action", "options"),
    [
        (plain_loss, torch.nan, "raise", {}),
        (root_loss, 0, "raise", {}),
        (log_loss, -1, "stop", {}),
        (root_loss, 0, "warn", {}),
        (log_loss, -1, "skip", {}),
        (log_loss, -1, "raise", {"val_check_interval": 7}),
    ],
)
def test_the_finding_and_the_weights_are_those_of_a_test_at_once(loss, value, action, options):
    def scenario(simulated):
        return outcome(simulated.trainer_options(), loss, value, action, **options)

    found, state = on_simulated_device(scenario)
    expected, reference = outcome({}, loss, value, action, **options)
    assert (found, found[0][2], found[0][-1]) == (expected, 5, [ROW])
    torch.testing.assert_close(state, reference, equal_nan=True, atol=1e-5, rtol=1e-4)


def test_a_batch_beyond_the_budget_is_still_named():
    def scenario(simulated):
        limits = {"max_snapshot_mb": 1.5 * SIZE * 7 * 4 / 1e6}  # a batch and a half
        return outcome(simulated.trainer_options(), root_loss, 0, "raise", limits)[0]

    ((severity, _, batch_idx, _, op, *_),) = on_simulated_device(scenario)
    assert (severity, batch_idx, op) == ("error", 5, None)


def test_a_held_batch_is_judged_when_a_hook_chokes_on_its_loss():
    class Choking(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            int(outputs["loss"])

    def scenario(simulated):
        options = simulated.trainer_options() | {"accumulate_grad_batches": WINDOW}
        with pytest.raises(ValueError, match="NaN to integer"):
            quiet_trainer(Guard(), Choking(), **options).fit(Model(), make_loader(bad=[ROW]))

    on_simulated_device(scenario)
    assert [(f.cause, f.batch_idx) for f in alarms(read_findings("."))] == [("bad_input", 5)]


def test_a_held_batch_of_one_rank_ends_the_run_on_all():
    options = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": True}
    trainer = quiet_trainer(AnomalyLocator(), accumulate_grad_batches=8, **options)
    with pytest.raises(ProcessRaisedException, match="GuardError: anomaly/singular_gradient"):
        trainer.fit(Model(root_loss), make_loader(16, bad=[ROW], value=0))
    (finding,) = read_findings(".")
    assert finding.evidence["dataset_indices"] == [ROW]
    assert finding.batch_idx < 7


@pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.DegradedWarning")
@pytest.mark.parametrize("options", [{}, {"val_check_interval": 6}])
def test_a_rank_that_fails_in_a_window_keeps_nobody_waiting(monkeypatch, options):
    hold = TrainingDetector.hold

    def failing(detector):
        if dist.get_rank() == 1 and detector.state.batch.position["batch_idx"] == 4:
            raise KeyError("ours")
        hold(detector)

    monkeypatch.setattr(TrainingDetector, "hold", failing)
    states = []
    for callbacks in ([AnomalyLocator()], []):
        ranks = {"strategy": "ddp_fork", "devices": 2, "accumulate_grad_batches": WINDOW}
        trainer, module = quiet_trainer(*callbacks, **ranks, **options), Evaluated()
        trainer.fit(module, make_loader(24), make_loader(2))
        states.append(module.state_dict())
    assert_identical(*states)
    assert [finding.cause for finding in read_findings(".")] == ["not_checked"]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_warm_up_without_losses_is_no_finding():
    def loss(module, *batch):
        return plain_loss(module, *batch) if module.trainer.fit_loop.batch_idx > 110 else None

    def scenario(simulated):
        options = simulated.trainer_options() | {"accumulate_grad_batches": WINDOW}
        trainer = quiet_trainer(locator := AnomalyLocator(), **options)
        trainer.fit(Model(loss, torch.optim.SGD), make_loader(batches=120))
        return [finding.cause for finding in locator.findings]

    assert on_simulated_device(scenario) == []
