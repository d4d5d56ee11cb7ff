import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_guard import Guard, UpdateCheck
from tests.checks.update.programs import (
    Model,
    Validated,
    assert_passes,
    code_at,
    findings,
    kind_of,
    make_loader,
    only_finding,
    quiet,
)
from tests.support import quiet_trainer

pytestmark = quiet


def through(layer):
    return lambda model, x, y: F.cross_entropy(model.head(layer(model, model.body(x))), y)


def norm():
    return nn.BatchNorm1d(16)


def normalised():
    return nn.Sequential(nn.Linear(6, 16), norm(), nn.Dropout(0.2))


def attention(model, h):
    return F.scaled_dot_product_attention(h[None], h[None], h[None], None, 0.2)[0]


def functional_norm(model, h):
    return F.batch_norm(h, model.norm.running_mean, model.norm.running_var, training=True)


@pytest.mark.parametrize(
    ("layer", "reason", "code"),
    [
        (lambda model, h: nn.Dropout(0.2)(h), "dropout", "nn.Dropout(0.2)"),
        (attention, "dropout", "scaled_dot_product_attention"),
        (functional_norm, "statistics", "F.batch_norm"),
        (lambda model, h: model.norm.train()(h), "statistics", "norm.train()"),
    ],
)
def test_training_behaviour_is_found_at_the_first_validation(layer, reason, code):
    finding = only_finding(Validated(through(layer), norm=norm), max_epochs=1, limit_val_batches=1)
    assert (kind_of(finding), finding.phase) == (("wrong_mode", reason), "validation")
    assert code in code_at(finding)


@pytest.mark.parametrize("call", ["validate", "test"])
def test_evaluation_alone_is_checked(call):
    model = Validated(through(lambda model, h: F.dropout(h)))
    getattr(quiet_trainer(check := UpdateCheck()), call)(model, make_loader(16), verbose=False)
    assert [finding.op for finding in check.findings] == ["dropout"]


@pytest.mark.parametrize("is_on", [False, True])
def test_compiled_evaluation(is_on):
    torch.compiler.reset()

    def layer(model, h):
        return F.dropout(h + torch.randn_like(h), training=is_on)

    model = Validated(through(torch.compile(layer, backend="eager", fullgraph=True)))
    found = findings(model, max_epochs=1, num_sanity_val_steps=2)
    assert ["F.dropout" in code_at(finding) for finding in found] == [True] * is_on


def test_dropout_with_a_rate_of_zero_and_other_noise():
    layer = through(lambda model, h: F.dropout(h, 0.0) + torch.randn_like(h))
    assert_passes(lambda: Validated(layer, body=normalised))


class InSecondEpoch(L.Callback):
    def __init__(self, change):
        self.change = change

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            self.change(model)


def test_a_part_that_is_left_in_eval_mode():
    model = Validated(body=normalised)
    finding = only_finding(model, InSecondEpoch(lambda model: model.body.eval()))
    assert kind_of(finding) == ("wrong_mode", "left_in_eval")
    assert finding.evidence["modules"] == ["body.1", "body.2"]


def test_a_step_that_ends_in_eval_mode():
    def loss(model, x, y):
        value = F.cross_entropy(model.head(model.body(x)), y)
        model.eval()
        return value

    assert kind_of(only_finding(Model(loss, body=normalised))) == ("wrong_mode", "left_in_eval")


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: model.body.eval().requires_grad_(False),
        lambda model: model.body[1].eval().requires_grad_(False),
        lambda model: model.head.eval(),
    ],
)
def test_a_freeze_that_is_declared_or_changes_nothing(freeze):
    assert_passes(lambda: Model(body=normalised), lambda: {"callbacks": [InSecondEpoch(freeze)]})


@pytest.mark.parametrize("mode", [False, True])
def test_a_step_that_sets_the_mode_itself(mode):
    def loss(model, x, y):
        hidden = model.body.train(mode)(x)
        model.body.eval()
        return F.cross_entropy(model.head(hidden), y)

    assert_passes(lambda: Model(loss, body=normalised))


def test_an_evaluation_step_that_raises_is_no_longer_traced():
    model, inputs = nn.Linear(2, 1), torch.ones(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    original = torch.overrides.has_torch_function
    with Guard(anomaly=False, gradient=False).watch(model, optimizer) as watch:
        watch.step(lambda batch: model(batch).mean(), inputs).backward()
        optimizer.step()
        with torch.no_grad(), pytest.raises(ZeroDivisionError):
            watch.evaluate(lambda batch: 1 / 0, inputs)
        assert torch.overrides.has_torch_function is original
