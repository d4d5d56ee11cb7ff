"""What a real accelerator would notice, on the simulated one."""

import math

import lightning as L
import pytest
import torch

from lightning_guard import AnomalyLocator, Guard, GuardError, read_findings, replay
from tests.checks.anomaly.programs import SIZE, Model, fault, log_loss, make_loader, root_loss
from tests.simulated_device import on_simulated_device
from tests.support import Case, Notebook, alarms, in_rerun, quiet_trainer

ROW = 2 * SIZE + 1


class Meter(L.Callback):
    def __init__(self, simulated):
        self.simulated, self.readings = simulated, []

    def on_train_batch_end(self, *args):
        self.readings.append((self.simulated.syncs, self.simulated.bytes_to_host))


def traffic(simulated, precision, options, update):
    """Return the most syncs and bytes of any step after the first, which checks the gradient."""
    guard, meter = (
        Guard(anomaly=AnomalyLocator(on_finding="skip"), update=update, learning=update),
        Meter(simulated),
    )
    options = options | simulated.trainer_options() | {"precision": precision}
    trainer = quiet_trainer(guard, meter, logger=True, log_every_n_steps=5, **options)
    trainer.fit(Model(optimizer=torch.optim.SGD, norm=True), make_loader(batches=110))
    assert alarms(guard.findings) == []
    return torch.tensor(meter.readings[2:]).diff(dim=0).amax(dim=0).tolist()


@pytest.mark.parametrize(
    ("precision", "options"),
    [("32-true", {}), ("16-true", {}), ("32-true", {"accumulate_grad_batches": 2})],
)
def test_a_healthy_step_syncs_once_and_copies_no_gradient(precision, options):
    assert on_simulated_device(traffic, precision, options, True)[0] == 1
    _, copied = on_simulated_device(traffic, precision, options, False)  # which sample values
    assert copied < 8 * 6 * 4  # the first layer's gradient alone


def located(simulated, name):
    truth, module, data, options = Case.named(f"anomaly/{name}").load()
    with pytest.raises(GuardError) as caught:
        quiet_trainer(AnomalyLocator(), **options, **simulated.trainer_options()).fit(
            module, **data
        )
    return truth, caught.value.finding


@pytest.mark.parametrize(
    "name",
    [
        "adam_eps_underflow",
        "adam_second_moment_overflow",
        "batchnorm_stats_poisoned",
        "gan_gradient_penalty",
        "half_gated_mlp_overflow",
        "nan_in_nested_batch",
        "sqrt_of_zero_distance",
    ],
)
def test_faults_are_located_on_a_device_without_float64(name):
    truth, finding = on_simulated_device(located, name)
    assert finding.cause in truth["cause"]
    assert (finding.total_batch_idx, finding.stage) == (truth["batch"], truth["stage"])
    assert finding.samples == truth["samples"]


@pytest.mark.parametrize("corrupted", [True, False])
def test_whether_the_transfer_is_at_fault(corrupted):
    def scenario(simulated):
        class Transferring(Model):
            def transfer_batch_to_device(self, batch, device, dataloader_idx):
                batch = [tensor.to(device) for tensor in batch]
                if corrupted and self.global_step == 2:
                    batch[0].host[1, 0] = math.nan
                return batch

        loader = make_loader(bad=[] if corrupted else [ROW])
        return fault(Transferring(), loader, **simulated.trainer_options())

    finding = on_simulated_device(scenario)
    assert (finding.cause, finding.samples) == ("bad_input", [1])
    assert finding.evidence["finite_on_host"] is corrupted
    assert ("finite on the CPU" in finding.summary) is corrupted


def test_a_kernel_that_makes_nan_is_not_called_an_overflow():
    def scenario(simulated):
        simulated.faults[torch.ops.aten.tanh] = lambda result, x: result * math.nan
        return fault(Model(), make_loader(), **simulated.trainer_options())

    finding = on_simulated_device(scenario)
    assert (finding.cause, finding.op, finding.module) == ("unknown", "tanh", "net.2")
    assert "finite on the CPU" in str(finding)


@pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.DegradedWarning")
def test_a_sticky_device_error_does_not_bury_the_fault(tmp_path):
    def scenario(simulated):
        errors, aten = Notebook(), torch.ops.aten

        def kernel(result, *args, **kwargs):
            if errors.read():
                raise RuntimeError("device-side assert triggered")
            return result

        def loss(module, features, targets):
            if in_rerun():  # it breaks the device for good
                errors.append(None)
            return log_loss(module, features, targets)

        simulated.faults |= dict.fromkeys((aten.log, aten.sum, aten.copy_), kernel)
        trainer = quiet_trainer(AnomalyLocator(on_finding="skip"), **simulated.trainer_options())
        with pytest.raises(RuntimeError):  # ours, or the device's again as Lightning tears down
            trainer.fit(Model(loss, norm=True), make_loader(bad=[ROW], value=-1))

    on_simulated_device(scenario)
    (finding,) = read_findings(tmp_path)
    assert (finding.severity, finding.batch_idx, finding.stage) == ("error", 2, "forward")
    assert "device-side assert" in finding.summary


def test_a_devices_bundle_replays_on_the_cpu():
    def scenario(simulated):
        return fault(
            Model(root_loss), make_loader(bad=[ROW], value=0), **simulated.trainer_options()
        )

    assert replay(on_simulated_device(scenario).evidence["bundle"], Model(root_loss)).op == "sqrt"
