"""Test whether a loss uses the Trainer's count of labels in the way that the Trainer assumes."""

import copy
import math
from contextlib import nullcontext
from typing import Any

import torch

from lightning_guard.checks.gradient.verdict import GradientVerdict
from lightning_guard.compat.patching import Method
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.hosts.transformers.loss import COUNT, alone, devices_counted, unlogged

_ALIKE = 0.01


def examine_scale(
    trainer: Any, sandbox: Sandbox, compute_loss: Method, batch: Any, count: Any
) -> tuple[bool, GradientVerdict | None]:
    """Return whether the loss is divided by the count, and a fault that follows from that."""

    def loss_with(count: Any, context: Any = None) -> float:
        with sandbox.attempt(), torch.no_grad(), unlogged(trainer), context or nullcontext():
            return float(compute_loss(copy.copy(batch), **{COUNT: count}).mean())

    loss, devices = loss_with(count), devices_counted(trainer)
    batches = trainer.args.gradient_accumulation_steps
    if not loss or not math.isclose(loss, loss_with(2 * count), rel_tol=_ALIKE):
        is_twice = batches > 1 and getattr(trainer, "loss_is_scaled_for_ga", None) is False
        return True, _divided_twice(batches) if is_twice and loss and math.isfinite(loss) else None
    if devices > 1 and math.isclose(
        loss, devices * loss_with(count, alone(trainer)), rel_tol=_ALIKE
    ):
        return False, _multiplied(devices)
    return False, None


def _divided_twice(batches: int) -> GradientVerdict:
    return GradientVerdict(
        "wrong_scale",
        f"The loss is divided by the count of labels in all {batches} batches of an update, and "
        f"the Trainer divides it by {batches} again.",
        "Leave `loss_is_scaled_for_ga` unset.",
        "divided_twice",
    )


def _multiplied(devices: int) -> GradientVerdict:
    return GradientVerdict(
        "wrong_scale",
        "The loss is a mean that ignores `num_items_in_batch`, but the Trainer multiplies it by "
        f"the number of devices, so the loss and the gradient are {devices} times too large.",
        "Set `average_tokens_across_devices=False`, or add up the losses and divide the sum by "
        "`num_items_in_batch`.",
        "multiplied_by_devices",
    )
