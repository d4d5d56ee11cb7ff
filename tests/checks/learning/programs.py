"""Small models whose loss and data a test supplies."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import LearningCheck
from lightning_guard.hosts.trainer.host import TrainerHost
from tests.support import quiet_trainer

quiet = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")
JUDGED = 310
"""Steps that suffice for a verdict on a run that does not learn."""
VOCABULARY = 20


def cross_entropy(model, x, y):
    return F.cross_entropy(model.net(x), y)


def mlp(outputs=3, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(8, 16), activation(), nn.Linear(16, outputs))


class Model(L.LightningModule):
    def __init__(self, loss=cross_entropy, net=mlp, lr=0.01, optimizer=torch.optim.Adam):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.loss, self.lr, self.make_optimizer = net(), loss, lr, optimizer

    def training_step(self, batch, batch_idx):
        return self.loss(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Validated(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(self, *batch))


def points(rows=1024, seed=0):
    features = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return features, features[:, :3].argmax(1)


def unrelated(rows=10_240):
    return points(rows)[0], points(rows, seed=1)[1]


def loader(*tensors, size=32, shuffle=True, **options):
    return DataLoader(TensorDataset(*tensors), size, shuffle=shuffle, **options)


class Reader(nn.Module):
    """Turns tokens into logits, through a `mixer` that works on (sample, position, feature)."""

    def __init__(self, mixer, run):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.mixer, self.run = mixer, run

    def forward(self, tokens):
        return self.head(self.run(self.mixer, self.embed(tokens)))


def recurrent():
    return Reader(nn.GRU(16, 16, batch_first=True), lambda rnn, x: rnn(x)[0])


def attention(diagonal=1):
    """With a diagonal of 2, each position sees one token too many."""

    def run(layer, x):
        return layer(x, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(diagonal))

    return Reader(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), run)


def text(rows=256, length=12):
    steps = torch.randint(1, 3, (rows, length), generator=torch.Generator().manual_seed(0))
    return 1 + (steps.cumsum(1) + torch.arange(rows)[:, None]) % (VOCABULARY - 1)


def padded_text(pad=0):
    tokens = text()
    mask = torch.arange(12) < 4 + torch.arange(len(tokens))[:, None] % 9
    return tokens.where(mask, pad), mask.long()


def next_token(model, tokens, *others):
    return F.cross_entropy(model.net(tokens[:, :-1]).mT, tokens[:, 1:])


def fit(model, train=None, val=None, check=None, **options):
    """Return the check, and what it has told the verdict."""
    check = check or LearningCheck()
    options.setdefault("max_steps", 60)
    trainer = quiet_trainer(check, *options.pop("callbacks", ()), **options)
    trainer.fit(model, loader(*points()) if train is None else train, val)
    return check, trainer.world_size == 1 and TrainerHost.of(trainer).run.coverage("learning")


def kinds(check):
    return [(each.cause, each.evidence.get("reason")) for each in check.findings]


def found(*args, **options):
    return kinds(fit(*args, **options)[0])


def assert_passes(*args, **options):
    check, coverage = fit(*args, **options)
    assert kinds(check) == []
    assert coverage.has_judged, coverage.remark


def assert_unjudged(why, *args, **options):
    check, coverage = fit(*args, **options)
    assert kinds(check) == []
    assert (coverage.cannot_judge, coverage.has_judged) == (True, False)
    assert why in coverage.remark
