"""A CNN that trains at batch size 4, is noisy at 8, and reaches 1e35 or NaN at 16.

    python examples/batch_size_four.py

Is the optimizer at fault, the data, a dtype or the device? The convolution below imitates a faulty
kernel: above four samples, its weight gradient picks up memory that nobody cleared.
"""

import tempfile
import time

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, verify_gradients

LEFTOVERS = torch.randn(1009, generator=torch.Generator().manual_seed(0))


def uncleared_memory(like, batch_size):
    """Return other values on every call. A larger batch reaches into dirtier memory."""
    size = 0.01 if batch_size <= 8 else 1e35
    offset = time.perf_counter_ns() % len(LEFTOVERS)
    return size * LEFTOVERS.roll(offset)[: like.numel()].view_as(like).to(like.device)


class FaultyKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images, weight):
        ctx.save_for_backward(images, weight)
        return F.conv2d(images, weight)

    @staticmethod
    def backward(ctx, grad):
        images, weight = ctx.saved_tensors
        grad_weight = nn.grad.conv2d_weight(images, weight.shape, grad)
        if len(images) > 4:
            grad_weight += uncleared_memory(grad_weight, len(images))
        return None, grad_weight


class FaultyConv(nn.Conv2d):
    def forward(self, images):
        return FaultyKernel.apply(images, self.weight)


class Classifier(L.LightningModule):
    def __init__(self, convolution):
        super().__init__()
        self.conv = convolution(3, 8, 3, bias=False)
        self.head = nn.Linear(8, 4)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.head(self.conv(images).relu().mean(dim=(2, 3))), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(data, batch_size, check):
    with tempfile.TemporaryDirectory() as root:
        L.Trainer(
            max_steps=2,
            devices=1,
            callbacks=[check],
            default_root_dir=root,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Classifier(FaultyConv), DataLoader(data, batch_size))
    return check.findings[0]


def main():
    L.seed_everything(0, verbose=False)
    data = TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(4, (32,)))

    print("At batch size 4, all is well:", flush=True)
    small = train(data, 4, GradientMeanCheck())

    print("\nStill at 4, but asking about larger batches before committing to one:", flush=True)
    larger = train(data, 4, GradientMeanCheck(batch_sizes=[1, 2, 4, 8, 16]))

    print("\nWith a sound kernel, and no Trainer:")
    fixed = verify_gradients(Classifier(nn.Conv2d), data[:16])
    print(fixed)
    return small, larger, fixed.finding


if __name__ == "__main__":
    main()
