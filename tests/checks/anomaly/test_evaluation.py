import math

import pytest
import torch

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_loader
from tests.support import assert_identical, quiet_trainer, run_state

ROW = 2 * SIZE + 1
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


class Evaluated(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(self, *batch))

    def test_step(self, batch, batch_idx):
        self.log_dict({"test_loss": self.loss(self, *batch).item()})

    def predict_step(self, batch):
        return {"scores": self.net(batch[0].log())}


@pytest.mark.parametrize(
    ("method", "phase"), [("validate", "validation"), ("test", "test"), ("predict", "predict")]
)
def test_each_loop_locates_a_fault_as_a_warning(method, phase):
    locator = AnomalyLocator()
    loader = make_loader(bad=[ROW, ROW + 9], value=-1)
    getattr(quiet_trainer(locator), method)(Evaluated(log_loss, norm=True), loader)
    (finding,) = locator.findings
    assert (finding.phase, finding.severity, finding.batch_idx) == (phase, "warning", 2)
    assert (finding.cause, finding.op, finding.samples) == ("domain", "log", [1])
    assert locator.dataset_indices == {phase: [ROW, ROW + 9]}


def test_validation_during_fit_changes_nothing():
    locator, states = AnomalyLocator(), []
    for callbacks in ([locator], []):
        trainer = quiet_trainer(
            *callbacks, max_epochs=2, val_check_interval=3, num_sanity_val_steps=1
        )
        trainer.fit(Evaluated(norm=True), make_loader(), [make_loader(), make_loader(bad=[ROW])])
        states.append(run_state(trainer))
    (finding,) = locator.findings
    assert (finding.cause, finding.evidence["dataloader_idx"]) == ("bad_input", 1)
    assert finding.evidence["dataset_indices"] == [ROW]
    assert_identical(*states)


def test_masks_and_missing_targets_may_be_returned():
    class Passing(Model):
        def predict_step(self, batch):
            features, targets = batch
            scores = self.net[0](features.nan_to_num()).masked_fill(targets > 1, -math.inf)
            return scores, features, features[:, :2].clone(), torch.tensor(math.nan)

    locator = AnomalyLocator()
    quiet_trainer(locator).predict(Passing(), make_loader(bad=[0, ROW]))
    assert locator.findings == []


def test_ruined_weights_are_not_reported_again_in_validation():
    locator = AnomalyLocator(on_finding="warn")
    quiet_trainer(locator).fit(Evaluated(), make_loader(bad=[ROW]), make_loader())
    assert [finding.phase for finding in locator.findings] == ["train"]
