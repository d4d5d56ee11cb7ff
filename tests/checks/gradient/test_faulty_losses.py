"""Further faults of each kind. Each must get its model-labelled cause and its `# culprit` line."""

import random
import time

import pytest
import torch
import torch.nn.functional as F

from lightning_guard import verify_gradients
from tests.checks.gradient.models import Batch, Parts, blamed_code

FAULTS = []


def fails_as(cause, size=2):
    def register(loss_fn):
        FAULTS.append(pytest.param(loss_fn, cause, size, id=loss_fn.__name__))
        return loss_fn

    return register


@fails_as("sum_reduction")
def fused_sum(m, b):
    logits = F.dropout(m(b.x), 0.1)
    return F.cross_entropy(logits, b.label, reduction="sum")  # culprit


@fails_as("sum_reduction")
def sum_over_a_constant(m, b):
    total = F.cross_entropy(m.head(m.norm(m.body(b.x))), b.label, reduction="sum")  # culprit
    return total / 64


@fails_as("sum_reduction")
def sum_in_a_loop(m, b):
    total = 0
    for x, label in zip(b.x, b.label, strict=True):
        loss = F.cross_entropy(m(x), label)
        total = total + loss  # culprit
    return total


@fails_as("sum_reduction")
def small_summed_term(m, b):
    hidden = m.body(b.x)
    sparsity = hidden.abs().sum()  # culprit
    return F.cross_entropy(m.head(hidden), b.label) + 1e-4 * sparsity


@fails_as("sum_reduction")
def summed_term_beside_a_token_mean(m, b):
    states = m.embed(b.tokens)
    words = F.cross_entropy(m.words(states).flatten(0, 1), b.tokens.flatten(), ignore_index=0)
    extra = m.score(states[:, 0]).square().sum()  # culprit
    return words + 0.1 * extra


@fails_as("wrong_scale")
def averaged_twice(m, b):
    loss = F.cross_entropy(m(b.x), b.label)
    return loss / len(b.x)  # culprit


@fails_as("wrong_scale")
def penalty_over_the_batch_size(m, b):
    penalty = m.head.weight.square().sum()
    penalty = penalty / len(b.x)  # culprit
    return F.cross_entropy(m(b.x), b.label) + penalty


@fails_as("wrong_scale")
def mean_and_sum_divided_together(m, b):
    hidden = m.body(b.x)
    total = F.cross_entropy(m.head(hidden), b.label) + hidden.square().sum()
    return total / len(hidden)  # culprit


@fails_as("wrong_scale")
def norm_of_the_whole_batch(m, b):
    errors = m.body(b.x)[:, :10] - b.other
    size = errors.norm()  # culprit
    return size * 0.1


@fails_as("wrong_scale")
def only_the_first_sample(m, b):
    return F.cross_entropy(m(b.x), b.label, reduction="none")[0]  # culprit


@fails_as("sample_mixing")
def log_softmax_over_the_batch(m, b):
    scores = m(b.x).log_softmax(dim=0)  # culprit
    return F.nll_loss(scores, b.label)


@fails_as("sample_mixing")
def normalised_along_the_batch(m, b):
    hidden = F.normalize(m.body(b.x), dim=0)  # culprit
    return F.cross_entropy(m.head(hidden), b.label)


@fails_as("sample_mixing")
def scaled_by_the_batch_maximum(m, b):
    peak = (m(b.x).abs() * b.value[:, None].exp()).sum()  # culprit
    return F.cross_entropy(m(b.x / peak * 100), b.label)


@fails_as("sample_mixing")
def lstm_without_batch_first(m, b):
    states, _ = m.lstm(m.embed(b.tokens))  # culprit
    return F.cross_entropy(m.head(states[:, -1]), b.label)


@fails_as("sample_mixing")
def gru_given_time_major_input(m, b):
    embedded = m.embed(b.tokens).transpose(0, 1)
    states, _ = m.gru(embedded)  # culprit
    return F.cross_entropy(m.head(states[-1]), b.label)


