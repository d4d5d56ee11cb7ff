"""Log directories with chosen contents, written by a real Trainer through the checks' own calls."""

import math
from dataclasses import replace

import lightning as L
import numpy as np
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F

from lightning_guard import Finding, Guard
from lightning_guard.board.heat_map_tiles import UPDATES
from lightning_guard.board.heat_map_writer import LayerHistory
from lightning_guard.findings import store
from lightning_guard.hosts.trainer.host import TrainerHost
from tests.support import quiet_trainer

MARKUP = "<img src=x onerror=\"document.title='ran'\"> **b** </code></pre> [a](b) ``` &amp;"
GB = 10**9


class Staged(L.Callback):
    def __init__(self, write):
        self.write = write

    def setup(self, trainer, pl_module, stage):
        TrainerHost.join(trainer)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.write(TrainerHost.of(trainer).outputs, trainer)


def stage(root, name, write, steps=1):
    """Train in the run directory `name`, calling `write(outputs, trainer)` after every step."""
    logger = TensorBoardLogger(root, name="", version=name)
    quiet_trainer(Staged(write), logger=logger, max_steps=steps, max_epochs=-1).fit(BoringModel())


def finding(outputs, **fields):
    defaults = {"check": "anomaly", "severity": "error", "cause": "domain", "summary": "A NaN."}
    return Finding(run_id=outputs.run_id, **(defaults | fields))


def nothing(outputs, trainer):
    pass


def one_error(outputs, trainer):
    outputs.store(finding(outputs, summary="An old NaN."))
    outputs.record("memory", memory())
    TrainerHost.of(trainer).scalars.add(
        {"guard/clipping/norm_before": 2.0, "guard/clipping/norm_after": 1.0}
    )
    TrainerHost.of(trainer).scalars.send()


def crowded(outputs, trainer):
    """Sixty findings a step, with one time and one cause: more than any loader keeps of a tag."""
    first = finding(outputs, severity="warning")
    for number in range(60):
        outputs.store(replace(first, summary=f"Number {number} of step {trainer.global_step}."))


def other_rank(outputs, trainer):
    outputs.store(finding(outputs, rank=0, severity="note", cause="not_checked"))
    store.append_finding(outputs.log_dir, finding(outputs, rank=1, global_step=7))


def markup(outputs, trainer):
    """Markup in every string that can come from a user."""
    hop = {"module": MARKUP, "op": MARKUP, "file": "<b>.py", "line": 2, "stage": "backward"}
    evidence = {
        "source": {"first_line": 1, "lines": ["    if a < b:", f"        x = {MARKUP}"]},
        "facts": {"<i>Batch</i>": MARKUP + "\x1b[2J"},
        "path": [hop],
        "reached": MARKUP,
        "bundle": MARKUP,
        "table": [{"<u>": MARKUP}],
    }
    outputs.store(
        finding(outputs, summary=MARKUP, hint=MARKUP, samples=[1], evidence=evidence, **hop)
    )
    history = LayerHistory(outputs)
    history.add(0, (f"{MARKUP}.weight",), [1.0])
    history.write()


def large(outputs, trainer, layers=1000, steps=100_000, stride=97):
    """A long run of a deep model, with one spike, one NaN, a dead layer and a late one."""
    names = tuple(f"blocks.{n // 4}.{('qkv', 'out', 'up', 'down')[n % 4]}" for n in range(layers))
    depth, history = np.geomspace(0.002, 0.2, layers), LayerHistory(outputs)
    noise = np.random.default_rng(0).lognormal(0, 0.3, (101, layers))
    for step in sorted({*range(0, steps, stride), 31_337, 77_777, steps - 1}):
        norms = depth * noise[step % 101] * (1 + 9 * math.exp(-step / 9000))
        norms[200:230] = 0
        norms[613] = {31_337: 4096.0, 77_777: math.nan}.get(step, norms[613])
        used = layers if step > steps / 2 else layers - 50
        history.add(step, names[:used] if used < layers else names, norms[:used])
    history.write()
    outputs.record("memory", memory())
    rows = [
        {"size": size, "gradient_norm": 1 / size, "error": error, "tolerance": 1e-5}
        for size, error in [(1, None), (2, 0.0), (4, 1e-7), (8, 0.3), (16, math.nan)]
    ]
    outputs.store(finding(outputs, check="gradient", cause="nonfinite", evidence={"table": rows}))


