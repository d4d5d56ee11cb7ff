"""`not_optimized`, `not_moving` and `stale_gradient`."""

import copy
import math
from functools import partial
from itertools import cycle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn
from torch.optim import lr_scheduler

from tests.checks.update.programs import (
    BODY,
    SHORT,
    Model,
    assert_passes,
    by_factor,
    code_at,
    findings,
    half,
    kind_of,
    make_loader,
    only_finding,
    plain_loss,
    quiet,
    scheduled,
    sgd,
)

pytestmark = [quiet, pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")]


def head_only(model):
    return torch.optim.SGD(model.head.parameters(), lr=0.1)


def one_each(model):
    return [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.body, model.head)]


def test_a_part_that_is_unfrozen_and_never_handed_to_the_optimizer():
    class Unfreeze(L.Callback):
        def on_train_epoch_start(self, trainer, model):
            model.body.requires_grad_(trainer.current_epoch >= 2)

    finding = only_finding(Model(optimizer=head_only), Unfreeze(), max_steps=140)
    assert (finding.cause, finding.evidence["parameters"]) == ("not_optimized", BODY)


@pytest.mark.parametrize("steps_the_other", [False, True])
def test_an_optimizer_that_never_steps(steps_the_other):
    def loss(model, x, y):
        model.zero_grad()
        model.manual_backward(plain_loss(model, x, y))
        if steps_the_other:
            model.optimizers()[1].step()

    finding = only_finding(Model(loss, one_each, manual=True), max_epochs=5)
    assert kind_of(finding) == ("not_optimized", "never_stepped")
    assert (finding.evidence["parameters"] == BODY) is steps_the_other


def test_layers_in_a_plain_list():
    model = Model(
        lambda m, x, y: plain_loss(m, m.layers[0](x), y), layers=lambda: [nn.Linear(6, 6)]
    )
    finding = only_finding(model, max_steps=SHORT)
    assert finding.evidence["parameters"] == ["layers[0].weight", "layers[0].bias"]
    assert "nn.ModuleList" in finding.hint


def test_a_gradient_that_is_left_from_an_earlier_stage():
    def loss(model, x, y):
        with torch.set_grad_enabled(model.global_step == 0):
            hidden = model.body(x)
        return F.cross_entropy(model.head(hidden), y)

    assert_passes(lambda: Model(loss, head_only))


def test_gradual_unfreezing():
    def make():
        model = Model(lambda m, x, y: F.cross_entropy(m.head(m.backbone(x)), y), head_only)
        model.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        return model

    assert_passes(make, lambda: {"callbacks": [BackboneFinetuning(3)], "max_epochs": 6})


def test_weights_that_the_step_updates_by_hand():
    class ByHand(Model):
        def on_before_zero_grad(self, optimizer):
            self.body.zero_grad()

        def on_after_backward(self):
            for parameter in self.body.parameters():
                parameter.data -= 0.1 * parameter.grad

    assert_passes(lambda: ByHand(optimizer=head_only))


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_twin_outside_the_optimizer_is_a_target_only_if_it_is_a_copy(is_copy):
    def loss(model, x, y):
        return plain_loss(model, x, y) + F.mse_loss(
            model.head(h := model.body(x)), model.side(h) + 1
        )

    model = Model(loss, one_each_together)
    model.side = copy.deepcopy(model.head) if is_copy else model.side
    assert [f.cause for f in findings(model)] == ["not_optimized"] * (not is_copy)


def one_each_together(model):
    return torch.optim.SGD([*model.body.parameters(), *model.head.parameters()], lr=0.1)


def frozen_by_its_rate(model):
    groups = [{"params": model.body.parameters(), "lr": 0}, {"params": model.head.parameters()}]
    return torch.optim.AdamW(groups)


