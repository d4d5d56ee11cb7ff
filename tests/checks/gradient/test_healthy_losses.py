"""Correct losses that look like faults. Each must pass, with the model-labelled note."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from lightning_guard import verify_gradients
from tests.checks.gradient.models import Batch, Parts

LOSSES = []
SEEDED = np.random.default_rng(3)


def passes_as(*causes):
    def register(loss_fn):
        LOSSES.append(pytest.param(loss_fn, causes, id=loss_fn.__name__))
        return loss_fn

    return register


verified, coupled = passes_as("verified"), passes_as("batch_coupled")
either = passes_as("verified", "batch_coupled")


@verified
def sum_divided_by_the_size(m, b):
    return F.cross_entropy(m(b.x), b.label, reduction="sum") / len(b.x)


@verified
def loop_over_samples(m, b):
    return sum(F.cross_entropy(m(x), y) for x, y in zip(b.x, b.label, strict=True)) / len(b.x)


@verified
def class_weights(m, b):
    return F.cross_entropy(m(b.x), b.label, weight=torch.tensor([0.1, 1.0, 5.0, 0.0]))


@verified
def class_weights_and_penalty(m, b):
    return class_weights(m, b) + 0.01 * sum(p.square().sum() for p in m.parameters())


@verified
def masked_mean(m, b):
    errors = m.score(m.embed(b.tokens)).squeeze(-1).square()
    return (errors * b.mask).sum() / (b.mask.sum() + 1e-8)


@verified
def normalised_weights(m, b):
    weights = b.value.exp()
    return (F.cross_entropy(m(b.x), b.label, reduction="none") * (weights / weights.sum())).sum()


@coupled
def token_mean_and_sample_mean(m, b):
    states = m.embed(b.tokens)
    words = F.cross_entropy(m.words(states)[b.mask], b.tokens[b.mask])
    return words + F.cross_entropy(m.head(states[:, 0]), b.label)


@coupled
def packed_sequences_and_two_counts(m, b):
    packed = pack_padded_sequence(m.embed(b.tokens), b.lengths, True, enforce_sorted=False)
    packed, final = m.gru(packed)
    states, _ = pad_packed_sequence(packed, batch_first=True)
    targets = b.tokens[:, : states.size(1)]
    words = F.cross_entropy(m.words(states).transpose(1, 2), targets, ignore_index=0)
    return words + F.cross_entropy(m.head(final[-1]), b.label)


@either
def sum_over_the_count_of_rare_positives(m, b):
    positives = (b.label == 2).sum()
    return m(b.x).square().sum() / positives.clamp(min=1)


@either
def hardest_half(m, b):
    losses = F.cross_entropy(m(b.x), b.label, reduction="none")
    return losses.topk(max(len(losses) // 2, 1)).values.mean()


@coupled
def root_mean_square(m, b):
    return F.mse_loss(m.score(m.body(b.x)).squeeze(1), b.value).sqrt()


@coupled
def dice_over_the_batch(m, b):
    scores = m.words(m.embed(b.tokens)).sigmoid()
    truth = F.one_hot(b.tokens, 30) + b.mask[..., None] * 0.5
    return 1 - (2 * (scores * truth).sum() + 1) / (scores.sum() + truth.sum() + 1)


@coupled
def balanced_experts(m, b):
    gates = m(b.x).softmax(dim=1)
    return F.cross_entropy(m(b.other), b.label) + gates.mean(dim=0).square().sum()


@verified
def needs_two_samples(m, b):
    return F.cross_entropy(m(b.x).squeeze().log_softmax(dim=1), b.label)


@verified
def diagonal_of_all_pairs(m, b):
    return (m.body(b.x) @ m.body(b.other).T).diagonal().mean()


@verified
def checkpointed_dropout(m, b):
    hidden = checkpoint(lambda h: F.dropout(m.head(h), 0.3), m.body(b.x), use_reentrant=True)
    return F.cross_entropy(hidden, b.label)


@verified
def gradient_penalty(m, b):
    x = b.x.requires_grad_()
    (slope,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@verified
def recurrent_and_attention_dropout(m, b):
    states = m.attention(m.gru(m.embed(b.tokens))[0].transpose(0, 1))
    return F.cross_entropy(m.head(states.mean(dim=0)), b.label)


@verified
def stochastic_depth(m, b):
    hidden = m.body(b.x)
    keep = (torch.rand(len(hidden), 1) + 0.8).floor()
    return F.cross_entropy(
        m.head(F.alpha_dropout(hidden + keep * hidden.sin(), 0.2, True)), b.label
    )


@verified
def diffusion(m, b):
    signal = torch.linspace(0.1, 0.9, 30)[torch.randint(30, (len(b.x), 1))]
    noise = torch.randn_like(b.x)
    return F.mse_loss(m.body(signal * b.x + (1 - signal) * noise)[:, :10], noise)


@verified
def distributions(m, b):
    logits = m(b.x)
    action = torch.distributions.Categorical(logits=logits)
    coin = torch.distributions.Bernoulli(logits=logits)
    share = torch.distributions.Beta(logits.exp(), 2.0).rsample()
    soft = F.gumbel_softmax(logits) + F.rrelu(logits, training=True) + share
    chosen = action.log_prob(action.sample()) + coin.log_prob(coin.sample()).sum(dim=1)
    return (chosen * b.value).mean() + soft.square().mean()


@verified
def randomly_masked_tokens(m, b):
    hidden = (torch.rand(b.tokens.shape) < 0.15) & b.mask
    logits = m.words(m.embed(b.tokens.masked_fill(hidden, 0)) + m.positions[:7, 0])
    return F.cross_entropy(logits[hidden], b.tokens[hidden])


@verified
def mixup(m, b):
    share, order = np.random.beta(2, 2), torch.randperm(len(b.x))
    logits = m(share * b.x + (1 - share) * b.x[order])
    ours, theirs = F.cross_entropy(logits, b.label), F.cross_entropy(logits, b.label[order])
    return share * ours + (1 - share) * theirs


@either
def mixup_with_the_flipped_batch(m, b):
    share, targets = random.uniform(0.2, 0.4), F.one_hot(b.label, 4).float()
    logits = m(share * b.x + (1 - share) * b.x.flip(0))
    return F.cross_entropy(logits, share * targets + (1 - share) * targets.flip(0))


@coupled
def batch_norm_twice(m, b):
    return F.mse_loss(m.norm(m.body(b.x)), m.norm(m.body(b.other)).tanh())


@coupled
def functional_batch_norm(m, b):
    return F.cross_entropy(m.head(F.batch_norm(m.body(b.x), None, None, training=True)), b.label)


@coupled
def simclr(m, b):
    z = F.normalize(m.body(torch.cat([b.x, b.other])), dim=1)
    similarity = F.cosine_similarity(z[:, None], z[None], dim=-1) / 0.2
    similarity = similarity.masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
    positives = torch.arange(len(z)).roll(len(b.x))
    return F.cross_entropy(similarity, positives)


@coupled
def supervised_contrastive(m, b):
    z = F.normalize(m.body(b.x), dim=1)
    others = 1 - torch.eye(len(z))
    same = (b.label[:, None] == b.label[None]).float() * others
    logits = z @ z.T / 0.1
    log_share = logits - ((logits.exp() * others).sum(1, keepdim=True) + 1e-9).log()
    return -((same * log_share).sum(1) / same.sum(1).clamp(min=1)).mean()


@coupled
def hardest_triplet(m, b):
    z = m.body(b.x)
    distances, same = torch.cdist(z, z), b.label[:, None] == b.label
    nearest = distances.masked_fill(same, 1e4).amin(dim=1)
    return F.softplus((distances * same).amax(dim=1) - nearest).mean()


@coupled
def pairwise_ranking(m, b):
    scores = m.score(m.body(b.x))
    return F.softplus(-(scores - scores.T) * (b.value[:, None] - b.value).sign()).mean()


@coupled
def sigmoid_pairs(m, b):
    logits = m.body(b.x) @ m.body(b.other).T
    return -F.logsigmoid((2 * torch.eye(len(logits)) - 1) * logits).sum() / len(logits)


@coupled
def next_sample_as_negative(m, b):
    anchors, positives = m.body(b.x), m.body(b.other)
    return F.triplet_margin_loss(anchors, positives, positives.roll(1, 0))


@coupled
def contrastive_behind_batch_norm_and_dropout(m, b):
    first, second = (F.dropout(m.norm(m.body(b.x)), 0.2) for _ in range(2))
    return F.cross_entropy(torch.einsum("id,jd->ij", first, second), torch.arange(len(first)))


@pytest.mark.parametrize(("loss_fn", "causes"), LOSSES)
def test_a_correct_loss_passes(loss_fn, causes):
    report = verify_gradients(Parts(), Batch(), loss_fn)
    assert report.finding.cause in causes, report


def test_noise_that_cannot_be_held_still_is_no_alarm():
    def per_sample_python_noise(m, b):
        return F.cross_entropy(m(torch.stack([x * random.random() for x in b.x])), b.label)

    def rejection_sampling(m, b):
        wrong = torch.randint(4, b.label.shape)
        while (clash := wrong == b.label).any():
            wrong[clash] = torch.randint(4, (int(clash.sum()),))
        return -F.cross_entropy(m(b.x), wrong)

    for loss_fn in (per_sample_python_noise, rejection_sampling):
        finding = verify_gradients(Parts(), Batch(), loss_fn).finding
        assert (finding.cause, "noise" in finding.summary) == ("not_checked", True)


def test_a_seeded_global_generator_is_repeatable():
    class Noisy(Parts):
        def forward(self, x):
            return super().forward(x + x.new_tensor(SEEDED.normal(size=x.shape)))

    before = SEEDED.bit_generator.state
    report = verify_gradients(Noisy(), Batch(), lambda m, b: F.cross_entropy(m(b.x), b.label))
    assert report.finding.cause == "not_checked"
    assert "it is repeatable and finite" in report.finding.summary
    assert SEEDED.bit_generator.state == before
