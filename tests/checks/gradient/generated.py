"""Seeded programs: random layers, losses, batch forms, precisions and accumulation.

`Program(seed)` is healthy. `Program(seed, faulty=True)` is the same with one planted fault.
"""

import random
from types import SimpleNamespace

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

CLASSES = 5


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class ChannelsFirst(nn.Sequential):
    def forward(self, x):
        return super().forward(x.mT).mT


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Noise(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)


class DropPath(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) * (torch.rand(len(x), 1, 1) > 0.2)


# Each takes and returns (batch, time, width).
LAYERS = {
    "relu": lambda n: nn.Sequential(nn.Linear(n, n), nn.ReLU()),
    "gelu": lambda n: Residual(nn.LayerNorm(n), nn.Linear(n, n), nn.GELU()),
    "tanh": lambda n: nn.Sequential(nn.Linear(n, n), nn.Tanh()),
    "dropout": lambda n: nn.Dropout(0.2),
    "noise": lambda n: Noise(),
    "drop path": lambda n: DropPath(n, n),
    "convolution": lambda n: ChannelsFirst(nn.Conv1d(n, n, 3, padding=1), nn.GroupNorm(2, n)),
    "batch norm": lambda n: ChannelsFirst(nn.BatchNorm1d(n), nn.SiLU()),
    "recurrent": lambda n: Recurrent(n, n, batch_first=True),
    "attention": lambda n: nn.TransformerEncoderLayer(n, 2, 2 * n, batch_first=True),
}

# Each takes (batch, time, classes) and the labels, and returns a loss for each sample.
BY_SAMPLE = {
    "cross entropy": lambda z, y: F.cross_entropy(z.mT, y, reduction="none").mean(1),
    "squares": lambda z, y: (z - F.one_hot(y, CLASSES)).square().mean((1, 2)),
    "pooled": lambda z, y: F.cross_entropy(z.mean(1), y[:, 0], reduction="none"),
    "focal": lambda z, y: (
        (1 - (p := z.softmax(2).gather(2, y[..., None]))).square() * -p.log()
    ).mean((1, 2)),
    "huber": lambda z, y: F.huber_loss(z[..., 0], y.to(z.dtype), reduction="none").sum(1),
    "cosine": lambda z, y: 1 - F.cosine_similarity(z, F.one_hot(y, CLASSES).to(z), dim=2).mean(1),
}


def dice(z, y, smooth=1.0):
    p, t = z.softmax(2), F.one_hot(y, CLASSES)
    return 1 - ((2 * (p * t).sum((0, 1)) + smooth) / ((p + t).sum((0, 1)) + smooth)).mean()


def tversky(z, y):
    p, t = z[..., 0].sigmoid(), (y == 0).to(z.dtype)
    hits = (p * t).sum()
    return 1 - (hits + 1) / (hits + 0.3 * (p * (1 - t)).sum() + 0.7 * ((1 - p) * t).sum() + 1)


def contrastive(z, y):
    first, last = F.normalize(z[:, 0]), F.normalize(z[:, -1])
    return F.cross_entropy(first @ last.T / 0.3, torch.arange(len(z)))


def resampled(z, y):
    rows = torch.randint(z.shape[:2].numel(), (24,))
    return F.cross_entropy(z.flatten(0, 1)[rows], y.flatten()[rows])


def mixup(z, y):
    order = torch.randperm(len(z))
    return F.cross_entropy((0.7 * z + 0.3 * z[order]).mT, y[order])


def stratified(z, y):
    times = (torch.rand(()) + torch.arange(len(z)) / len(z)) % 1
    return F.cross_entropy((z * (0.5 + times[:, None, None])).mT, y)


# Further terms for healthy programs. They would hide a fault, as they hide one from users.
OF_THE_BATCH = {
    "dice": dice,
    "tversky": tversky,
    "root mean square": lambda z, y: (z[..., 1] - y).square().mean().sqrt(),
    "contrastive": contrastive,
    "resampled": resampled,
    "mixup": mixup,
    "stratified": stratified,
}

FORMS = {
    "tuple": (lambda x, y: (x, y), lambda b: b),
    "dict": (lambda x, y: {"x": x, "y": y, "names": ["a"] * len(x)}, lambda b: (b["x"], b["y"])),
    "object": (lambda x, y: SimpleNamespace(x=x, y=y), lambda b: (b.x, b.y)),
    "nested": (lambda x, y: [{"x": x}, (y,)], lambda b: (b[0]["x"], b[1][0])),
    "time first": (
        lambda x, y: (x.transpose(0, 1), y.T),
        lambda b: (b[0].transpose(0, 1), b[1].T),
    ),
}

