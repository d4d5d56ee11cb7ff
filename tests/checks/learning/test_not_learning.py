"""Runs that do not learn, with the reason, and runs that only look like it."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_guard import GuardError, LearningCheck
from tests.checks.learning.programs import (
    JUDGED,
    Model,
    assert_passes,
    assert_unjudged,
    fit,
    found,
    kinds,
    loader,
    mlp,
    points,
    quiet,
    unrelated,
)

pytestmark = quiet


def by_hand(model, x, y):
    return -model.net(x).log_softmax(1)[torch.arange(len(y)), y].mean()


def dead():
    net = mlp()
    net[0].bias.data.fill_(-20)
    return net


REASONS = {
    "no_signal": lambda: (Model(by_hand), unrelated()),
    "collapsed": lambda: (Model(net=dead), points()),
    "rate_too_small": lambda: (Model(lr=1e-8), unrelated()),
    "rate_too_large": lambda: (Model(net=lambda: mlp(3, nn.Identity), lr=3.0), unrelated()),
}


@pytest.mark.parametrize("reason", REASONS)
def test_the_reason_is_named(reason):
    model, data = REASONS[reason]()
    check, coverage = fit(model, loader(*data), max_steps=JUDGED)
    assert kinds(check) == [("not_learning", reason)], coverage.remark
    if reason == "collapsed":
        assert (check.findings[0].op, check.findings[0].module) == ("relu", "net.1")


def test_a_negated_loss_needs_no_long_run():
    model = Model(lambda m, x, y: -F.cross_entropy(m.net(x), y))
    assert found(model, max_steps=150) == [("not_learning", "maximised")]


def test_a_loss_that_runs_away_below_zero():
    model = Model(lambda m, x, y: -m.net(x).square().mean())
    assert found(model, max_steps=150) == [("not_learning", "below_zero")]


def test_a_likelihood_may_fall_far_below_zero():
    def loss(model, x, y):
        scale = model.net(x * 0)[:, 0].exp()
        return -1000 * torch.distributions.Normal(0, scale).log_prob(x[:, 0] / 100).mean() - 919

    assert found(Model(loss, lr=0.003), max_steps=200) == []


def test_a_plateau_is_withdrawn_when_learning_starts():
    model = Model(lambda m, x, y: F.cross_entropy(m.net(x * (m.global_step > 345)), y))
    check, coverage = fit(model, max_steps=400)
    assert [each.cause for each in check.findings] == ["not_learning", "resolved"]
    assert coverage.has_judged


def test_a_run_that_ends_before_its_plan_is_judged_at_its_end():
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = trainer.global_step > JUDGED

    kinds_found = found(Model(), loader(*unrelated()), max_steps=100_000, callbacks=[Stop()])
    assert kinds_found == [("not_learning", "no_signal")]


def test_a_long_run_is_judged_after_its_warm_up(monkeypatch):
    monkeypatch.setattr("lightning_guard.observe.losses.plan._UPDATES_AFTER_WARM_UP", 200)
    model = Model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=120)
    model.configure_optimizers = lambda: (
        [optimizer],
        [{"scheduler": schedule, "interval": "step"}],
    )
    with pytest.raises(GuardError) as caught:
        fit(model, loader(*unrelated()), check=LearningCheck(on_finding="raise"), max_steps=10**6)
    assert 360 - 16 <= caught.value.finding.global_step < 400  # the rate is read every 16 steps


def test_a_run_that_loses_what_it_had_learned():
    model = Model(lambda m, x, y: F.cross_entropy(m.net(x * (m.global_step < 80)), y))
    [finding] = fit(model, max_steps=200)[0].findings
    assert finding.cause == "not_learning"
    assert finding.summary.startswith("The model has lost what it had learned")


def rare(rows=20_000):
    x = points(rows)[0]
    return x, (x[:, 0] + 2 * points(rows, seed=1)[0][:, 0] > 5).float()


def hardest_quarter(model, x, y):
    return F.cross_entropy(model.net(x), y, reduction="none").topk(8).values.mean()


def focal(model, x, y):
    losses = F.cross_entropy(model.net(x), y, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def two_views(model, x, y):
    return F.cross_entropy(model.net(torch.cat([x, x + 0.1])), torch.cat([y, y]))


def contrastive(model, x, y):
    first, second = (F.normalize(model.net(x + 0.1 * torch.randn_like(x))) for _ in range(2))
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(x)))


def with_an_adversary(model, x, y):
    logits = model.net(x)
    return F.cross_entropy(logits, y) - 0.1 * F.cross_entropy(logits, y.roll(1))


LEARNING = {
    "by hand": by_hand,
    "hardest quarter": hardest_quarter,
    "focal": focal,
    "two views": two_views,
    "contrastive": contrastive,
    "with an adversary": with_an_adversary,
    "a visible term that is small": lambda m, x, y: (
        by_hand(m, x, y) + 0.01 * F.mse_loss(m.net(x), torch.randn(32, 3))
    ),
    "autoencoder": lambda m, x, y: F.l1_loss(m.net(x), x[:, :3]),
}


@pytest.mark.parametrize("name", LEARNING)
def test_losses_of_many_kinds_are_seen_to_learn(name):
    assert_passes(Model(LEARNING[name]), max_steps=110)


def test_a_rare_class_with_a_weight():
    def loss(model, x, y):
        return F.binary_cross_entropy_with_logits(
            model.net(x)[:, 0], y, pos_weight=torch.tensor(80)
        )

    assert found(Model(loss), loader(*rare(), size=128), max_steps=JUDGED) == []


def test_batches_of_one_sample():
    assert found(Model(), loader(*points(), size=1), max_steps=JUDGED) == []


def policy_gradient(model, x, y):
    actions = model.net(x).detach().softmax(1).multinomial(1)[:, 0]
    return (F.cross_entropy(model.net(x), actions, reduction="none") * torch.randn(len(x))).mean()


def test_a_policy_gradient_is_not_judged():
    assert_unjudged("was not judged", Model(policy_gradient, lr=1e-3), max_steps=JUDGED)


@pytest.mark.parametrize("weighs", [False, True])
def test_a_hand_written_loss_without_labels_is_not_judged(weighs):
    def loss(model, x, weights):
        errors = (model.net(x + 0.1 * torch.randn_like(x)) - x[:, :3]).square().mean(1)
        return (errors * weights if weighs else errors).mean()

    assert_unjudged("written by hand", Model(loss), loader(points()[0], torch.rand(1024)))


def test_a_short_run_that_shows_nothing_gets_no_pass():
    check, coverage = fit(Model(), loader(*unrelated()))
    assert (check.findings, coverage.has_judged, coverage.cannot_judge) == ([], False, False)


def test_a_small_term_that_learns_excuses_nothing():
    def loss(model, x, y):
        logits = model.net(x)
        small = 0.001 * F.mse_loss(logits[:, 3:], x)
        return F.cross_entropy(logits[:, :3], y) + small

    model = Model(loss, lambda: mlp(11))
    assert found(model, loader(*unrelated()), max_steps=JUDGED) == [("not_learning", "no_signal")]


def test_labels_never_leave_their_range():
    """A target above 1 fails an assertion, which a GPU does not survive."""

    def loss(model, x, y):
        probabilities = model.net(x)[:, 0].sigmoid()
        return (probabilities - y).square().mean() + 0.1 * F.binary_cross_entropy(probabilities, y)

    x, y = points()
    assert_passes(Model(loss), loader(x, (y == 0).float()), max_steps=100)


def test_a_run_that_has_learned_and_then_gone_nan_does_not_pass():
    def spoilt(model, x, y):
        return F.cross_entropy(model.net(x), y) * (1 if model.global_step < 60 else torch.nan)

    assert_passes(Model(spoilt), max_steps=60)
    _, coverage = fit(Model(spoilt), max_steps=90)
    assert (coverage.has_judged, coverage.cannot_judge) == (False, True)
    assert "NaN or Inf" in coverage.remark
    assert "The loss fell" not in coverage.remark
