"""Steps that meet a bad value and raise, or carry on without it."""

import math
import sys
from contextlib import suppress

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, MultivariateNormal, Normal
from torch.multiprocessing import ProcessRaisedException

from lightning_guard import AnomalyLocator, GuardError, read_findings
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_loader, plain_loss, source_of
from tests.checks.anomaly.test_distributed import ROW as RANK_ONES_ROW
from tests.checks.anomaly.test_distributed import Weights, fit_in_order, ordered
from tests.support import Notebook, assert_identical, in_rerun, quiet_trainer, run_state

ROW = 2 * SIZE + 1

pytestmark = pytest.mark.filterwarnings("ignore:.*returned `None`", "ignore:lightning_guard ")


def validated_scale(module, features, targets):
    scale = 2 * features[:, :1]
    return -Normal(module.net(features), scale, validate_args=True).log_prob(targets).mean()


def drawn_with_scale(module, features, targets):
    return (module.net(features) + torch.normal(targets, 2 * features[:, :1])).mean()


def factorised(module, features, targets):
    return module.net(torch.linalg.cholesky(2 * features.diag_embed()).sum(1)).mean()


def validated_covariance(module, features, targets):
    spread = MultivariateNormal(features, 2 * features.diag_embed(), validate_args=True)
    return module.net(spread.mean).mean()


def checked_by_hand(module, features, targets):
    weights = 2 * features
    if (weights < 0).any():
        raise ValueError(f"Bad weights: {weights}, down to {weights.min():.2f}")
    return module.net(weights).mean()


def target_of_bce(module, features, targets):
    return F.binary_cross_entropy(
        module.net(features).sigmoid(), 2 * features[:, :1].clamp(max=0.5)
    )


@pytest.mark.parametrize(
    ("loss", "line"),
    [
        (validated_scale, "Normal("),
        (drawn_with_scale, "torch.normal("),
        (factorised, "cholesky("),
        (validated_covariance, "MultivariateNormal("),
        (checked_by_hand, "if (weights < 0)"),
        (target_of_bce, "binary_cross_entropy("),
    ],
)
def test_a_finite_value_that_is_refused(loss, line):
    errors, locator = [], AnomalyLocator()
    for callbacks in ([locator], []):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            quiet_trainer(*callbacks).fit(Model(loss), make_loader(bad=[ROW], value=-3))
        errors.append((caught.type, str(caught.value).partition("0x")[0]))
    assert errors[0] == errors[1]
    (finding,) = locator.findings
    assert (finding.cause, finding.samples) == ("domain", [1])
    assert finding.evidence["value"] == pytest.approx(-6)
    assert finding.evidence["facts"]["From"].startswith(f"`mul` at {__file__}:")
    assert line in source_of(finding)


def wrong_shape(module, features, targets):
    return module.net(features[:, : 6 - int((features < 0).any())]).mean()


def bug_in_a_branch(module, features, targets):
    if (features < 0).any():
        return module.nett(features)
    return plain_loss(module, features, targets)


def raises_regardless(module, features, targets):
    is_time = float(features.min()) < 0
    if (features > 100).any():
        features = features / 100
    if is_time:
        raise ValueError("Not supported.")
    return plain_loss(module, features, targets)


@pytest.mark.parametrize("loss", [wrong_shape, bug_in_a_branch, raises_regardless])
def test_an_exception_for_another_reason_blames_no_value(loss):
    locator = AnomalyLocator()
    with pytest.raises((RuntimeError, AttributeError, ValueError)):
        quiet_trainer(locator).fit(Model(loss), make_loader(bad=[ROW], value=-3))
    assert [each.cause for each in locator.findings] == ["exception"]


def test_a_nan_with_two_origins_behind_an_exception():
    def twice(module, features, targets):
        return gives_up(module, features, targets + features.sqrt().sum(1, keepdim=True))

    locator = AnomalyLocator()
    with pytest.raises(Exception, match="Loss is NaN"):
        quiet_trainer(locator).fit(Model(twice), make_loader(bad=[ROW], value=-1))
    assert [(f.op in ("log", "sqrt"), f.samples) for f in locator.findings] == [(True, [1])]


def test_a_step_that_exits_the_process():
    def exits(module, features, targets):
        loss = log_loss(module, features, targets)
        return loss if math.isfinite(loss.item()) else sys.exit(3)

    locator = AnomalyLocator()
    with pytest.raises(SystemExit, match="3"):
        quiet_trainer(locator).fit(Model(exits), make_loader(bad=[ROW], value=-1))
    assert [(finding.op, finding.samples) for finding in locator.findings] == [("log", [1])]


def test_a_nan_that_numpy_tests():
    def tested(module, features, targets):
        loss = log_loss(module, features, targets)
        return loss if np.isfinite(loss.detach().numpy()) else None

    quiet_trainer(locator := AnomalyLocator()).fit(Model(tested), make_loader(bad=[ROW], value=-1))
    assert [(f.op, f.evidence["handled_by_step"]) for f in locator.findings] == [("log", True)]


def test_a_callback_that_spoils_a_gradient_is_suspected_before_the_hardware():
    class Noising(L.Callback):
        def on_after_backward(self, trainer, module):
            module.net[0].bias.grad /= 2 - trainer.global_step

    with pytest.raises(GuardError, match=r"Noising\.on_after_backward"):
        quiet_trainer(Noising(), AnomalyLocator()).fit(Model(), make_loader())


