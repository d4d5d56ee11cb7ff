"""Every way to write a step, a batch or an optimizer gets a finding."""

import math
from collections import UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_guard import AnomalyLocator, GuardError, replay
from lightning_guard.engine.state.writes import Writes
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    fault,
    is_finite,
    log_loss,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.support import quiet_trainer

ROW = 2 * SIZE + 1
Pair = namedtuple("Pair", "depth target")


@dataclass
class Fields:
    depth: torch.Tensor
    target: torch.Tensor


class Custom:
    def __init__(self, depth, target):
        self.depth, self.target = depth, target


FORMS = [
    (lambda x, y: x, lambda b: (b, b[:, 1:2]), "batch"),
    (lambda x, y: (x, y), lambda b: b, "batch[0]"),
    (Pair, lambda b: (b.depth, b.target), "batch.depth"),
    (Fields, lambda b: (b.depth, b.target), "batch.depth"),
    (Custom, lambda b: (b.depth, b.target), "batch.depth"),
    (lambda x, y: UserDict(depth=x, y=y), lambda b: (b["depth"], b["y"]), 'batch["depth"]'),
    (lambda x, y: {"depth": x, "y": y}, lambda b: (b.pop("depth"), b.pop("y")), 'batch["depth"]'),
    (
        lambda x, y: {"rows": list(x.clone()), "y": y, "names": list("abcd")},
        lambda b: (torch.stack(b["rows"]), b["y"]),
        'batch["rows"][1]',
    ),
]


@pytest.mark.parametrize(("pack", "unpack", "place"), FORMS)
def test_bad_input_is_named_and_replayed_in_any_batch_form(pack, unpack, place):
    class Unpacking(Model):
        def training_step(self, batch):
            return {"loss": plain_loss(self, *unpack(batch)), "note": "text"}

    loader = make_loader(bad=[ROW], collate_fn=lambda rows: pack(*default_collate(rows)))
    finding = fault(Unpacking(), loader)
    assert (finding.cause, finding.evidence["place"], finding.samples) == ("bad_input", place, [1])
    assert replay(finding.evidence["bundle"], Unpacking()).samples == [1]


@pytest.mark.parametrize("position", range(3))
def test_the_guilty_batch_of_an_accumulation_window(position):
    loader = make_loader(bad=[(3 + position) * SIZE], value=0)
    finding = fault(Model(root_loss), loader, accumulate_grad_batches=3)
    assert (finding.batch_idx, finding.global_step, finding.op) == (3 + position, 1, "sqrt")


def test_lbfgs_is_rerun_at_the_weights_of_the_failing_evaluation():
    def loss(module, features, targets):
        return (module.level.log() + torch.rand(())) * 5

    module = Model(loss, torch.optim.LBFGS, lr=0.6)
    module.level = nn.Parameter(torch.tensor(1.0))
    finding = fault(module, make_loader())
    assert (finding.cause, finding.op, finding.batch_idx) == ("domain", "log", 0)


def test_value_clipping_in_a_manual_step_hides_no_inf():
    def loss(module, features, targets):
        return (module.net[0].bias[0] - module.net[0].bias[0].detach() + features.min()).sqrt()

    module = TwoOptimizers(loss)
    quiet_trainer(locator := AnomalyLocator()).fit(module, make_loader(bad=[ROW], value=0))
    [finding] = locator.findings
    assert (finding.severity, finding.cause, finding.batch_idx) == (
        "warning",
        "singular_gradient",
        2,
    )
    assert is_finite(module)


def test_manual_rerun_uses_the_weights_and_the_step_count_of_its_time():
    class Dependent(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.before = self.net[3].bias.detach().clone()
            super().training_step(batch, batch_idx)

    def loss(module, features, targets):
        has_moved = (module.net[3].bias != module.before).any() and module.global_step == 5
        count = 0.0 if has_moved else 1.0
        return count * plain_loss(module, features, targets) / count

    finding = fault(Dependent(loss), make_loader())
    assert (finding.cause, finding.batch_idx) == ("division_by_zero", 2)
    assert replay(finding.evidence["bundle"], Dependent(loss)).cause == "division_by_zero"


def test_sparse_gradients():
    def loss(module, features, targets):
        rows = module.table(torch.tensor([1, 1, 2, 3]))
        return (rows.square().sum(dim=1) * features[:, 0]).sqrt().mean()

    module = Model(loss, torch.optim.SGD)
    module.table = nn.Embedding(10, 3, sparse=True)
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.samples) == ("singular_gradient", [1])
    assert "table.weight" in finding.summary


def test_dataloader_iter_gets_what_is_known():
    class Drawing(Model):
        def training_step(self, dataloader_iter):
            batch, _, _ = next(dataloader_iter)
            return plain_loss(self, *batch)

    module = Drawing()
    with pytest.warns(UserWarning, match="dataloader_iter"):
        finding = fault(module, make_loader(bad=[ROW]))
    assert (finding.cause, finding.stage, finding.batch_idx) == ("unknown", "forward", 2)
    assert "dataloader_iter" in finding.summary
    assert "batch[0]" in finding.evidence["facts"]["Batch"]
    assert is_finite(module)


def test_a_step_that_draws_from_an_iterator_is_not_rerun():
    module = Model(lambda module, x, y: log_loss(module, x, y) * next(module.weights))
    module.weights = iter(range(1, 100))
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert finding.cause == "unknown"
    assert "`weights`" in finding.summary
    assert next(module.weights) == 4


