"""What no test of a single step sees: a bad logged metric, and a step that gives no loss."""

import csv

import pytest
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_loader
from tests.support import quiet_trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore:lightning_guard warning", "ignore:.*returned `None`"
)


class WithMetric(Model):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def validation_step(self, batch, batch_idx):
        self.error(self.net(batch[0]), batch[1])
        self.log("error", self.error)


class AfterValidation(Model):
    def validation_step(self, batch, batch_idx):
        pass

    def on_validation_epoch_end(self):
        self.log("error", torch.zeros(0).mean())


class AfterTraining(Model):
    def validation_step(self, batch, batch_idx):
        pass

    def on_train_epoch_end(self):
        self.log("error", float("inf"))


@pytest.mark.parametrize("epochs", [1, 3])
@pytest.mark.parametrize("model", [WithMetric, AfterValidation, AfterTraining])
def test_a_metric_that_is_not_finite_is_named_once(model, epochs):
    locator = AnomalyLocator()
    quiet_trainer(locator, max_epochs=epochs).fit(model(), make_loader(2), make_loader(2, [5]))
    [finding] = locator.findings
    assert (finding.severity, finding.cause) == ("warning", "nonfinite_metric")
    assert finding.evidence["metrics"] == ["error"]


def test_a_metric_whose_cause_was_found_is_not_reported_twice():
    class Logging(Model):
        def validation_step(self, batch, batch_idx):
            self.log("error", log_loss(self, *batch))

    locator = AnomalyLocator()
    quiet_trainer(locator, max_epochs=2).fit(Logging(), make_loader(2), make_loader(2, [5], -1))
    assert [finding.cause for finding in locator.findings] == ["domain"]


@pytest.mark.parametrize(
    ("is_idle", "batches", "causes"),
    [
        (lambda n: n >= 4, 120, ["no_loss"]),
        (lambda n: True, 12, ["no_loss"]),
        (lambda n: n < 110, 240, []),
        (lambda n: n % 10, 120, []),
    ],
    ids=["stops", "never", "warm-up", "now and then"],
)
def test_a_long_stretch_without_a_loss_is_a_warning(is_idle, batches, causes):
    class Idle(Model):
        def training_step(self, batch, batch_idx):
            return None if is_idle(batch_idx) else super().training_step(batch, batch_idx)

    quiet_trainer(locator := AnomalyLocator()).fit(Idle(), make_loader(batches))
    assert [finding.cause for finding in locator.findings] == causes


@pytest.mark.parametrize("window", [1, 2])
def test_the_logged_maximum_holds_a_spike(window):
    class Measuring(Model):
        largest = 0.0

        def on_before_optimizer_step(self, optimizer):
            norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters()])
            self.largest = max(self.largest, float(norm))

    loader = make_loader(140)
    loader.dataset.tensors[1][121 * SIZE] = 1e4
    module, locator, logger = Measuring(), AnomalyLocator(), CSVLogger(".")
    quiet_trainer(locator, logger=logger, log_every_n_steps=10, accumulate_grad_batches=window).fit(
        module, loader
    )
    assert locator.findings[0].cause == "spike"
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [row["guard/anomaly/gradient_norm_max"] for row in csv.DictReader(file)]
    assert max(map(float, filter(None, logged))) == pytest.approx(module.largest, rel=1e-5)
