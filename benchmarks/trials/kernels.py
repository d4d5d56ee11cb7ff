"""One small model around each kind of kernel that behaves differently on an accelerator."""

from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, Guard
from trials.judging import cannot_run, fit, judge_faulty, judge_healthy, judge_weights
from trials.workers import Outcome, Status, Trial

BATCHES, SIZE, WIDTH, HEADS = 6, 4, 32, 2
LENGTH = 20  # memory-efficient attention pads what is no multiple of 32 with Inf
BAD_BATCH, BAD_SAMPLE = 3, 1


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class RawSquare(torch.autograd.Function):
    """Its kernel writes through a pointer, which no op shows."""

    @staticmethod
    def forward(ctx, x, multiply):
        ctx.save_for_backward(x)
        ctx.multiply = multiply
        multiply(x, x, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.multiply(x, gradient.contiguous(), out := torch.empty_like(x))
        return 2 * out, None


class RawKernel(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.multiply = multiply_in_numpy
        if device == "cuda":
            from trials.triton_product import multiply

            self.multiply = multiply

    def forward(self, x):
        return RawSquare.apply(x.float().contiguous(), self.multiply)


def multiply_in_numpy(left, right, out):
    np.multiply(left.detach().numpy(), right.detach().numpy(), out=out.numpy())


def dense(settings):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Dropout(0.1))


def compiled(settings):
    torch.compiler.reset()  # or the many models would use up the limit on recompilation
    return torch.compile(dense(settings), backend=settings.size.compiler)


BLOCKS = {
    "torch.compile": compiled,
    "SDPA": lambda settings: Attention(),
    "LSTM with dropout": lambda settings: Recurrence(),
    "Triton kernel": lambda settings: RawKernel("cuda"),
    "NumPy in place of Triton": lambda settings: RawKernel("cpu"),
    "fused AdamW": dense,
}
ONLY_ON = {"Triton kernel": "cuda", "NumPy in place of Triton": "cpu"}


def logarithm(features):
    return features.log()


class Regressor(L.LightningModule):
    def __init__(self, block, is_fused, reduction):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, WIDTH), block, nn.Linear(WIDTH, 1))
        self.is_fused, self.reduction = is_fused, reduction

    def training_step(self, batch, batch_idx):
        errors = (self.net(logarithm(batch[0])) - batch[1]).square().mean((1, 2))
        return errors.sum() if self.reduction == "sum" else errors.mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=self.is_fused or None)


def build(row, precision, settings, *, is_spoilt=False, reduction="mean"):
    L.seed_everything(0, verbose=False)
    features = torch.rand(BATCHES * SIZE, LENGTH, 8) + 0.5
    data = TensorDataset(features, features[..., :1].sin())
    if is_spoilt:
        features[BAD_BATCH * SIZE + BAD_SAMPLE, 2, 3] = -1
    module = Regressor(BLOCKS[row](settings), "fused" in row, reduction)
    options = {"max_epochs": 1} | settings.trainer_options(precision)
    return module, {"train_dataloaders": DataLoader(data, SIZE)}, options


def healthy(program):
    return judge_healthy(program, passes=["verified"])


def summed_loss(program):
    return judge_faulty(partial(program, reduction="sum"), ["sum_reduction"], None)


def skipped_nan(program):
    """The NaN must be traced through the kernel to its line and sample, and spoil no weight."""
    run = fit(partial(program, is_spoilt=True), Guard(anomaly=AnomalyLocator(on_finding="skip")))
    if run.error and (plain := fit(program)).error:
        return cannot_run(plain)
    if problem := run.degraded or run.error:
        return Outcome(Status.FAILED, problem)
    found = [(f.cause, f.line, f.batch_idx, f.samples) for f in run.alarms]
    if found != [("domain", logarithm.__code__.co_firstlineno + 1, BAD_BATCH, [BAD_SAMPLE])]:
        return Outcome(Status.FAILED, f"got {found}")
    return judge_weights(run)


def trials(settings):
    rows = [row for row in BLOCKS if ONLY_ON.get(row, settings.device) == settings.device]
    for row in rows:
        for precision in settings.size.precisions:
            program = partial(build, row, precision, settings)
            for judge in (healthy, summed_loss, skipped_nan):
                yield Trial(row, precision, judge.__name__, partial(judge, program))