def stack(outputs, trainer):
    """Twelve layers, of which two never move and one moves late, and findings with wide tables."""
    names = (*(f"layers.{n}.linear" for n in range(12)), "net.0", "subnet.0", "net.0.gate")
    gradients, updates = LayerHistory(outputs), LayerHistory(outputs, UPDATES, least_width=16)
    for step in range(0, 320, 16):
        sizes = np.geomspace(1e-4, 1e-2, len(names)) / (1 + step / 100)
        gradients.add(step, names, 100 * sizes)
        sizes[[1, 12]], sizes[3] = 0, sizes[3] * (step > 200)
        if step != 160:
            updates.add(step, names, sizes)
    gradients.write()
    updates.write()
    row = {"gradient_norm": 12345.678, "error": 1.25e-7, "spread": 0.000125, "tolerance": 1.25e-5}
    table = [{"size": size, "first_global_step": 1_234_567, **row} for size in (1, 1024)]
    facts = {"Measurements": "All of them."}
    evidence = {"table": table, "facts": facts}
    outputs.store(finding(outputs, check="gradient", cause="sum_reduction", evidence=evidence))
    fields = {"check": "update", "severity": "warning", "global_step": 200}
    outputs.store(finding(outputs, cause="not_moving", **fields))


class Spiking(L.LightningModule):
    """Has a gradient norm of 1,234 at step 13, between two logging steps, and else of 2.625."""

    def __init__(self, is_manual=False):
        super().__init__()
        self.automatic_optimization = not is_manual
        self.head = torch.nn.Linear(1, 1, bias=False)

    def training_step(self, batch, batch_idx):
        loss = self.head(batch * (1234 if batch_idx == 13 else 2.625)).mean()
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(self.optimizers(), 10, "norm")
        return self.optimizers().step()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(60, 1), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-6)


def guarded(root, name, *callbacks, guard=None, **options):
    """Return a Trainer whose anomaly check and clipping write to the run directory `name`."""
    logger = TensorBoardLogger(root, name="", version=name)
    guard = guard or Guard(gradient=False, memory=False)
    return quiet_trainer(guard, *callbacks, logger=logger, **{"log_every_n_steps": 10} | options)


def memory():
    samples = range(40)
    return {
        "seconds": [30.0 * n for n in samples],
        "steps": [2500 * n for n in samples],
        "phases": ["validation" if n % 10 == 9 else "train" for n in samples],
        "processes": {
            "main": [GB + n * GB // 39 for n in samples],
            "workers": [None if n < 2 else 2 * GB for n in samples],
            "device": [GB // 2 for _ in samples],
        },
        "limit_bytes": 8 * GB,
        "forecast": {"bytes_per_second": 10**6, "seconds_to_limit": 4000, "finishes_first": False},
    }


class Unsteady(L.LightningModule):
    """Its steps are 60 times too long from each of `leaps` until a rollback."""

    def __init__(self, leaps=(), bad_step=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
        self.leaps, self.bad_step = leaps, bad_step

    def loss(self, x):
        return F.mse_loss(self.net(x), x[:, :1] + 0.1 * (99 * x[:, 1:2]).sin())

    def training_step(self, batch, batch_idx):
        due = sum(self.global_step >= step for step in self.leaps)
        leap = 60 if due > self.trainer.callbacks[0].anomaly.rollbacks else 1
        loss = self.loss(batch * math.nan if self.global_step == self.bad_step else batch)
        return loss.detach() + leap * (loss - loss.detach())

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(640, 8), 16)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(32, 8), 32)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.02)