@pytest.mark.parametrize(
    ("optimizer", "options", "reason"),
    [
        (frozen_by_its_rate, {}, "zero_rate"),
        (partial(sgd, lr=torch.tensor(0.0)), {"max_steps": 10}, "zero_rate"),
        (by_factor(lambda epoch: epoch / 500, "epoch"), {"max_epochs": 1}, "zero_rate"),
        (by_factor(lambda epoch: epoch / 500, "epoch"), {"max_epochs": 4}, "slow_warm_up"),
        (scheduled(partial(lr_scheduler.StepLR, step_size=2)), {"max_steps": 80}, "decayed_rate"),
        (partial(sgd, lr=1e-9), {}, "tiny_update"),
        (partial(sgd, lr=1e-2), {"gradient_clip_val": 1e-8, "max_steps": SHORT}, "tiny_update"),
        (partial(sgd, lr=1e-4), {"precision": "bf16-true"}, "rounding"),
        (partial(sgd, lr=1e-5), {"precision": "16-true"}, "rounding"),
    ],
)
def test_the_reason_why_weights_stay(optimizer, options, reason):
    finding = only_finding(Model(optimizer=optimizer), **options)
    assert kind_of(finding) == ("not_moving", reason)
    assert "body.0.weight" in finding.evidence["parameters"]


def test_the_spacing_is_the_dtypes_own():
    evidence = only_finding(Model(optimizer=partial(sgd, lr=1e-4)), precision="bf16-true").evidence
    weight = torch.tensor(evidence["weight_size"], dtype=torch.bfloat16)
    assert evidence["spacing"] == (torch.nextafter(weight, weight + 1) - weight).item()
    assert evidence["update_size"] < evidence["spacing"] / 2


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (by_factor(lambda step: step / 1e5), {"precision": "bf16-true"}),
        (by_factor(lambda epoch: min(epoch / 2, 1), "epoch"), {"max_epochs": 3, "rows": 480}),
        (by_factor(lambda step: 0.1 ** (step // 12)), {"precision": "bf16-true"}),
        (partial(sgd, lr=1e-4), {}),
        (lambda model: torch.optim.Adam(model.parameters(), 1e-6), {}),
        (lambda model: torch.optim.Adam(model.parameters(), 1e-3), {"precision": "bf16-true"}),
        (lambda model: torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2), {}),
        (lambda model: torch.optim.Adam(model.parameters(), fused=True), "half"),
    ],
)
def test_weights_that_move_as_they_were_meant_to(optimizer, options):
    def make_options():
        made = half() if options == "half" else dict(options)
        return made | {"loader": make_loader(made.pop("rows", 160))}

    assert_passes(lambda: Model(optimizer=optimizer), make_options)


class WarmedByHand(Model):
    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] = 0.01 * self.current_epoch


def test_a_warm_up_that_a_hook_sets_by_epoch():
    assert_passes(WarmedByHand, lambda: {"max_epochs": 2, "loader": make_loader(480)})


def test_a_warm_up_by_epoch_in_an_epoch_without_end():
    model = Model(optimizer=by_factor(lambda epoch: epoch / 5, "epoch"))
    assert kind_of(only_finding(model, loader=cycle(make_loader()))) == ("not_moving", "zero_rate")


def test_weights_that_a_clamp_holds():
    class Clamped(Model):
        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            for parameter in self.parameters():
                parameter.data.clamp_(-1e-3, 1e-3)

    assert_passes(lambda: Clamped(lambda m, x, y: m.head(m.body(x.abs())).mean()))


def test_a_narrow_backbone_in_one_group_with_a_wide_head():
    model = Model(
        lambda m, x, y: F.cross_entropy(m.head(m.body(x.bfloat16()).float()), y),
        lambda m: torch.optim.Adam(m.parameters(), 1e-5),
    )
    model.body.bfloat16()
    finding = only_finding(model, max_steps=SHORT)
    assert (finding.evidence["reason"], finding.evidence["parameters"]) == ("rounding", BODY)


def test_a_run_that_has_converged():
    def loss(model, x, y):
        return (model.head.weight - 1).square().sum()

    assert_passes(lambda: Model(loss, partial(sgd, lr=0.4)), lambda: {"max_steps": 100})


@pytest.mark.parametrize("rate", [0.1, 1e-4])
def test_a_sparse_table_is_judged_by_the_rows_that_are_used(rate):
    def loss(model, x, y):
        return F.cross_entropy(model.table((x[:, 0].abs() * 100).long()), y)

    table = partial(nn.Embedding, 100_000, 3, sparse=True)
    model = Model(
        loss, lambda m: torch.optim.SparseAdam(m.table.parameters(), rate**3), table=table
    )
    assert [kind_of(f) for f in findings(model)] == [("not_moving", "tiny_update")] * (rate < 0.1)


