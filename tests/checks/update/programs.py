"""One small model whose step and optimizers a test supplies."""

import linecache
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import UpdateCheck
from tests.support import assert_identical, in_rerun, quiet_trainer, run_state

quiet = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")
BODY = ["body.0.weight", "body.0.bias"]
SIDE = ["side.weight", "side.bias"]
STEPS = 56
SHORT = 12
"""Steps that suffice for a verdict at the end of the run."""


def plain_loss(model, x, y):
    return F.cross_entropy(model.head(model.body(x)), y)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


class Model(L.LightningModule):
    """`body` and `head` make the prediction. Only some losses use `side`."""

    def __init__(self, loss=plain_loss, optimizer=adam, manual=False, **modules):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.head, self.side = nn.Linear(16, 3), nn.Linear(16, 3)
        for name, make in modules.items():
            setattr(self, name, make())
        self.loss, self.make_optimizer = loss, optimizer
        self.automatic_optimization = not manual

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(self, *batch))

    test_step = validation_step


def make_loader(rows=160, **options):
    features = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), 8, **options)


def half(**options):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))]}


def scheduled(make, interval="step", optimizer=adam):
    def configure(model):
        own = optimizer(model)
        return [own], [{"scheduler": make(own), "interval": interval}]

    return configure


def by_factor(factor, interval="step", optimizer=adam):
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=factor)
    return scheduled(schedule, interval, optimizer)


def fit(model, *callbacks, loader=None, **options):
    options = options if "max_epochs" in options else {"max_steps": STEPS} | options
    trainer = quiet_trainer(*callbacks, **options)
    validation = make_loader(16) if isinstance(model, Validated) else None
    trainer.fit(model, make_loader() if loader is None else loader, validation)
    return trainer


def findings(model, *callbacks, **options):
    fit(model, check := UpdateCheck(), *callbacks, **options)
    return check.findings


def only_finding(model, *callbacks, **options):
    [finding] = findings(model, *callbacks, **options)
    assert len(str(finding).splitlines()) <= 25
    return finding


def kind_of(finding):
    return finding.cause, finding.evidence["reason"]


def code_at(finding):
    return linecache.getline(finding.file, finding.line)


def assert_passes(make_model, make_options=dict):
    """The run gets no finding, is not rerun, and ends exactly as it does unwatched."""
    states = []
    for checks in [UpdateCheck()], []:
        L.seed_everything(0, verbose=False)
        model, options = make_model(), make_options()
        step = model.training_step
        model.training_step = lambda batch, batch_idx, step=step: (
            (in_rerun() and pytest.fail("a healthy step was rerun")) or step(batch, batch_idx)
        )
        states.append(run_state(fit(model, *checks, *options.pop("callbacks", ()), **options)))
        assert [str(finding) for check in checks for finding in check.findings] == []
    assert_identical(*states)