@fails_as("sample_mixing")
def attention_without_batch_first(m, b):
    states = m.attention(m.embed(b.tokens))  # culprit
    return F.cross_entropy(m.head(states.mean(dim=1)), b.label)


@fails_as("sample_mixing")
def attention_by_hand_over_the_batch(m, b):
    hidden = m.body(b.x)
    scores = hidden @ hidden.T  # culprit
    return F.cross_entropy(m.head(scores.softmax(dim=-1) @ hidden), b.label)


@fails_as("sample_mixing")
def positions_indexed_by_sample(m, b):
    positions = m.positions[: len(b.tokens)]  # culprit
    return F.cross_entropy(m.head((m.embed(b.tokens) + positions).mean(dim=1)), b.label)


@fails_as("sample_mixing")
def reshape_instead_of_transpose(m, b):
    states = m.embed(b.tokens).reshape(7, len(b.tokens), 12)  # culprit
    states, _ = m.lstm(states)
    return F.cross_entropy(m.head(states[-1]), b.label)


@fails_as("sample_mixing")
def targets_flattened_in_another_order(m, b):
    logits = m.words(m.embed(b.tokens.T)).flatten(0, 1)
    return F.cross_entropy(logits, b.tokens.flatten())  # culprit


@fails_as("sample_mixing")
def repeat_instead_of_interleave(m, b):
    states = m.embed(b.tokens).flatten(0, 1)
    context = m.body(b.x).repeat(7, 1)
    both = states * context  # culprit
    return F.cross_entropy(m.words(both), b.tokens.flatten())


@fails_as("sample_mixing")
def shift_along_the_batch(m, b):
    targets = b.tokens.roll(-1, 0)  # culprit
    return F.cross_entropy(m.words(m.embed(b.tokens)).transpose(1, 2), targets)


@fails_as("sample_mixing")
def broadcast_inside_the_criterion(m, b):
    return F.mse_loss(m.score(m.body(b.x)), b.value)  # culprit


@fails_as("sample_mixing")
def broadcast_weights(m, b):
    losses = F.cross_entropy(m(b.x), b.label, reduction="none")
    weighted = losses * b.value.abs()[:, None]  # culprit
    return weighted.mean()


@fails_as("sample_mixing")
def broadcast_in_a_bellman_target(m, b):
    target = b.value + 0.9 * m(b.other).amax(dim=1, keepdim=True).detach()  # culprit
    return F.smooth_l1_loss(m(b.x).gather(1, b.label[:, None]), target)


@fails_as("sample_mixing")
def columns_indexed_by_every_label(m, b):
    picked = m(b.x).log_softmax(dim=1)[:, b.label]  # culprit
    return -picked.mean()


@fails_as("sample_mixing")
def mixing_behind_a_contrastive_loss(m, b):
    hidden = m.body(b.x).softmax(dim=0)  # culprit
    return F.cross_entropy(m.head(hidden) @ m(b.other).T, torch.arange(len(hidden)))


def through(function, m, b):
    return F.cross_entropy(
        m.head(function.apply(m.body(b.x), m.positions[0] + m.norm.weight)), b.label
    )


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, scale):
        ctx.save_for_backward(inputs, scale)
        return inputs * scale


class AveragedAgain(Scale):
    @staticmethod
    def backward(ctx, grad):
        inputs, scale = ctx.saved_tensors
        grad_scale = (grad * inputs).mean(dim=0, keepdim=True)  # culprit
        return grad * scale, grad_scale


class FirstRowsOnly(Scale):
    @staticmethod
    def backward(ctx, grad):
        inputs, scale = ctx.saved_tensors
        grad_inputs = torch.zeros_like(inputs)
        grad_inputs[:4] = grad[:4] * scale  # culprit
        return grad_inputs, (grad * inputs).sum(dim=0, keepdim=True)


