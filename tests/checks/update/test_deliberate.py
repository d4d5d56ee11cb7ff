"""A part that is held in eval mode, and Monte Carlo dropout, get a note."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_guard import UpdateCheck
from tests.checks.anomaly.programs import Model, make_loader
from tests.support import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")


@pytest.mark.parametrize(("is_in_eval", "severity"), [(True, "note"), (False, "warning")])
def test_a_network_in_no_optimizer_is_reported_with_its_share(is_in_eval, severity):
    class Perceptual(Model):
        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters())

    module = Perceptual(lambda m, x, y: F.mse_loss(m.features(m.net(x)), m.features(y)))
    module.features = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 8))
    module.features.train(not is_in_eval)
    quiet_trainer(check := UpdateCheck()).fit(module, make_loader(100))
    [finding] = check.findings
    assert (finding.severity, finding.cause) == (severity, "not_optimized")
    assert finding.evidence["share_of_model"] > 0.8


@pytest.mark.parametrize(
    ("predict", "severity"),
    [
        (lambda m, x: torch.stack([m.noisy(x) for _ in range(4)]).mean(0), "note"),
        (lambda m, x: m.noisy(x.repeat(4, 1)), "note"),
        (lambda m, x: m.drop.train()(x), "note"),
        (lambda m, x: m.noisy(x), "warning"),
        (lambda m, x: m.noisy(m.noisy(x)), "warning"),
        (lambda m, x: m.train().drop(x), "warning"),
    ],
)
def test_dropout_in_validation_is_a_note_only_where_it_is_sampled(predict, severity):
    class Sampling(Model):
        def noisy(self, features):
            return F.dropout(features)

        def validation_step(self, batch, batch_idx):
            predict(self, batch[0])

    module = Sampling()
    module.drop = nn.Dropout()
    quiet_trainer(check := UpdateCheck()).fit(module, make_loader(2), make_loader(1))
    assert [(each.cause, each.severity) for each in check.findings] == [("wrong_mode", severity)]
