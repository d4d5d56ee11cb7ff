"""A skipped batch leaves the run as if the batch had never come."""

import copy
import math

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchmetrics import MeanSquaredError

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    half_precision,
    is_finite,
    log_loss,
    make_data,
    make_loader,
    root_loss,
)
from tests.support import assert_identical, quiet_trainer, run_state

BAD_BATCHES = (0, 3, 4, 7)
BAD_ROWS = [batch * SIZE + 1 for batch in BAD_BATCHES]
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")


class Measuring(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.error = MeanSquaredError()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.error.update(loss.detach().expand(SIZE, 1), batch[1])
        self.losses.append(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late_loss", outputs["loss"], on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        self.log("listed_loss", torch.stack(self.losses).mean())


SETUPS = {
    "adam": lambda: (Measuring(log_loss, norm=True), {}),
    "backward": lambda: (Measuring(root_loss, torch.optim.AdamW, norm=True), {}),
    "fused": lambda: (Measuring(log_loss, torch.optim.AdamW, fused=True), {}),
    "value clipping": lambda: (
        Measuring(log_loss, torch.optim.SGD, momentum=0.9),
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    ),
    "lbfgs": lambda: (Model(log_loss, torch.optim.LBFGS, max_iter=3), {}),
    "scaler": lambda: (Measuring(log_loss, norm=True), {"plugins": half_precision(64.0)}),
    "fused scaler": lambda: (Measuring(log_loss, fused=True), {"plugins": half_precision(64.0)}),
    "manual": lambda: (TwoOptimizers(root_loss, norm=True), {}),
    "manual scaler": lambda: (TwoOptimizers(log_loss), {"plugins": half_precision(1.0)}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_skipping_equals_training_without_the_bad_batches(setup):
    data = make_data(bad=BAD_ROWS, value=-1 if "scaler" in setup else 0)
    clean = Subset(data, [row for row in range(len(data)) if row // SIZE not in BAD_BATCHES])
    locator, states = AnomalyLocator(on_finding="skip"), []
    for callbacks, dataset in (([locator], data), ([], clean)):
        module, options = SETUPS[setup]()
        trainer = quiet_trainer(*callbacks, **options)
        trainer.fit(module, DataLoader(dataset, SIZE))
        states.append(run_state(trainer) | {"global_step": None})
    assert_identical(*states)
    assert [finding.severity for finding in locator.findings] == ["warning"]
    assert (locator.skipped_batches, locator.dataset_indices) == (4, {"train": BAD_ROWS})


class Weights(L.Callback):
    def __init__(self):
        self.after = []

    def on_train_batch_end(self, trainer, module, *args):
        self.after.append(copy.deepcopy(module.net[0].weight.detach()))


@pytest.mark.parametrize(("bad", "updates"), [(3, [2, 5, 8]), (4, [2, 5, 8]), (5, [2, 8])])
def test_accumulation_loses_the_window_so_far_and_goes_on(bad, updates):
    weights, module = Weights(), Model(root_loss)
    trainer = quiet_trainer(AnomalyLocator(on_finding="skip"), weights, accumulate_grad_batches=3)
    trainer.fit(module, make_loader(batches=9, bad=[bad * SIZE], value=0))
    changed = [n for n in range(1, 9) if not weights.after[n].equal(weights.after[n - 1])]
    assert changed == updates
    assert is_finite(module)


def test_repeats_are_counted_and_the_summary_lists_every_row(capsys):
    quiet_trainer(AnomalyLocator(on_finding="skip")).fit(Model(), make_loader(bad=BAD_ROWS))
    output = capsys.readouterr().err
    assert output.count("anomaly/bad_input") == 1
    assert "4 x bad_input in batch[0]" in output
    assert "Rows of the train dataset: 1, 13, 17, 29" in output


def test_too_many_skips_in_a_row_raise():
    loader = make_loader(bad=range(SIZE, 8 * SIZE))
    finding = fault(Model(), loader, AnomalyLocator(on_finding="skip", patience=3))
    assert (finding.batch_idx, finding.severity) == (4, "error")
    assert "4 batches in a row" in str(finding)


def test_damage_inside_the_update_raises():
    finding = fault(Model(lr=math.inf), make_loader(), AnomalyLocator(on_finding="skip"))
    assert finding.stage == "optimizer"
    assert "cannot repair" in str(finding)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_rows_are_named_under_shuffling_without_changing_the_order(options):
    class Recording(Model):
        def on_train_batch_start(self, batch, batch_idx):
            order.append(batch[1].clone())

    locator, orders = AnomalyLocator(on_finding="skip"), []
    for callbacks in ([locator], []):
        orders.append(order := [])
        loader = make_loader(bad=[5, 22], shuffle=True, **options)
        quiet_trainer(*callbacks, max_epochs=3).fit(Recording(), loader)
    assert locator.dataset_indices == {"train": [5, 22]}
    assert_identical(*orders)


def test_rows_of_one_of_several_combined_loaders():
    class Combined(Model):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(self, *part) for part in batch.values())

    loaders = {"a": make_loader(shuffle=True), "b": make_loader(bad=[22], shuffle=True)}
    assert fault(Combined(), loaders).evidence["dataset_indices"] == [22]


def test_counts_and_rows_resume_from_a_checkpoint():
    first = quiet_trainer(AnomalyLocator(on_finding="skip"))
    first.fit(Model(), make_loader(bad=[5]))
    first.save_checkpoint("saved.ckpt")
    locator = AnomalyLocator(on_finding="skip")
    quiet_trainer(locator, max_epochs=2).fit(Model(), make_loader(bad=[9]), ckpt_path="saved.ckpt")
    assert (locator.skipped_batches, locator.dataset_indices) == (2, {"train": [5, 9]})
    assert len(locator.findings) == 1


def test_rows_are_not_blamed_for_a_fault_that_follows_the_noise():
    def loss(module, features, targets):
        noise = torch.rand(len(features), 1)
        return (module.net(features) / (noise - noise.min())).mean()

    locator = AnomalyLocator(on_finding="skip")
    with pytest.warns(UserWarning, match="division_by_zero"):
        quiet_trainer(locator).fit(Model(loss), make_loader(batches=3))
    (finding,) = locator.findings
    assert (len(finding.samples), locator.skipped_batches) == (1, 3)
    assert "dataset_indices" not in finding.evidence
    assert locator.dataset_indices == {}
