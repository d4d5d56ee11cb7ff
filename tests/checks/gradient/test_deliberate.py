"""What competent people do on purpose gets a note. Hand-written windows are checked in full."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, Guard
from tests.checks.anomaly.programs import Model, make_data, make_loader, plain_loss
from tests.hosts.loop import programs as loops
from tests.support import alarms, quiet_trainer

pytestmark = loops.quiet


def errors(module, features, targets):
    return (module.net(features) - targets).square().flatten()


def sinkhorn(module, features, targets):
    scores = module.net[0](features)
    with torch.no_grad():
        plan = scores.exp()
        for _ in range(3):
            plan = plan / plan.sum(0, keepdim=True)
            plan = plan / plan.sum(1, keepdim=True)
    return -(plan * scores.log_softmax(1)).sum(1).mean()


def hardest_half(module, features, targets):
    return errors(module, features, targets).topk(max(len(features) // 2, 1)).values.mean()


def hardest_by_sorting(module, features, targets):
    return errors(module, features, targets).sort(descending=True).values[:3].mean()


def above_the_median(module, features, targets):
    each = errors(module, features, targets)
    return each[each >= each.median()].mean()


def standardised_advantages(module, features, targets):
    each = errors(module, features, targets)
    advantages = targets.flatten() - each
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-3)
    return (advantages.detach() * each).mean()


def softmax_weights(module, features, targets):
    each = errors(module, features, targets)
    return (each.softmax(0).detach() * each).sum() + each.mean()


def support_and_queries(module, features, targets):
    hidden, half = module.net[0](features), (len(features) + 1) // 2
    return (hidden[half:] - hidden[:half].mean(0)).square().mean()


class SharpnessAware(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, parameters = self.optimizers(), list(self.parameters())
        self.manual_backward(plain_loss(self, *batch))
        size = nn.utils.get_total_norm([p.grad for p in parameters])
        before = [p.detach().clone() for p in parameters]
        for parameter in parameters:
            parameter.data.add_(0.05 * parameter.grad / size)
        optimizer.zero_grad()
        self.manual_backward(plain_loss(self, *batch))
        for parameter, value in zip(parameters, before, strict=True):
            parameter.data = value
        optimizer.step()
        optimizer.zero_grad()


def first_finding(module):
    data = TensorDataset(torch.randn(32, 6), torch.randn(32, 1))
    quiet_trainer(check := GradientMeanCheck()).fit(module, DataLoader(data, 16))
    return check.findings[0]


@pytest.mark.parametrize(
    "loss",
    [
        sinkhorn,
        hardest_half,
        hardest_by_sorting,
        above_the_median,
        standardised_advantages,
        softmax_weights,
        support_and_queries,
    ],
)
def test_coupling_by_design_is_a_note_with_its_line(loss):
    finding = first_finding(Model(loss))
    assert (finding.severity, finding.cause) == ("note", "batch_coupled")
    assert finding.file == __file__


def test_a_step_that_moves_its_weights_is_a_note_with_its_line():
    finding = first_finding(SharpnessAware())
    assert (finding.cause, finding.op) == ("batch_coupled", "add")


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda m, x, y: (m.net(x).flatten() - y).square().mean(), "sample_mixing"),
        (lambda m, x, y: errors(m, x.t().reshape(x.shape), y).mean(), "sample_mixing"),
        (lambda m, x, y: (m.net(x).softmax(0) - y).square().mean(), "sample_mixing"),
        (lambda m, x, y: errors(m, x, y)[:4].mean(), "wrong_scale"),
    ],
)
def test_true_alarms_stay(loss, cause):
    assert first_finding(Model(loss)).cause == cause


class Accumulating(Model):
    automatic_optimization = False

    def __init__(self, is_due, divisor):
        super().__init__()
        self.is_due, self.divisor, self.count = is_due, divisor, 0

    def training_step(self, batch, batch_idx):
        self.manual_backward(plain_loss(self, *batch) / self.divisor(batch_idx))
        if self.is_due(self.count, batch_idx):
            self.optimizers().step()
            self.optimizers().zero_grad()
        self.count += 1


@pytest.mark.parametrize(
    ("is_due", "divisor", "says"),
    [
        (lambda count, n: n % 4 == 3, lambda n: 4, "has added up 6 batches"),
        (lambda count, n: n % 4 == 3 or n == 9, lambda n: 4, "has added up 2 batches"),
        (lambda count, n: count % 4 == 3, lambda n: 1, "divides by nothing"),
        (lambda count, n: count % 4 == 0, lambda n: 1, "divides by nothing"),
        (lambda count, n: count % 4 == 3, lambda n: 4, None),
        (lambda count, n: count % 4 == 0, lambda n: 4, None),
        (lambda count, n: n % 4 == 3 or n == 9, lambda n: 4 if n < 8 else 2, None),
    ],
)
def test_hand_written_windows(is_due, divisor, says):
    check = GradientMeanCheck()
    quiet_trainer(check, max_epochs=3).fit(Accumulating(is_due, divisor), make_loader(10))
    assert [says in finding.summary for finding in alarms(check.findings)] == [True] * bool(says)


def test_a_loops_windows_are_checked_too():
    guard, model = Guard(), loops.network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with guard.watch(model, optimizer) as watch:
        for _ in range(2):
            for n, batch in enumerate(watch.loader(loops.loader(10))):
                (watch.step(loops.regression(model), batch) * 0.25).backward()
                if n % 4 == 3:
                    optimizer.step()
                    optimizer.zero_grad()
    assert loops.causes(guard) == ["wrong_scale"]


def test_counts_that_are_equal_in_the_first_batches_are_followed_further():
    def loss(module, features, targets):
        counted = (features[:, :1] > 0).float()
        return (errors(module, features, targets)[:, None] * counted).sum() / counted.sum()

    data = make_data(24)
    data.tensors[0][[*range(24, 27), *range(40, 43)], 0] = -5
    check = GradientMeanCheck()
    quiet_trainer(check, accumulate_grad_batches=4).fit(Model(loss), DataLoader(data, 4))
    assert [finding.cause for finding in check.findings] == ["uneven_weighting"]


def test_an_accident_in_a_manual_step_is_still_an_alarm():
    class Mixing(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            hidden = self.net[0](batch[0]).softmax(dim=0)
            self.optimizers().zero_grad()
            self.manual_backward((self.net[3](hidden) - batch[1]).square().mean())
            self.optimizers().step()

    assert first_finding(Mixing()).cause == "sample_mixing"
