"""Small sparse models, and the dense twins that serve as their reference."""

import lightning as L
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard.hosts.precision.attach import guarded_clipping
from lightning_guard.hosts.trainer.base_callback import BaseCallback
from lightning_guard.hosts.trainer.host import TrainerHost
from tests.support import quiet_trainer


class Layers:
    """Two tables whose gradients share a buffer, and a dense head, for either namespace."""

    def __init__(self, sparse=True, optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Embedding(12, 4, sparse=sparse)
        self.second = nn.Embedding(12, 4, sparse=sparse)
        self.head = nn.Linear(4, 1)
        self.make_optimizer = optimizer

    def loss(self, batch):
        ids, target = batch
        prediction = self.head(self.first(ids) + self.second(ids))
        return (prediction.squeeze(1).float() - target.float()).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self)
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Model(Layers, L.LightningModule):
    pass


class Manual(Model):
    """Runs `step(module, batch)` under manual optimization."""

    def __init__(self, step, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.step = step

    def training_step(self, batch, batch_idx):
        self.step(self, batch)


class Attach(BaseCallback):
    """What `Guard` does with `guarded_clipping`."""

    def _enter(self, scope, trainer, stage):
        TrainerHost.join(trainer)
        if stage == "fit":
            scope.enter_context(guarded_clipping(trainer))


class Recorder(Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.steps = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            self.steps.setdefault(step, {})[tag.removeprefix("guard/clipping/")] = value


def loader(batches=4):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(0, 5, (8 * batches,), generator=generator)
    return DataLoader(TensorDataset(ids, 3 * torch.randn(len(ids), generator=generator)), 8)


def fit(module, *callbacks, batches=4, **options):
    trainer = quiet_trainer(*callbacks, **options)
    trainer.fit(module, loader(batches))
    return trainer


def weights(trainer):
    return trainer.lightning_module.state_dict()