@pytest.mark.parametrize(
    ("options", "reason"), [({"rerun": False}, "rerun=False"), ({"max_snapshot_mb": 0}, "max_snap")]
)
def test_the_finding_says_why_there_was_no_rerun(options, reason):
    finding = fault(Model(root_loss), make_loader(bad=[ROW], value=0), AnomalyLocator(**options))
    assert (finding.cause, finding.stage) == ("unknown", "backward")
    assert reason in finding.summary


def test_weights_over_the_snapshot_budget():
    locator = AnomalyLocator(max_snapshot_mb=0.00013)
    finding = fault(TwoOptimizers(), make_loader(bad=[ROW], value=0), locator)
    assert "weights from before its update exceed" in finding.summary


def test_the_rerun_sees_counters_and_generators_as_they_were_and_leaves_no_trace():
    def loss(module, features, targets):
        module.calls += 1
        module.history.append(float(torch.rand((), generator=module.noise)))
        is_due = module.calls == 3 and module.history[-1] == expected[2]
        return plain_loss(module, features, targets) / (0.0 if is_due else 1.0)

    generator = torch.Generator().manual_seed(5)
    expected = [float(torch.rand((), generator=generator)) for _ in range(3)]
    module = Model(loss)
    module.calls, module.history, module.noise = 0, [], torch.Generator().manual_seed(5)
    assert fault(module, make_loader()).cause == "division_by_zero"
    assert (module.calls, module.history) == (3, expected)
    assert module.noise.get_state().equal(generator.get_state())


@pytest.mark.parametrize("edit", [lambda b: b.sub_(1), lambda b: b.data.sub_(1)])
def test_a_large_buffer_is_rewound(edit):
    def loss(module, features, targets):
        edit(module.countdown)
        return plain_loss(module, features, targets) / module.countdown[0]

    module = Model(loss)
    module.register_buffer("countdown", torch.full((100_000,), 6.0))
    assert fault(module, make_loader()).cause == "division_by_zero"
    assert module.countdown[0] == 1


def test_lazy_modules():
    module = Model(log_loss)
    module.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    assert fault(module, make_loader(bad=[ROW], value=0)).cause == "domain"


def test_deliberate_infinities_in_parameters_and_buffers():
    def loss(module, features, targets):
        module.best = torch.tensor(math.inf) if module.best < 9 else torch.tensor(1.0)
        return (module.net(features) * features + module.forbidden).logsumexp(dim=1).mean()

    module = Model(loss)
    module.forbidden = nn.Parameter(torch.tensor([0, 0, 0, 0, 0, -math.inf]))
    module.register_buffer("best", torch.tensor(1.0))
    locator = AnomalyLocator()
    trainer = quiet_trainer(locator, enable_checkpointing=True)
    trainer.fit(module, make_loader())
    assert locator.findings == []
    assert trainer.checkpoint_callback.best_model_path


def test_other_namespace():
    import pytorch_lightning as pl

    class Legacy(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(6, 1)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := log_loss(self, *batch))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pl.Trainer(callbacks=AnomalyLocator(), accelerator="cpu", enable_progress_bar=False)
    with pytest.raises(GuardError) as caught:
        trainer.fit(Legacy(), DataLoader(make_loader(bad=[ROW], value=0).dataset, SIZE))
    assert replay(caught.value.finding.evidence["bundle"], Legacy()).op == "log"


def test_what_the_step_writes_deep_inside_is_learnt_and_the_rest_is_not_copied(monkeypatch):
    def loss(module, features, targets):
        module.tables[3][4].append(None)
        return plain_loss(module, features, targets) / (7 - len(module.tables[3][4]))

    def counting(self, *, learn):
        parts, tensors = capture(self, learn=learn)
        copied.append(len(parts))
        return parts, tensors

    capture = Writes.capture
    monkeypatch.setattr(Writes, "capture", counting)
    module, locator, copied = Model(loss), AnomalyLocator(), []
    module.tables = {row: {column: [] for column in range(30)} for row in range(30)}
    with pytest.raises(GuardError) as caught:
        quiet_trainer(locator).fit(module, make_loader())
    assert (caught.value.finding.cause, caught.value.finding.batch_idx) == ("division_by_zero", 6)
    assert "Inexact" not in caught.value.finding.evidence["facts"]
    assert copied[0] > 900 > 20 > copied[-1]


CALLS = 0


def test_a_rerun_that_was_not_exact_says_so():
    def loss(module, features, targets):
        global CALLS
        CALLS += 1
        return plain_loss(module, features, targets) / (3 - CALLS)

    finding = fault(Model(loss), make_loader())
    assert (finding.cause, CALLS) == ("not_reproducible", 3)
    assert "exact" not in finding.summary
    assert "began with CALLS as the step had left it" in finding.evidence["facts"]["Inexact"]


def test_a_step_with_outside_effects_is_rerun_for_a_nan_but_not_for_a_spike():
    def loss(module, features, targets):
        with open("steps.txt", "a") as file:
            print(module.global_step, file=file)
        return plain_loss(module, features.log(), targets * (1 + 1e3 * (module.global_step == 60)))

    locator = AnomalyLocator(on_finding="skip")
    with pytest.warns(UserWarning, match="anomaly/"):
        quiet_trainer(locator).fit(Model(loss), make_loader(64, bad=[62 * SIZE], value=-1))
    spike, nan = locator.findings
    assert "writes to steps.txt" in spike.evidence["facts"]["No rerun"]
    assert (Path("steps.txt").read_text().split().count("60"), nan.op) == (1, "log")
