"""The hint fits what fed the op, and a rerun with that change is what proves it."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset

from lightning_guard import AnomalyLocator
from lightning_guard.engine.refusals import OutOfMemory, refuse
from tests.checks.anomaly.programs import SIZE, Model, fault, make_data, make_loader, source_of
from tests.checks.anomaly.test_libraries import load
from tests.support import assert_identical, quiet_trainer, run_state

ROW = 2 * SIZE + 1


def flagged(function):
    """Make a loss of the outputs and of a positive column that is 0 for one sample."""
    return lambda module, features, targets: function(module.net(features), features[:, :1]).mean()


def sharp(y, flag):
    return y + 500 * (flag == 0)


def pair(y):
    return torch.cat([y, -y], dim=1)


# The faulty loss, the words for its change, and the same loss with that change made by hand.
CURES = {
    "softmax": (
        lambda y, f: -pair(sharp(y, f)).softmax(1).log(),
        "log_softmax(logits)",
        lambda y, f: -pair(sharp(y, f)).log_softmax(1),
    ),
    "picked from a softmax": (
        lambda y, f: -torch.log2(F.softmax(pair(sharp(y, f)), dim=-1)[:, 1]),
        "log_softmax(logits)",
        lambda y, f: -pair(sharp(y, f)).log_softmax(1)[:, 1] / torch.tensor(2.0).log(),
    ),
    "one minus sigmoid": (
        lambda y, f: -(1 - sharp(y, f).sigmoid()).log(),
        "logsigmoid(-logits)",
        lambda y, f: -F.logsigmoid(-sharp(y, f)),
    ),
    "exponential": (
        lambda y, f: (-sharp(y, f)).exp().log(),
        "the exponent",
        lambda y, f: -sharp(y, f),
    ),
    "power": (
        lambda y, f: (y.square() * f).log10_(),
        "x.clamp_min(1e-08)",
        lambda y, f: (y.square() * f).clamp_min(1e-8).log10(),
    ),
    "arc cosine": (
        lambda y, f: torch.arccos(1 - y.sigmoid() * f / 2),
        "x clamped",
        lambda y, f: (1 - y.sigmoid() * f / 2).clamp(max=1 - 1e-6).acos(),
    ),
    "count": (
        lambda y, f: y * f / (f > 0).sum(dim=1, keepdim=True),
        "divisor.clamp_min(1)",
        lambda y, f: y * f,
    ),
    "reciprocal": (
        lambda y, f: (1 / (y * f)).tanh(),
        "in place of a smaller divisor|divisor.clamp_min",
        None,
    ),
    "empty mean": (
        lambda y, f: y[(f > 0).all().expand_as(f)].mean(),
        "sum / max(count, 1)",
        lambda y, f: y * 0,
    ),
    "one value": (lambda y, f: y[: 1 + 3 * int(f.all())].std(), "correction=0", None),
    "masked row": (
        lambda y, f: pair(y).masked_fill(f == 0, -torch.inf).softmax(1)[:, 0],
        "torch.finfo(dtype).min",
        lambda y, f: pair(y).masked_fill(f == 0, -1e38).softmax(1)[:, 0],
    ),
    "softplus": (
        lambda y, f: (1 + sharp(y, f).exp()).log(),
        "softplus(x)",
        lambda y, f: F.softplus(sharp(y, f)),
    ),
    "ratio of exponentials": (
        lambda y, f: -((e := pair(sharp(y, f)).exp())[:, 1] / e.sum(dim=1)).log(),
        "logsumexp",
        lambda y, f: -pair(sharp(y, f)).log_softmax(1)[:, 1],
    ),
    "loss of nothing": (
        lambda y, f: F.smooth_l1_loss(y[: 4 * int(f.all())], f[: 4 * int(f.all())]),
        "sum / max(count, 1)",
        lambda y, f: y * 0,
    ),
    "masked sigmoid": (lambda y, f: (y.sigmoid() * f).log(), "x.clamp_min", None),
    "xlogy": (lambda y, f: torch.xlogy(y, f), "x.clamp_min", None),
    "large exponent": (lambda y, f: sharp(y, f).exp() / 1e4, "x.clamp_max(20)", None),
    "recomputed": (
        lambda y, f: checkpoint(lambda x: x.sqrt(), y.square() * f, use_reentrant=False),
        "x.clamp_min(1e-08)",
        lambda y, f: (y.square() * f).clamp_min(1e-8).sqrt(),
    ),
    "half product": (
        lambda y, f: (sharp(y, f).half() * sharp(y, f).half()).float(),
        "float32 from this line on",
        None,
    ),
}


@pytest.mark.parametrize("name", CURES)
def test_the_change_is_named_and_gives_the_loss_of_edited_code(name, accelerator):
    broken, words, edited = CURES[name]
    module, loader = Model(flagged(broken)), make_loader(bad=[ROW], value=0)
    finding = fault(module, loader, accelerator=accelerator)
    assert finding.evidence["fix_verified"] is True, finding.hint
    assert any(each in finding.hint.partition("With")[2] for each in words.split("|"))
    assert ("log_softmax" in finding.hint) is ("softmax" in name)
    if edited:
        expected = flagged(edited)(module.cpu(), *list(loader)[2])
        stated = re.search(r"loss is (\S+) and every gradient is finite", finding.hint)[1]
        assert float(stated) == pytest.approx(expected.item(), rel=5e-3)


def test_a_change_that_only_uncovers_the_next_fault_is_not_called_a_fix():
    def twice(y, flag):
        first = (y.square() * flag).log()
        return first + y / flag

    finding = fault(Model(flagged(twice)), make_loader(bad=[ROW], value=0))
    assert finding.evidence["fix_verified"] is False
    assert "still fails" in finding.hint


def test_nothing_is_claimed_where_no_change_was_tried():
    finding = fault(Model(), make_loader(bad=[ROW]))
    assert "fix_verified" not in finding.evidence


@pytest.mark.parametrize(("scale", "is_underflow"), [(1e-30, True), (0, False)])
def test_underflow_is_told_from_a_true_zero(scale, is_underflow):
    loss = flagged(lambda y, f: (y * (f + scale)).square().log())
    finding = fault(Model(loss), make_loader(bad=[ROW], value=0))
    assert finding.evidence.get("underflow", False) is is_underflow


def test_trying_a_fix_leaves_no_trace():
    class Constrained(Model):
        def training_step(self, batch, batch_idx):
            self.net[0].bias.data = self.net[0].bias.data.clamp(-0.1, 0.1)
            return super().training_step(batch, batch_idx)

    states, loss = [], flagged(lambda y, f: (y.square() * f).log())
    for rerun in (True, False):
        trainer = quiet_trainer(AnomalyLocator(on_finding="skip", rerun=rerun))
        trainer.fit(Constrained(loss, norm=True), make_loader(bad=[ROW], value=0))
        states.append(run_state(trainer))
    assert_identical(*states)


def test_a_fault_in_a_library_is_put_in_terms_of_the_data(tmp_path):
    library = load(tmp_path / "site-packages" / "layers.py")
    module = Model(lambda module, x, y: module.net(library["log"](x)).mean())
    finding = fault(module, make_loader(bad=[ROW], value=-2))
    assert "`batch[0]` has negative values, such as -2" in finding.hint


def test_the_sample_is_named_as_its_dataset_names_it():
    class Records(Model):
        def training_step(self, batch, batch_idx):
            return self.net(batch["x"]).mean()

    rows = [
        {
            "x": x,
            "__key__": f"shard0/{n:03}",
            "user_id": 900 + n,
            "class_id": 3,
            "label": n,
            "text": f"a cat {n}",
        }
        for n, (x, _) in enumerate(make_data(bad=[27], column=4))
    ]
    data = Subset(Subset(rows, torch.arange(10, 32)), list(range(21, 5, -1)))
    finding = fault(Records(), DataLoader(data, SIZE))
    evidence = finding.evidence
    assert (finding.samples, evidence["element"]) == ([0], [0, 4])
    assert (evidence["dataset_indices"], evidence["underlying_dataset_indices"]) == ([4], [27])
    names = {'batch["__key__"]': ["shard0/027"], 'batch["user_id"]': [927]}
    assert evidence["sample_identifiers"] == names
    assert "Sample    at position 0 in the batch" in str(finding)
    assert "shard0/027" in str(finding)


def test_a_half_model_is_cured_by_wider_weights_too():
    module = Model(flagged(lambda y, f: sharp(y, f) * sharp(y, f) * 300), torch.optim.SGD, lr=1e-5)
    module.net = nn.Sequential(nn.Linear(6, 1))
    finding = fault(module, make_loader(bad=[ROW], value=0), precision="16-true")
    assert "With the whole model in float32, this step's loss" in finding.hint


def fill_the_device():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("when_wider", "is_verified"),
    [(lambda: None, True), (fill_the_device, None), (lambda: refuse(OutOfMemory("no room")), None)],
)
def test_a_wider_step_that_does_not_fit_costs_only_the_fix(when_wider, is_verified):
    def product(y, flag):
        result = sharp(y, flag) * sharp(y, flag) * 300
        if result.dtype is torch.float32:
            when_wider()
        return result

    module = Model(flagged(product), torch.optim.SGD, lr=1e-5)
    module.net = nn.Sequential(nn.Linear(6, 1))
    finding = fault(module, make_loader(bad=[ROW], value=0), precision="16-true")
    assert (finding.cause, source_of(finding).split()[0]) == ("overflow", "result")
    assert finding.evidence.get("fix_verified") is is_verified
