import copy
import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_guard.observe.gradient_flow import tracing
from tests.checks.update.programs import (
    BODY,
    SHORT,
    SIDE,
    Model,
    assert_passes,
    code_at,
    findings,
    half,
    kind_of,
    only_finding,
    plain_loss,
    quiet,
    sgd,
)

pytestmark = quiet


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a + b

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def written_into_a_buffer(side):
    buffer = torch.zeros_like(side)
    buffer[:4].copy_(side[:4].data)
    return buffer


def with_side(join):
    def loss(model, x, y):
        hidden = model.body(x)
        return F.cross_entropy(model.head(hidden) + join(model.side(hidden)), y)

    return loss


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("join", "reason", "code"),
    [
        (lambda side: side.data.requires_grad_(), "cut", "side.data"),
        (lambda side: F.one_hot(side.argmax(1), 3), "cut", "argmax"),
        (written_into_a_buffer, "cut", "side[:4].data"),
        (lambda side: torch.arange(3) * 2 * side.mean().item(), "cut", "item()"),
        (lambda side: torch.from_numpy(side.detach().numpy() * 2), "cut", "numpy()"),
        (lambda side: torch.distributions.Normal(side, 1.0).sample(), "cut", "sample()"),
        (lambda side: torch.normal(side, 1.0), "cut", "torch.normal"),
        (lambda side: nn.Parameter(side.view(24)).view(8, 3), "rewrapped", "nn.Parameter"),
        (lambda side: side.round(), "flat", "round"),
        (lambda side: F.relu(side - 9, inplace=True), "flat", "F.relu"),
        (lambda side: Forgetful.apply(side.new_ones(3).requires_grad_(), side), None, "apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_line_that_keeps_the_gradient_away(join, reason, code):
    finding = only_finding(Model(with_side(join)), max_steps=SHORT)
    assert kind_of(finding) == ("no_gradient", reason or "custom_backward")
    assert finding.evidence["parameters"] == SIDE
    assert finding.evidence["share_of_model"] == pytest.approx(51 / 214)
    assert code in code_at(finding)


@pytest.mark.parametrize(
    "options",
    [{"accumulate_grad_batches": 3}, {"precision": "bf16-mixed"}, {"precision": "64-true"}, None],
    ids=str,
)
def test_a_cut_under_other_settings(options):
    finding = only_finding(Model(with_side(torch.detach)), max_steps=SHORT, **options or half())
    assert (finding.op, finding.evidence["parameters"]) == ("detach", SIDE)


def test_a_cut_behind_a_checkpoint_that_works_is_not_blamed_on_it():
    def loss(model, x, y):
        hidden = checkpoint(model.body, x.requires_grad_(), use_reentrant=True)
        return F.cross_entropy(model.head(hidden.detach()), y)

    finding = only_finding(Model(loss))
    assert (finding.op, finding.evidence["parameters"]) == ("detach", BODY)


def test_a_cut_that_begins_in_mid_run_where_gradients_are_zeroed_in_place():
    def loss(model, x, y):
        model.optimizers().zero_grad(set_to_none=False)
        hidden = model.body(x)
        hidden = hidden.detach() if model.global_step >= 10 else hidden
        model.manual_backward(F.cross_entropy(model.head(hidden), y))
        model.optimizers().step()

    finding = only_finding(Model(loss, manual=True), max_steps=70)
    assert (finding.op, finding.evidence["parameters"]) == ("detach", BODY)


@pytest.mark.parametrize(("turn", "accumulation"), [(1, 1), (0, 2)])
def test_a_cut_in_one_of_two_tasks(turn, accumulation):
    def loss(model, x, y):
        is_its_turn = model.trainer.fit_loop.batch_idx % 2 == turn
        return (with_side(torch.detach) if is_its_turn else plain_loss)(model, x, y)

    finding = only_finding(Model(loss), max_steps=SHORT, accumulate_grad_batches=accumulation)
    assert finding.evidence["parameters"] == SIDE


def test_a_scalar_that_passes_through_python():
    model = Model(lambda m, x, y: plain_loss(m, x, y) * math.exp(m.gate.item()), gate=gate)
    assert only_finding(model, max_steps=SHORT).evidence["parameters"] == ["gate"]


def test_a_short_run_is_judged_at_its_end():
    assert only_finding(Model(with_side(torch.detach)), max_steps=12).global_step == 12
    assert findings(Model(with_side(torch.detach)), max_steps=3) == []


def zeroed(*shape):
    return nn.ParameterList([torch.zeros(shape), torch.zeros(shape)])


def test_two_factors_that_begin_at_zero():
    def loss(model, x, y):
        return plain_loss(model, x + x @ model.lora[0] @ model.lora[1], y)

    finding = only_finding(Model(loss, lora=partial(zeroed, 6, 6)), max_steps=SHORT)
    assert kind_of(finding) == ("no_gradient", "zero_factors")
    assert finding.evidence["parameters"] == ["lora.0", "lora.1"]


@pytest.mark.parametrize(
    ("order", "reason"),
    [(("backward", "clear", "step"), "cleared"), (("clear", "step", "backward"), "no_backward")],
)
def test_calls_in_the_wrong_order(order, reason):
    def step(model, x, y):
        loss, optimizer = plain_loss(model, x, y), model.optimizers()
        calls = {"backward": loss.backward, "clear": optimizer.zero_grad, "step": optimizer.step}
        for name in order:
            calls[name]()

    finding = only_finding(Model(step, manual=True), max_steps=SHORT)
    assert kind_of(finding) == ("no_gradient", reason)


def one_class(model, x, y):
    return F.cross_entropy(model.head(model.body(x))[:, :1], y * 0)


def in_a_variable(model, x, y):
    return torch.autograd.Variable(plain_loss(model, x, y), requires_grad=True)


@pytest.mark.parametrize(
    ("loss", "reason"), [(one_class, "no_gradient_at_all"), (in_a_variable, "rewrapped")]
)
def test_a_loss_that_teaches_nothing(loss, reason):
    assert kind_of(only_finding(Model(loss), max_steps=SHORT)) == ("no_gradient", reason)


def under_no_grad(model, x, y):
    with torch.no_grad():
        hidden = model.body(x)
    return F.cross_entropy(model.head(hidden), y)


def only_logged(model, x, y):
    model.log("side", model.side(model.body(x)).mean())
    return plain_loss(model, x, y)


def margin_of_one_head(model, x, y):
    return plain_loss(model, x, y) + (0.3 - model.side(model.body(x))).relu().sum()


def margin_alone(model, x, y):
    return (2 - model.head(model.body(x))).relu().mean()


def gated(model, x, y):
    hidden = model.body(x)
    return F.cross_entropy(model.head(hidden) + model.gate.tanh() * model.side(hidden), y)


def attends_to_one_token(model, x, y):
    hidden = model.body(x)
    key = model.side(hidden)[:, None]
    weights = (key @ key.mT).softmax(-1)
    return F.cross_entropy((weights @ model.head(hidden)[:, None])[:, 0], y)


def idle_experts(model, x, y):
    hidden, nobody = model.body(x), torch.arange(0)
    logits = torch.zeros(8, 3).index_add(0, nobody, model.side(hidden[nobody]))
    logits = logits.index_add(0, nobody, model.gate * hidden[nobody, :3])
    return F.cross_entropy(logits + model.head(hidden), y)


def free_bits(model, x, y):
    return plain_loss(model, x, y) + model.side(model.body(x)).square().mean(0).clamp(min=9).sum()


def no_grad_in_a_checkpoint(model, x, y):
    def logits(hidden):
        with torch.no_grad():
            side = model.side(hidden)
        return model.head(hidden) + side

    return F.cross_entropy(checkpoint(logits, model.body(x), use_reentrant=True), y)


def checkpoint_in_no_grad(model, x, y):
    hidden = model.body(x)
    with torch.no_grad():
        side = checkpoint(model.side, hidden, use_reentrant=True)
    return F.cross_entropy(model.head(hidden) + side, y)


def logged_as_a_number(model, x, y):
    loss = plain_loss(model, x, y)
    model.log("side", model.side(model.body(x)).mean().item())
    model.log("loss", loss)
    return loss


def gate():
    return nn.Parameter(torch.zeros(()))


@pytest.mark.parametrize(
    "loss",
    [
        plain_loss,
        under_no_grad,
        only_logged,
        margin_of_one_head,
        margin_alone,
        gated,
        attends_to_one_token,
        idle_experts,
        free_bits,
        no_grad_in_a_checkpoint,
        checkpoint_in_no_grad,
        logged_as_a_number,
        pytest.param(with_side(lambda side: 0 * side), id="weight of 0"),
        pytest.param(with_side(lambda side: 0.0 * side.detach()), id="detached, weight of 0"),
        pytest.param(with_side(lambda side: side * torch.zeros(8, 1)), id="masked"),
        pytest.param(with_side(lambda side: side.new_ones(3) + torch.ones_like(side)), id="shape"),
        pytest.param(with_side(lambda side: torch.ones(3).type_as(side).to(side)), id="dtype"),
        pytest.param(with_side(lambda x: x + (x.round() - x).detach()), id="straight through"),
    ],
)
def test_parts_that_rest_for_a_good_reason(loss):
    assert_passes(
        lambda: Model(loss, partial(sgd, lr=0.5), gate=gate), lambda: {"max_steps": SHORT}
    )


def test_a_number_that_may_shape_the_loss_costs_one_experiment(monkeypatch):
    def loss(model, x, y):
        model.log("size", sum(each.norm().item() for each in model.parameters()))
        return plain_loss(model, x, y)

    monkeypatch.setattr(
        tracing, "shapes_the_loss", experiment := Mock(wraps=tracing.shapes_the_loss)
    )
    assert findings(Model(loss)) == []
    assert experiment.call_count == 1


def test_a_placeholder_that_only_counts_steps():
    def step(model, x, y):
        model.manual_backward(torch.ones((), requires_grad=True))
        model.optimizers().step()

    assert_passes(lambda: Model(step, manual=True), lambda: {"max_steps": SHORT})


def test_optimizers_that_step_during_backward():
    def make():
        model = Model()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(descend)
        return model

    def descend(parameter):
        parameter.data -= 0.1 * parameter.grad
        parameter.grad = None

    assert_passes(make, lambda: {"max_steps": SHORT})


def test_a_codebook_of_which_the_step_edits_a_few_rows():
    def loss(model, x, y):
        hidden = model.body(x)
        model.codes.weight.data[1:3].lerp_(hidden.data[:2], 0.1)
        return F.cross_entropy(model.head(hidden + (model.codes(y) - hidden).detach()), y)

    make = partial(Model, loss, codes=lambda: nn.Embedding(4096, 16))
    assert_passes(make, lambda: {"max_steps": SHORT})


def distilled(model, x, y):
    return plain_loss(model, x, y) + F.mse_loss(model.body(x), model.teacher(x).detach() + 1)


def test_a_target_network_that_is_copied_seldom():
    def make():
        model = Model(distilled)
        model.teacher = copy.deepcopy(model.body)
        return model

    assert_passes(make)


def test_a_teacher_in_eval_mode():
    assert_passes(lambda: Model(distilled, teacher=lambda: nn.Linear(6, 16).eval()))


def test_a_backbone_in_eval_mode_is_no_teacher():
    model = Model(lambda m, x, y: F.cross_entropy(m.head(m.body(x).detach()), y))
    model.body.eval()
    assert only_finding(model, max_steps=SHORT).evidence["parameters"] == BODY


@pytest.mark.parametrize("period", [1, 25])
def test_a_teacher_that_is_an_average(period):
    class Averaging(Model):
        def on_before_zero_grad(self, optimizer):
            if self.global_step % period == period - 1:
                self.teacher.weight.data.lerp_(self.body[0].weight, 0.01)
                self.teacher.bias.data.lerp_(self.body[0].bias, 0.01)

    assert_passes(partial(Averaging, distilled, teacher=lambda: nn.Linear(6, 16)))


def test_one_layers_gradient_may_be_cancelled_by_a_hook():
    class Cancelling(Model):
        def on_before_optimizer_step(self, optimizer):
            self.head.zero_grad()

    assert_passes(Cancelling)


def test_a_watched_step_keeps_its_kernels_and_its_arguments():
    """Under a function mode attention leaves its fast path, and `l1_loss` loses its weights."""

    def encoder():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        return layer.requires_grad_(False).eval()

    def loss(model, x, y):
        hidden = model.body(x)
        with torch.no_grad():
            target = model.encoder(hidden.view(2, 4, 16)).view(8, 16)
        return F.l1_loss(hidden, target, weight=torch.arange(16.0).expand(8, 16))

    assert_passes(lambda: Model(loss, encoder=encoder))


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_compiled_model_is_judged_and_stays_compiled(is_cut):
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=counting, fullgraph=True)
    def heads(model, x):
        hidden = model.body(x)
        return model.head(hidden), model.side(hidden)

    def loss(model, x, y):
        logits, side = heads(model, x)
        return F.cross_entropy(logits + side.detach() if is_cut else logits, y)

    assert [(f.op, f.evidence["parameters"]) for f in findings(Model(loss))] == [
        ("detach", SIDE)
    ] * is_cut
    assert len(graphs) == 1


def test_what_cannot_be_traced_is_named():
    def loss(model, x, y):
        with open("log.txt", "a") as file:
            print(side := model.side(model.body(x)).mean().item(), file=file)
        return plain_loss(model, x, y) + side

    note = only_finding(Model(loss))
    assert (note.cause, note.severity, note.evidence["parameters"]) == ("not_checked", "note", SIDE)
    assert "log.txt" in note.summary
