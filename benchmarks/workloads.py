"""The models that the benchmarks train."""

import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn


def mlp(width=256):
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    )


def cnn():
    layers, channels = [], 3
    for width in (32, 64, 128):
        for _ in range(2):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10))


def transformer(width=128, depth=4):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(32 * width, 10))


def embedding(rows):
    return nn.Sequential(nn.Embedding(rows, 64, sparse=True), nn.Flatten(), nn.Linear(4096, 10))


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=1e-3)


class Workload(NamedTuple):
    net: Callable[[], nn.Module]
    inputs: Callable[[], torch.Tensor]
    steps_per_turn: int = 1
    optimizer: Callable = adamw

    def batches(self, count):
        inputs = (self.inputs() for _ in range(count))
        return [(x, torch.randint(10, x.shape[:1])) for x in inputs]


def lookups(rows):
    return Workload(lambda: embedding(rows), lambda: torch.randint(rows, (256, 64)), 4, sgd)


WORKLOADS = {
    "mlp": Workload(mlp, lambda: torch.randn(64, 64), 20),
    "cnn": Workload(cnn, lambda: torch.randn(32, 3, 32, 32)),
    "transformer": Workload(transformer, lambda: torch.randn(16, 32, 128)),
    "many_tensors": Workload(lambda: transformer(40, 40), lambda: torch.randn(16, 32, 40)),
    "sparse_20k": lookups(20_000),
    "sparse_2m": lookups(2_000_000),
}
# Large enough to keep an accelerator busy; on the others it waits for Python.
ACCELERATOR_WORKLOADS = {
    "wide": Workload(lambda: transformer(1024, 8), lambda: torch.randn(64, 32, 1024)),
}


class Classifier(L.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.net = workload.net()
        self.make_optimizer = workload.optimizer

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def bare_trainer(root, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1}
    return L.Trainer(default_root_dir=root, **(defaults | quiet | options))


def be_quiet():
    """Use one thread, and keep Lightning's remarks out of the tables."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