def test_an_exception_in_validation():
    class Validating(Model):
        def validation_step(self, batch):
            Categorical(logits=self.net(batch[0].log()), validate_args=True)

    locator = AnomalyLocator()
    with pytest.raises(ValueError, match="logits"):
        quiet_trainer(locator).validate(Validating(), make_loader(bad=[ROW], value=-1))
    assert [(f.phase, f.op, f.samples) for f in locator.findings] == [("validation", "log", [1])]


def gives_up(module, features, targets):
    if math.isnan((loss := log_loss(module, features, targets)).item()):
        raise Exception("Loss is NaN")
    return loss


@pytest.mark.parametrize(("loss", "text"), [(gives_up, "Loss is NaN"), (validated_scale, "scale")])
def test_one_rank_of_two_raises(loss, text, tmp_path):
    with pytest.raises(ProcessRaisedException, match=text):
        fit_in_order(Model(loss), AnomalyLocator(), loader=ordered(value=-1))
    (finding,) = read_findings(tmp_path)
    assert (finding.cause, finding.rank) == ("domain", 1)
    assert finding.evidence["dataset_indices"] == [RANK_ONES_ROW]


STAND_INS = {
    "nothing": lambda module: None,
    "a leaf": lambda module: torch.tensor(1e9, requires_grad=True),
    "the weights times 0": lambda module: sum(0 * p.sum() for p in module.parameters()),
    "a constant on top": lambda module: 5 + sum(0 * p.sum() for p in module.parameters()),
}


def handling(stand_in):
    def loss(module, features, targets):
        value = log_loss(module, features, targets)
        return value if value.isfinite() else stand_in(module)

    return loss


@pytest.mark.parametrize("name", STAND_INS)
def test_a_nan_that_the_step_handles_is_a_warning_and_changes_nothing(name, capsys):
    locator, states = AnomalyLocator(), []
    for callbacks in ([locator], []):
        trainer = quiet_trainer(*callbacks, max_epochs=3)
        trainer.fit(Model(handling(STAND_INS[name])), make_loader(bad=[ROW, 30], value=-1))
        states.append(run_state(trainer))
    assert_identical(*states)
    (finding,) = locator.findings
    assert (finding.severity, finding.op, finding.samples) == ("warning", "log", [1])
    assert finding.evidence["handled_by_step"] is finding.evidence["fix_verified"] is True
    assert locator.dataset_indices == {"train": [ROW, 30]}
    assert "6 x domain" in capsys.readouterr().err


def test_a_constant_without_a_graph_is_explained_before_backward_fails():
    locator, module = AnomalyLocator(), Model(handling(lambda module: torch.tensor(1e9)))
    with pytest.raises(RuntimeError, match="does not require grad"):
        quiet_trainer(locator).fit(module, make_loader(bad=[ROW], value=-1))
    assert "a loss of 1e+09" in locator.findings[0].summary


@pytest.mark.parametrize("raises", [False, True])
def test_a_step_that_writes_a_file_before_it_gives_up_writes_it_once(raises, tmp_path):
    def give_up(module):
        with open("trouble.txt", "a") as file:
            file.write("NaN")
        if raises:
            raise FloatingPointError

    locator = AnomalyLocator()
    with suppress(FloatingPointError):
        quiet_trainer(locator).fit(Model(handling(give_up)), make_loader(bad=[ROW], value=-1))
    assert [(finding.op, finding.samples) for finding in locator.findings] == [("log", [1])]
    assert (tmp_path / "trouble.txt").read_text() == "NaN"


def test_a_manual_step_that_returns_early():
    class Manual(Model):
        def training_step(self, batch):
            if (loss := log_loss(self, *batch)).isnan():
                return
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

    locator, module = AnomalyLocator(), Manual()
    module.automatic_optimization = False
    quiet_trainer(locator).fit(module, make_loader(bad=[ROW], value=-1))
    assert [(f.op, f.evidence["handled_by_step"]) for f in locator.findings] == [("log", True)]


def test_one_rank_of_two_handles_a_nan(tmp_path):
    module, weights = Model(handling(STAND_INS["the weights times 0"])), Weights()
    fit_in_order(module, AnomalyLocator(), weights, loader=ordered(value=-1))
    assert [(f.rank, f.op, f.severity) for f in read_findings(tmp_path)] == [(1, "log", "warning")]
    weights.load()


def test_skips_for_other_reasons_stay_quiet_and_cheap():
    reruns = Notebook()

    def without_labels(module, features, targets):
        if in_rerun():
            reruns.append(1)
        is_known = ~features[:, 0].isnan()
        return plain_loss(module, features, targets) if is_known.any() else None

    locator, missing = AnomalyLocator(), [row for row in range(400) if row // SIZE % 2]
    quiet_trainer(locator).fit(Model(without_labels), make_loader(100, bad=missing))
    assert locator.findings == []
    assert len(reruns.read()) == 3


def test_a_step_that_raises_something_else_once_healed_is_still_located():
    def loss(module, features, targets):
        scale = features[:, :1].log()
        if scale.isnan().any():
            raise FloatingPointError
        if (features < 0).any():
            raise ValueError
        return plain_loss(module, features, targets) + 0 * scale.sum()

    locator = AnomalyLocator()
    with pytest.raises(FloatingPointError):
        quiet_trainer(locator).fit(Model(loss), make_loader(bad=[ROW], value=-1))
    assert [(f.cause, f.op, f.samples) for f in locator.findings] == [("domain", "log", [1])]