class Clipping(Model):
    def on_after_backward(self):
        nn.utils.clip_grad_value_(self.parameters(), 1.0)


def test_a_hook_that_clips_scaled_gradients():
    finding = only_finding(Clipping(optimizer=sgd), **half(init_scale=2.0**14))
    assert kind_of(finding) == ("not_moving", "scaled_clipping")
    assert finding.evidence["loss_scale"] == 2**14
    assert "clip_grad_value_" in code_at(finding)


def test_hard_clipping_after_unscaling():
    def loss(model, x, y):
        model.optimizers().zero_grad()
        model.manual_backward(plain_loss(model, x, y))
        model.optimizers().step()

    class Hard(Model):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1e-4)

    assert_passes(lambda: Hard(loss, manual=True), lambda: half(init_scale=2.0**14))


def test_a_scaler_that_skips_every_step():
    model = Model(lambda m, x, y: plain_loss(m, x, y) * math.inf)
    assert kind_of(only_finding(model, **half())) == ("not_moving", "scaler_skips")


def clearing_one_part(model, x, y):
    model.head.zero_grad()
    plain_loss(model, x, y).backward()
    model.optimizers().step()


def clearing_seldom(model, x, y):
    if model.global_step % 4 == 0:
        model.zero_grad(set_to_none=False)
    model.manual_backward(plain_loss(model, x, y))
    model.optimizers().step()


def adversaries(clears_first):
    def step(model, x, y):
        for optimizer, sign in zip(model.optimizers(), (-1, 1), strict=True):
            if clears_first:
                optimizer.zero_grad(set_to_none=False)
            model.manual_backward(
                sign * plain_loss(model, x, y) if sign < 0 else head_loss(model, x, y)
            )
            optimizer.step()
            optimizer.zero_grad()

    return step


def head_loss(model, x, y):
    return F.cross_entropy(model.head(model.body(x).detach()), y)


@pytest.mark.parametrize(
    ("loss", "optimizer", "reason", "parameters"),
    [
        (clearing_one_part, sgd, "earlier_update", BODY),
        (clearing_seldom, sgd, "earlier_update", [*BODY, "head.weight", "head.bias"]),
        (adversaries(False), one_each, "other_optimizer", ["head.weight", "head.bias"]),
    ],
)
def test_stale_gradients(loss, optimizer, reason, parameters):
    finding = only_finding(Model(loss, optimizer, manual=True), max_steps=30)
    assert kind_of(finding) == ("stale_gradient", reason)
    assert finding.evidence["parameters"] == parameters


def test_a_hook_that_no_longer_clears():
    class Forgetting(Model):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            if epoch == 0:
                optimizer.zero_grad()

    finding = only_finding(Forgetting(), max_steps=100, accumulate_grad_batches=2)
    assert finding.cause == "stale_gradient"


def at_two_paces(model, x, y):
    model.manual_backward(plain_loss(model, x, y))
    for optimizer in model.optimizers()[model.trainer.fit_loop.batch_idx % 3 > 0 :]:
        optimizer.step()
        optimizer.zero_grad()


def clearing_through_data(model, x, y):
    model.manual_backward(plain_loss(model, x, y))
    for optimizer in model.optimizers():
        optimizer.step()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


def setting_gradients(model, x, y):
    parameters = [*model.body.parameters(), *model.head.parameters()]
    gradients = torch.autograd.grad(plain_loss(model, x, y), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    for optimizer in model.optimizers():
        optimizer.step()


@pytest.mark.parametrize(
    "loss", [adversaries(True), at_two_paces, clearing_through_data, setting_gradients]
)
def test_gradients_that_are_fresh(loss):
    assert_passes(lambda: Model(loss, one_each, manual=True), lambda: {"max_epochs": 3})


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize("loss", [clearing_one_part, adversaries(True)])
def test_a_compiled_manual_step(loss):
    torch.compiler.reset()
    is_stale = loss is clearing_one_part
    model = Model(loss, one_each_together if is_stale else one_each, manual=True)
    found = findings(torch.compile(model, backend="eager"), max_steps=6)
    assert [finding.cause for finding in found] == ["stale_gradient"] * is_stale
