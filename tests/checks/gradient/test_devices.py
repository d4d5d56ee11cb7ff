"""The check on a simulated accelerator, and its handling of kernels that only CUDA runs."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, verify_gradients
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.probe.fixed_randomness import ConstantNoise, draws_noise
from lightning_guard.compat.dispatch import all_arguments, argument_defaults
from tests.simulated_device import on_simulated_device
from tests.support import Case, Notebook, alarms, quiet_trainer

aten = torch.ops.aten


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.rest = nn.Sequential(
            nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, 3)
        )

    def training_step(self, batch, batch_idx):
        images, labels = batch
        features = self.conv(images + torch.ones(1, device=self.device))
        return F.cross_entropy(self.rest(features), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(simulated, *callbacks, steps=2):
    torch.manual_seed(0)
    model = Classifier()
    data = TensorDataset(torch.randn(96, 2, 5, 5), torch.randint(3, (96,)))
    trainer = quiet_trainer(*callbacks, max_steps=steps, **simulated.trainer_options())
    trainer.fit(model, DataLoader(data, batch_size=12))
    return [p.detach().cpu().tolist() for p in model.parameters()]


def test_the_simulated_device_behaves_like_an_accelerator():
    def scenario(simulated):
        values = torch.arange(3.0, device=simulated.device)
        with pytest.raises(RuntimeError, match="all tensors to be on"):
            values + torch.ones(3)
        with pytest.raises(TypeError, match="float64"):
            values.double()
        total = (2 * values).sum()
        assert simulated.syncs == 0
        return total.item(), bool(total), values.tolist(), simulated.syncs

    assert on_simulated_device(scenario) == (6.0, True, [0.0, 1.0, 2.0], 3)


def test_a_sound_device_agrees_with_the_cpu_and_later_steps_make_no_sync():
    def scenario(simulated):
        check, syncs = GradientMeanCheck(), []
        counter = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: syncs.append(simulated.syncs)
        )
        return (
            fit(simulated, check, counter, steps=4),
            fit(simulated, steps=4),
            check.findings,
            syncs,
        )

    guarded, plain, [note], syncs = on_simulated_device(scenario)
    assert guarded == plain
    assert note.cause == "batch_coupled"
    assert note.summary.endswith("The CPU gives the same gradient at batch size 12.")
    assert len(set(syncs)) == 1


def wrong_weight_gradient(spoil, above):
    def kernel(result, grad_output, *args):
        if len(grad_output) <= above:
            return result
        return result[0], spoil(result[1]), result[2]

    return aten.convolution_backward, kernel


@pytest.mark.parametrize(
    ("fault", "size"),
    [
        pytest.param(wrong_weight_gradient(lambda g: 1.5 * g, 0), 1, id="always"),
        pytest.param(wrong_weight_gradient(lambda g: g.flip(0), 8), 12, id="real-size-only"),
        pytest.param(wrong_weight_gradient(lambda g: g * torch.nan, 4), 8, id="nan"),
        pytest.param((aten.convolution, lambda result, *args: result.flip(1)), 1, id="forward"),
    ],
)
def test_a_faulty_kernel_is_a_device_mismatch(fault, size):
    def scenario(simulated):
        simulated.faults.update([fault])
        fit(simulated, check := GradientMeanCheck(), steps=1)
        return check.findings

    [finding] = on_simulated_device(scenario)
    assert (finding.cause, finding.module, finding.op) == ("device_mismatch", "conv", "convolution")
    assert finding.evidence["first_bad_size"] == size
    assert "self.conv(" in finding.evidence["source"]["lines"][1]


@pytest.mark.parametrize(
    "name", ["softmax_over_batch", "unseeded_noise_generator", "vae_kl_summed"]
)
def test_the_device_is_not_blamed_for_the_model(name):
    case = Case.named(f"gradient/{name}")

    def scenario(simulated):
        truth, module, data, _ = case.load()
        check = GradientMeanCheck()
        quiet_trainer(check, max_steps=1, **simulated.trainer_options()).fit(module, **data)
        return truth, alarms(check.findings)

    truth, [finding] = on_simulated_device(scenario)
    assert finding.cause in truth["cause"]
    assert finding.line == case.culprit_line()
    assert "CPU" in finding.evidence["facts"]


def test_the_cpu_reference_keeps_to_its_budget():
    def scenario(simulated):
        model = Classifier().to(simulated.device)
        batch = torch.randn(8, 2, 5, 5), torch.randint(3, (8,))
        return [verify_gradients(model, batch, cpu_seconds=s).finding for s in (1e-9, 0)]

    hurried, switched_off = on_simulated_device(scenario)
    assert hurried.severity == switched_off.severity == "note"
    assert "needs a larger `cpu_seconds`" in hurried.summary
    assert "CPU" not in switched_off.summary


@pytest.mark.parametrize(
    "name",
    [
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_backward",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_efficient_attention_backward",
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_cudnn_attention_backward",
        "_scaled_dot_product_attention_math_for_mps",
        "_cudnn_rnn",
        "_cudnn_rnn_backward",
        "_lstm_mps",
        "lstm_mps_backward",
    ],
)
def test_dropout_inside_a_fused_kernel_is_switched_off(name):
    schema = getattr(aten, name).default

    class Kernel:
        _schema, tags, namespace = schema._schema, schema.tags, schema.namespace

        def __call__(self, *args, **kwargs):
            return all_arguments(schema, args, kwargs)

    arguments = [0.25] * sum(not a.kwarg_only for a in schema._schema.arguments)
    received = ConstantNoise(0.6, most_draws=1).__torch_dispatch__(Kernel(), (), arguments)
    rate = "dropout_p" if "dropout_p" in argument_defaults(schema) else "dropout"
    assert [key for key, value in received.items() if value is not False and value == 0] == [rate]
    if "backward" not in name:
        assert draws_noise(schema, arguments, {})


def test_fused_dropout_is_the_identity_forward_and_backward():
    values = torch.randn(5, 3, requires_grad=True)
    with ConstantNoise(0.6, most_draws=10):
        output, _ = torch.native_dropout(values, 0.5, True)
        output.sum().backward()
    assert torch.equal(output, values)
    assert torch.equal(values.grad, torch.ones(5, 3))


def test_tolerances_allow_for_tf32():
    on_cpu, on_cuda = (Rounding.of([torch.float32], torch.device(d)) for d in ("cpu", "cuda"))
    assert on_cpu.gradients < 2**-10 < on_cuda.gradients < 0.01


def test_cudnn_tunes_its_kernels_for_the_real_size_only(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    tuned = Notebook()

    def loss(model, batch):
        tuned.append((len(batch), torch.backends.cudnn.benchmark))
        return model(batch).square().mean()

    assert verify_gradients(nn.Linear(5, 3), torch.randn(4, 5), loss)
    assert set(tuned.read()) == {(1, False), (2, False), (4, True)}
    assert torch.backends.cudnn.benchmark


def test_an_unknown_kernel_gets_no_cpu_tensor():
    def scenario(simulated):
        devices = Notebook()

        def loss(model, batch):
            devices.append(batch.device.type)
            batch.data_ptr()  # as for an extension that has no device check
            return model(batch).square().mean()

        report = verify_gradients(nn.Linear(3, 1).to(simulated.device), torch.randn(4, 3), loss)
        return report.finding.summary, set(devices.read())

    summary, devices = on_simulated_device(scenario)
    assert "The CPU was not compared, because the step runs code outside torch" in summary
    assert devices == {"simulated"}
