"""Faults in what the loss is given, and the healthy programs that look like them."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checks.learning.programs import (
    VOCABULARY,
    Model,
    Reader,
    attention,
    fit,
    found,
    loader,
    mlp,
    next_token,
    padded_text,
    quiet,
    recurrent,
    text,
)

pytestmark = quiet
PROBABILITIES, NO_LOGARITHMS = (
    ("wrong_loss_input", "probabilities"),
    ("wrong_loss_input", "no_logarithms"),
)
LEAK, PADDING = ("target_leak", "sees_target"), ("padding_in_loss", "counted")
UNSHIFTED, TWICE = ("misaligned_targets", "not_shifted"), ("misaligned_targets", "shifted_twice")


def one_hot(y):
    return F.one_hot(y, 3).float()


LOSS_INPUTS = {
    "module": (lambda z, y: nn.CrossEntropyLoss()(z.softmax(1).double(), y), PROBABILITIES),
    "implicit axis": (lambda z, y: F.nll_loss(nn.LogSoftmax()(z.softmax(1)), y), PROBABILITIES),
    "wrong axis": (lambda z, y: F.cross_entropy(z.softmax(0), y), PROBABILITIES),
    "ensemble": (
        lambda z, y: F.cross_entropy((z.softmax(1) + (2 * z).softmax(1)) / 2, y),
        PROBABILITIES,
    ),
    "by hand": (
        lambda z, y: -(z.softmax(1).log_softmax(1) * one_hot(y)).sum(1).mean(),
        PROBABILITIES,
    ),
    "sigmoid": (
        lambda z, y: F.binary_cross_entropy_with_logits(z.sigmoid().view(-1), one_hot(y).view(-1)),
        PROBABILITIES,
    ),
    "kl_div": (
        lambda z, y: F.kl_div(z.softmax(1), one_hot(y), reduction="batchmean"),
        NO_LOGARITHMS,
    ),
    "small logits": (lambda z, y: F.cross_entropy(0.5 + z.tanh() / 4, y), None),
    "bounded logits": (lambda z, y: F.cross_entropy(30 * z.sigmoid(), y), None),
    "gate": (lambda z, y: F.cross_entropy(z.sigmoid() * z.abs().clamp(max=1), y), None),
    "two log_softmax": (lambda z, y: F.cross_entropy(z.log_softmax(1), y), None),
    "plain bce": (lambda z, y: F.binary_cross_entropy(z.sigmoid(), one_hot(y)), None),
    "only logged": (
        lambda z, y: (F.cross_entropy(z.softmax(1), y), F.cross_entropy(z, y))[1],
        None,
    ),
}


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("name", LOSS_INPUTS)
def test_what_a_loss_is_given(name):
    loss, kind = LOSS_INPUTS[name]
    model = Model(lambda model, x, y: loss(model.net(x), y))
    assert found(model, max_steps=6) == [kind] * bool(kind)


def test_the_report_gives_the_lowest_possible_loss():
    model = Model(lambda model, x, y: F.cross_entropy(model.net(x).softmax(1), y), lambda: mlp(10))
    [finding] = fit(model, max_steps=3)[0].findings
    best = F.cross_entropy(torch.eye(10), torch.arange(10))
    assert finding.evidence["lowest_loss"] == pytest.approx(best.item())
    assert "cannot fall below 1.46" in finding.summary


def shifted(by):
    def loss(model, tokens):
        logits = model.net(tokens)[:, : tokens.shape[1] - by]
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, by:].flatten())

    return loss


def time_major(model, tokens):
    net, tokens = model.net, tokens.T
    logits = net.head(net.run(net.mixer, net.embed(tokens[:-1]).transpose(0, 1))).transpose(0, 1)
    return F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())


def gathered(model, tokens):
    return -model.net(tokens[:, :-1]).log_softmax(2).gather(2, tokens[:, 1:, None]).mean()


def selected(model, tokens):
    mask = tokens[:, 1:] > 3
    return F.cross_entropy(model.net(tokens[:, :-1])[mask], tokens[:, 1:][mask])


def last_positions(model, tokens):
    return F.cross_entropy(model.net(tokens)[:, 2:-1].mT, tokens[:, 3:])


def after_a_prompt(model, tokens):
    targets = tokens[:, 1:].masked_fill(torch.arange(11) < 5, -100)
    return F.cross_entropy(model.net(tokens[:, :-1]).mT, targets)


def prefix_attention():
    mask = torch.ones(11, 11, dtype=torch.bool).triu(1) & (torch.arange(11) > 5)
    return Reader(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), lambda f, x: f(x, mask))


def shifting_inside():
    return Reader(nn.GRU(16, 16, batch_first=True), lambda f, x: f(F.pad(x, (0, 0, 1, -1)))[0])


def causal_with_batch_norm():
    layers = nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(16, 16, 3), nn.BatchNorm1d(16))
    return Reader(layers, lambda f, x: f(x.mT).mT)


def causal_by_fft():
    def run(linear, x):
        kernel = torch.fft.rfft(linear.weight[: x.shape[1]], 32, dim=0)
        return torch.fft.irfft(torch.fft.rfft(x, 32, dim=1) * kernel, dim=1)[:, : x.shape[1]]

    return Reader(nn.Linear(16, 16, bias=False), run)


def frozen_and_checkpointed():
    net = attention(diagonal=2)
    net.embed.requires_grad_(False)
    net.run = lambda f, x, run=net.run: checkpoint(run, f, x.requires_grad_(), use_reentrant=True)
    return net


def bidirectional():
    return Reader(nn.GRU(16, 8, batch_first=True, bidirectional=True), lambda f, x: f(x)[0])


TOKENS = {
    "causal": (attention, next_token, None),
    "mask off by one": (lambda: attention(2), next_token, LEAK),
    "frozen and checkpointed": (frozen_and_checkpointed, next_token, LEAK),
    "time-major": (bidirectional, time_major, LEAK),
    "gathered": (bidirectional, gathered, LEAK),
    "selected by a mask": (bidirectional, selected, LEAK),
    "unshifted": (attention, shifted(0), UNSHIFTED),
    "shifted twice": (recurrent, shifted(2), TWICE),
    "autoencoder": (bidirectional, shifted(0), None),
    "shifting inside": (shifting_inside, shifted(0), None),
    "last positions": (recurrent, last_positions, None),
    "prefix": (prefix_attention, after_a_prompt, None),
    "batch norm": (causal_with_batch_norm, next_token, None),
    "fft": (causal_by_fft, next_token, None),
}


@pytest.mark.parametrize("name", TOKENS)
def test_which_tokens_a_prediction_sees(name):
    net, loss, kind = TOKENS[name]
    assert found(Model(loss, net), loader(text(), size=8), max_steps=14) == [kind] * bool(kind)


@pytest.mark.parametrize("net", [attention, causal_with_batch_norm, lambda: attention(2)])
@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_one_long_sample_is_enough(net, precision):
    data = loader(text(length=64), size=1 if net is not causal_with_batch_norm else 2)
    is_causal = net in (attention, causal_with_batch_norm)
    kinds = found(Model(next_token, net), data, max_steps=7, precision=precision)
    assert kinds == [LEAK] * (not is_causal)


def unreduced(model, tokens):
    return F.cross_entropy(model.net(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")


def with_options(**options):
    return lambda m, tokens, _: F.cross_entropy(m.net(tokens[:, :-1]).mT, tokens[:, 1:], **options)


def first_padding_is_the_end(model, tokens, mask):
    return (unreduced(model, tokens) * mask[:, :-1]).mean()


PADDINGS = {
    "counted": (next_token, PADDING),
    "wrong ignore_index": (with_options(ignore_index=VOCABULARY), PADDING),
    "mask the wrong way": (
        lambda m, t, mask: (unreduced(m, t) * (2 - mask[:, 1:])).mean(),
        PADDING,
    ),
    "ignore_index": (with_options(ignore_index=0), None),
    "class weight": (with_options(weight=torch.arange(VOCABULARY).clamp(max=1.0)), None),
    "indexed afterwards": (lambda m, t, mask: unreduced(m, t)[mask[:, 1:] == 1].mean(), None),
    "end token": (first_padding_is_the_end, None),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_which_positions_count(name):
    loss, kind = PADDINGS[name]
    data = loader(*padded_text(), size=8)
    assert found(Model(loss, recurrent), data, max_steps=14) == [kind] * bool(kind)


def test_segment_numbers_are_no_padding():
    data = loader(text(), padded_text()[1], size=8)
    assert found(Model(next_token, recurrent), data, max_steps=14) == []


def test_the_logits_are_not_kept_until_backward():
    class Watching(Model):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0])
            self.logits = weakref.ref(logits.untyped_storage())
            return F.cross_entropy(logits, batch[1])

        def on_before_backward(self, loss):
            are_alive.append(self.logits() is not None)

    are_alive = []
    fit(Watching(), max_steps=6)
    assert are_alive == [False] * 6
