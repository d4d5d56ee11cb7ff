"""What the check says about windows of several batches, beside gradients computed plainly."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck
from tests.checks.anomaly.programs import Model, half_precision, make_loader
from tests.remedies.test_accumulation import WORDS, Tagger, ignoring
from tests.support import quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")


def answers(lengths):
    tokens = torch.randint(WORDS, (len(lengths), 20))
    labels = tokens.roll(1, 1).where(torch.arange(20) < torch.tensor(lengths)[:, None], -100)
    return TensorDataset(tokens, labels)


def only_finding(module, loader, **options):
    quiet_trainer(check := GradientMeanCheck(), **options).fit(module, loader)
    [finding] = check.findings
    return finding


def with_a_large_even_term(logits, labels):
    uneven = 0.01 * ignoring(logits, labels)
    return uneven + logits.square().mean()


@pytest.mark.parametrize(
    ("lengths", "loss", "severity"),
    [
        ([14, 15], ignoring, "note"),
        ([2, 19], ignoring, "warning"),
        ([2, 19], with_a_large_even_term, "note"),
    ],
)
def test_uneven_counts_are_measured(lengths, loss, severity):
    data, net = answers(lengths), Tagger().net

    def gradient(rows):
        value = loss(net(data[rows][0]), data[rows][1])
        return torch.cat([each.flatten() for each in torch.autograd.grad(value, net.parameters())])

    whole = gradient([0, 1])
    error = ((gradient([0]) + gradient([1])) / 2 - whole).norm() / whole.norm()
    finding = only_finding(Tagger(loss), DataLoader(data), accumulate_grad_batches=2)
    assert (finding.cause, finding.severity) == ("uneven_weighting", severity)
    assert finding.evidence["gradient_error"] == pytest.approx(error.item(), rel=0.15)
    assert f"{finding.evidence['table'][-1]['error']:.1%}" in finding.summary


class Manual(Model):
    def __init__(self, shrink_loss, shrink_gradient):
        super().__init__()
        self.automatic_optimization, self.shrink = False, (shrink_loss, shrink_gradient)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.shrink[0](self.loss(self, *batch)))
        if batch_idx % 3 == 2:
            for parameter in self.parameters():
                parameter.grad /= self.shrink[1]
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("has_scaler", [False, True])
@pytest.mark.parametrize(
    ("shrink_loss", "shrink_gradient", "cause"),
    [
        (lambda loss: loss, 1, "wrong_scale"),
        (lambda loss: loss / 3, 1, "verified"),
        (lambda loss: 10 * loss * (1 / 3), 1, "verified"),
        (lambda loss: loss, 3, "verified"),
    ],
)
def test_manual_accumulation(shrink_loss, shrink_gradient, cause, has_scaler):
    options = {"plugins": half_precision(64)} if has_scaler else {}
    finding = only_finding(Manual(shrink_loss, shrink_gradient), make_loader(), **options)
    assert finding.cause == cause
    assert ("3 times their mean" in finding.summary) is (cause == "wrong_scale")
    assert "Left out" not in finding.summary


def hooked(loss):
    loss.register_hook(lambda gradient: gradient / 3)
    return loss


@pytest.mark.parametrize("shrink", [hooked, lambda loss: loss / 2])
def test_a_manual_window_that_is_not_plainly_a_sum_is_left_out(shrink):
    finding = only_finding(Manual(shrink, 1), make_loader())
    assert finding.cause == "verified"
    assert "Left out: the gradient of a real update" in finding.summary


def test_a_mean_written_as_a_sum_over_the_size_does_not_average_the_window():
    module = Manual(lambda loss: loss, 1)
    module.loss = lambda module, x, y: (module.net(x) - y).square().sum() / len(x)
    assert only_finding(module, make_loader()).cause == "wrong_scale"


def test_a_pass_names_what_it_could_not_test():
    module = Model(
        lambda module, x, y: F.mse_loss(torch.compile(module.net, backend="eager")(x), y)
    )
    finding = only_finding(module, make_loader())
    assert finding.summary.endswith("Left out: compiled kernels.") or torch.__version__ < "2.8"
    finding = only_finding(Manual(lambda loss: loss, 1), make_loader(batches=2))
    assert "Left out: the gradient of a real update" in finding.summary


def test_the_extra_epoch_of_weight_averaging_is_no_short_window():
    check, averaging = GradientMeanCheck(), StochasticWeightAveraging(0.01, swa_epoch_start=1)
    quiet_trainer(check, averaging, max_epochs=2).fit(Model(norm=True), make_loader())
    assert [finding.cause for finding in check.findings] == ["batch_coupled"]
