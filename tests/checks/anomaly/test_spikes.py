import random

import pytest
import torch
from torch import nn

from lightning_guard import AnomalyLocator
from lightning_guard.checks.anomaly.detect.spikes import SpikeDetector
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    half_precision,
    make_loader,
    plain_loss,
)
from tests.support import assert_identical, quiet_trainer, run_state

ROW = 70 * SIZE + 2
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")


def linear(model=Model, **options):
    module = model(plain_loss, torch.optim.SGD, **options)
    module.net[2] = nn.Identity()
    return module


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Model, {}),
        (Model, {"accumulate_grad_batches": 4}),
        (TwoOptimizers, {}),
        (Model, {"plugins": 1}),
    ],
)
def test_a_spike_is_located_and_changes_nothing(model, options):
    locator, states = AnomalyLocator(), []
    for callbacks in ([locator], []):
        plugins = {"plugins": half_precision(1.0)} if "plugins" in options else {}
        trainer = quiet_trainer(*callbacks, **(options | plugins))
        trainer.fit(linear(model, lr=1e-6), make_loader(batches=80, bad=[ROW], value=500))
        states.append(run_state(trainer))
    (finding,) = locator.findings
    assert (finding.cause, finding.severity, finding.batch_idx) == ("spike", "warning", 70)
    first_reader = "" if model is TwoOptimizers else "net.0"
    assert (finding.module, finding.samples) == (first_reader, [2])
    assert finding.evidence["dataset_indices"] == [ROW]
    assert_identical(*states)


@pytest.mark.parametrize("backward", [False, True])
def test_the_layer_where_a_whole_batch_explodes(backward):
    class Amplifier(nn.Module):
        gain = 1.0

        def forward(self, x):
            return x * self.gain - (x.detach() * (self.gain - 1) if backward else 0)

    class Amplifying(Model):
        def training_step(self, batch, batch_idx):
            self.net[2].gain = 1e4 if batch_idx == 70 else 1.0
            return super().training_step(batch, batch_idx)

    module, locator = Amplifying(), AnomalyLocator()
    module.net[2] = Amplifier()
    quiet_trainer(locator).fit(module, make_loader(batches=72))
    assert [(f.batch_idx, f.module, f.samples) for f in locator.findings] == [(70, "net.2", None)]


def test_a_huge_gradient_is_a_spike_from_the_first_step():
    module = Model(lambda m, x, y: (m.net[0](x)).mean(), torch.optim.SGD, lr=0.0)
    locator = AnomalyLocator()
    quiet_trainer(locator).fit(module, make_loader(bad=[1], value=1e36))
    (finding,) = locator.findings
    assert (finding.cause, finding.batch_idx, finding.samples) == ("spike", 0, [1])
    assert 1e34 < finding.evidence["value"] < 1e36


def test_opting_in_to_skip_or_raise():
    loader = make_loader(batches=80, bad=[ROW], value=1e4)
    locator = AnomalyLocator(on_spike="skip")
    quiet_trainer(locator).fit(module := linear(), loader)
    assert locator.skipped_batches == 1
    assert module.net[0].weight.abs().max() < 1
    assert fault(linear(), loader, AnomalyLocator(on_spike="raise")).cause == "spike"


def test_unfreezing_is_no_spike():
    class Unfreezing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.gain.requires_grad_(batch_idx >= 70)

    module = Unfreezing(lambda m, x, y: plain_loss(m, x, y) + 1e4 * (m.gain - m.gain.detach()))
    module.gain = nn.Parameter(torch.zeros(()))
    locator = AnomalyLocator()
    quiet_trainer(locator).fit(module, make_loader(batches=80))
    assert locator.findings == []


def spikes_in(values, quantity="loss"):
    detector = SpikeDetector()
    return [n for n, value in enumerate(values) if detector.judge(quantity, 0, value)]


def test_a_loss_that_converges_to_zero_may_meet_a_hard_batch():
    assert spikes_in([2 * 0.97**n for n in range(1000)] + [1.5]) == []


def test_a_negative_loss_can_spike():
    noise = random.Random(0)
    assert spikes_in([noise.gauss(-3, 0.1) for _ in range(200)] + [100]) == [200]


def test_a_lasting_shift_becomes_normal():
    assert spikes_in([1.0, 1.1] * 50 + [50.0] * 100) == [100, 101, 102]


def test_the_range_survives_a_checkpoint():
    first, second = SpikeDetector(), SpikeDetector()
    for value in [1.0, 1.1] * 40:
        first.judge("loss", 0, value)
    second.load_state_dict(first.state_dict())
    assert second.judge("loss", 0, 100.0) == first.judge("loss", 0, 100.0) is not None


@pytest.mark.parametrize("first", [0, 7, 49])
@pytest.mark.parametrize("size", [200, 1e30])
def test_an_outlier_in_the_warm_up_does_not_hide_its_return(first, size):
    detector = SpikeDetector()
    losses = [size if step % 20 == first % 20 else 1 + step % 3 / 10 for step in range(120)]
    spikes = [step for step, loss in enumerate(losses) if detector.judge("loss", 0, loss)]
    assert spikes == [step for step in range(50, 120) if losses[step] == size]