class RowsReversed(Scale):
    @staticmethod
    def backward(ctx, grad):
        inputs, scale = ctx.saved_tensors
        grad_inputs = (grad * scale).flip(0)  # culprit
        return grad_inputs, (grad * inputs).sum(dim=0, keepdim=True)


class RacyAboveEight(Scale):
    @staticmethod
    def backward(ctx, grad):
        inputs, scale = ctx.saved_tensors
        grad_scale = (grad * inputs).sum(dim=0, keepdim=True)
        if len(grad) > 8:
            grad_scale = grad_scale * (1 + random.SystemRandom().random() * 50)  # culprit
        return grad * scale, grad_scale


class InfiniteAboveTwo(Scale):
    @staticmethod
    def backward(ctx, grad):
        inputs, scale = ctx.saved_tensors
        grad_inputs = grad * scale / (len(grad) <= 2)  # culprit
        return grad_inputs, (grad * inputs).sum(dim=0, keepdim=True)


for function, cause, size in [
    (AveragedAgain, "wrong_backward", 2),
    (FirstRowsOnly, "wrong_backward", 8),
    (RowsReversed, "wrong_backward", 2),
    (RacyAboveEight, "not_repeatable", 16),
    (InfiniteAboveTwo, "nonfinite", 4),
]:
    loss_fn = lambda m, b, function=function: through(function, m, b)  # noqa: E731
    FAULTS.append(pytest.param(loss_fn, cause, size, id=function.__name__))


@fails_as("wrong_backward")
def hook_that_divides_by_the_size(m, b):
    hidden = m.body(b.x)
    hidden.register_hook(lambda grad: grad / len(grad))  # culprit
    return F.cross_entropy(m.head(hidden), b.label)


@fails_as("not_repeatable", size=1)
def generator_seeded_by_the_clock(m, b):
    generator = torch.Generator().manual_seed(time.time_ns())
    noise = torch.randn(b.x.shape, generator=generator)  # culprit
    return F.cross_entropy(m(F.dropout(b.x, 0.1) + noise), b.label)


@fails_as("nonfinite", size=8)
def sum_overflows_in_half_precision(m, b):
    losses = F.cross_entropy(m(b.x), b.label, reduction="none") + 10_000
    total = losses.half().sum()  # culprit
    return total.float() / len(losses)


def faint_summed_term(m, b):
    features = m.body(b.x)
    penalty = features.norm(p=1)  # culprit
    return F.cross_entropy(m.head(features), b.label) + 1e-3 * penalty


@pytest.mark.parametrize(("loss_fn", "cause", "size"), FAULTS)
def test_a_fault_gets_its_cause_size_and_line(loss_fn, cause, size):
    report = verify_gradients(Parts(), Batch(), loss_fn)
    finding = report.finding
    assert (finding.cause, finding.evidence["first_bad_size"]) == (cause, size), report
    assert blamed_code(finding).endswith("# culprit"), report
    assert not report


@pytest.mark.parametrize("size", [2, 3, 37])
@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [(fused_sum, "sum_reduction"), (broadcast_inside_the_criterion, "sample_mixing")],
)
def test_a_fault_shows_at_any_batch_size(loss_fn, cause, size):
    assert verify_gradients(Parts(), Batch(size), loss_fn).finding.cause == cause


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (log_softmax_over_the_batch, "sample_mixing"),
        (attention_without_batch_first, "sample_mixing"),
        (faint_summed_term, "sum_reduction"),
        (lambda m, b: through(FirstRowsOnly, m, b), "wrong_backward"),
    ],
)
def test_bfloat16_rounding_does_not_hide_a_fault(loss_fn, cause):
    finding = verify_gradients(Parts(), Batch(32), torch.autocast("cpu")(loss_fn)).finding
    assert finding.cause == cause
    assert blamed_code(finding).endswith("# culprit")