FAULTS = {
    "summed": "sum_reduction",
    "summed term": "sum_reduction",
    "divided twice": "wrong_scale",
    "first half only": "wrong_scale",
    "softmax over the batch": "sample_mixing",
    "view for transpose": "sample_mixing",
    "broadcast": "sample_mixing",
    "backward": "wrong_backward",
    "unseeded": "not_repeatable",
    "token mean": "uneven_weighting",
    "divided by the window": "wrong_scale",
    "not divided by the window": "wrong_scale",
}


class ScaledByTheBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / len(gradient)


class Program(L.LightningModule):
    def __init__(self, seed, faulty=False):
        super().__init__()
        pick = random.Random(seed)
        torch.manual_seed(seed)
        self.layers = pick.choices(list(LAYERS), k=pick.randint(1, 4))
        self.loss, self.form = pick.choice(list(BY_SAMPLE)), pick.choice(list(FORMS))
        self.precision = pick.choice(["32-true"] * 3 + ["64-true", "bf16-mixed"])
        self.size, self.length = pick.choice([4, 6, 8, 12, 16]), pick.choice([3, 5, 7])
        self.window, is_manual = pick.choice([1, 1, 2, 3]), pick.random() < 0.2
        width, extra = pick.choice([10, 14, 20]), pick.choice([None] * 7 + list(OF_THE_BATCH))
        self.fault = pick.choice(list(FAULTS)) if faulty else None
        self.extra = None if faulty else extra
        if self.fault in ("token mean", "divided by the window", "not divided by the window"):
            self.window = max(self.window, 2)
            is_manual = {"token mean": is_manual}.get(self.fault, "not" in self.fault)
        self.automatic_optimization = not is_manual
        self.body = nn.Sequential(nn.Linear(9, width), *(LAYERS[n](width) for n in self.layers))
        self.head = nn.Linear(width, CLASSES)

    def __str__(self):
        names = ("fault", "layers", "loss", "extra", "form", "precision", "size", "window")
        manual = "" if self.automatic_optimization else ", manual"
        return ", ".join(str(getattr(self, name)) for name in names) + manual

    def loss_of(self, x, y, batch_idx):
        fault, hidden = self.fault, self.body(x.to(self.dtype))
        if fault == "softmax over the batch":
            hidden = hidden * hidden.softmax(0)
        elif fault == "view for transpose":
            hidden = hidden.transpose(0, 1).reshape(hidden.shape)
        elif fault == "backward":
            hidden = ScaledByTheBatch.apply(hidden)
        elif fault == "unseeded":
            hidden = hidden + random.SystemRandom().uniform(-3, 3)
        z = self.head(hidden).to(self.dtype)
        each = BY_SAMPLE[self.loss](z, y)
        if fault == "summed":
            return each.sum()
        if fault == "summed term":
            return each.mean() + 0.05 * z.square().sum()
        if fault == "divided twice":
            return each.mean() / len(each)
        if fault == "first half only":
            return each[: self.size // 2].mean()
        if fault == "broadcast":
            return each.mean() + (z[:, 0, :1] - y[:, 0]).square().mean()
        if fault == "token mean":
            kept = torch.arange(self.length) < (self.length if batch_idx % 2 else 1)
            return F.cross_entropy(z.mT, y.where(kept, -100))
        if fault == "divided by the window":
            return each.mean() / self.trainer.accumulate_grad_batches
        return each.mean() + (OF_THE_BATCH[self.extra](z, y) if self.extra else 0)

    def training_step(self, batch, batch_idx):
        loss = self.loss_of(*FORMS[self.form][1](batch), batch_idx)
        if self.automatic_optimization:
            return loss
        is_divided = self.fault != "not divided by the window"
        self.manual_backward(loss / self.window if is_divided else loss)
        if (batch_idx + 1) % self.window == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        rows = 2 * self.window * self.size
        x, y = torch.randn(rows, self.length, 9), torch.randint(CLASSES, (rows, self.length))
        pack = FORMS[self.form][0]
        samples = list(zip(x, y, strict=True))
        return DataLoader(samples, self.size, collate_fn=lambda s: pack(*default_collate(s)))

    @property
    def trainer_options(self):
        accumulation = self.window if self.automatic_optimization else 1
        return {"precision": self.precision, "accumulate_grad_batches": accumulation}
