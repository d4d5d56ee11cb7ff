"""The advice points at the real cause, and calls nothing a fix that is none."""

import re

import pytest

from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    log_loss,
    make_loader,
    plain_loss,
)
from tests.support import Case

ROW = 3 * SIZE + 1


def test_a_change_that_leaves_a_huge_loss_is_no_fix():
    module = Model(lambda m, x, y: plain_loss(m, x, y) + (m.net(x) / x[:, :1]).square().mean())
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert finding.evidence["fix_verified"] is False
    assert "far too large for that to be a fix" in finding.hint
    assert "learning rate" in finding.hint


def test_a_fix_covers_every_loss_of_the_step():
    finding = fault(TwoOptimizers(log_loss), make_loader(bad=[ROW], value=0))
    assert re.search(r"losses are [\d.]+ and [\d.]+ and every gradient", finding.hint)


def test_an_overflow_after_the_first_update_blames_the_rate_and_offers_no_checkpoint():
    _, module, data, options = Case.named("anomaly/vae_rate_overflows_after_one_update").load()
    finding = fault(module, data["train_dataloaders"], enable_checkpointing=True, **options)
    assert "only 1 update at a learning rate of 0.5" in finding.hint
    assert "checkpoint" not in finding.evidence


@pytest.mark.parametrize(
    ("root", "source"),
    [
        (lambda m, x: (x.sum(1) * 2).sqrt(), "batch[0]"),
        (lambda m, x: x.clamp_min(-5).sqrt(), "batch[0]"),
        (lambda m, x: (x.square().mean() - 1e6).sqrt(), "`sub` at"),
        (lambda m, x: (x.abs().mean() * 1e3 - (x.abs().mean() * 1e3 + 5e-4)).sqrt(), None),
    ],
    ids=["data", "clamped data", "op", "rounding"],
)
def test_a_negative_root_is_followed_back_to_its_sign(root, source):
    module = Model(lambda m, x, y: plain_loss(m, x, y) + root(m, x).mean())
    finding = fault(module, make_loader(bad=[1], value=-30))
    assert ("rounding" in finding.hint) is (source is None)
    assert source is None or source in finding.hint
