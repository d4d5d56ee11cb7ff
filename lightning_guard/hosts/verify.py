"""The gradient check with no Trainer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn

from lightning_guard.checks.gradient.batch_check import IN_PROGRESS, BatchCheck, Settings
from lightning_guard.checks.gradient.verdict import PASSING
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.step import Step
from lightning_guard.findings import terminal
from lightning_guard.findings.finding import Finding
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.step import TrainerStep


@dataclass(frozen=True, repr=False)
class GradientReport:
    """What `verify_gradients` found. It is true if the check passed, and prints as the table."""

    finding: Finding

    @property
    def passed(self) -> bool:
        """Whether the cause is `verified` or `batch_coupled`. `not_checked` is no pass."""
        return self.finding.cause in PASSING

    @property
    def table(self) -> list[dict[str, Any]]:
        """For each batch `size`: `gradient_norm`, `error`, `spread` and `tolerance`."""
        return self.finding.evidence["table"]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return str(self.finding)

    def _repr_html_(self) -> str:
        return self.finding._repr_html_()


@dataclass
class _LossFunction(TrainerStep):
    """Any module, with a `loss_fn(module, batch)` in place of its step."""

    loss_fn: Callable[[Any, Any], Any] = do_nothing
    updates_itself = draws_batches = False

    def _call(self, batch: Any) -> Any:
        return self.loss_fn(self.module, batch)

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward()


def verify_gradients(
    model: nn.Module,
    batch: Any,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    *,
    batch_sizes: Sequence[int] | None = None,
    split_batch: Callable[[Any, list[int]], Any] | None = None,
    cpu_seconds: float = 10.0,
    max_seconds: float | None = None,
) -> GradientReport:
    """Test that a batch's gradient is repeatable, finite and the mean of its parts' gradients.

    The model, its gradients and the random streams are left as they were.

    >>> model, batch = nn.Linear(4, 3), torch.randn(8, 4)
    >>> bool(verify_gradients(model, batch, lambda model, x: model(x).square().mean()))
    True
    >>> verify_gradients(model, batch, lambda model, x: model(x).square().sum()).finding.cause
    'sum_reduction'

    Args:
        model: A LightningModule, or any module if `loss_fn` is given. It runs in its present mode.
        batch: One batch, as the step takes it. It is moved to the model's device.
        loss_fn: Takes the model and a batch, and returns the loss. The default is `training_step`.
        batch_sizes: The sizes to test, instead of 1, 2, 4 and so on up to the batch's own. Larger
            batches repeat the samples.
        split_batch: Takes a batch and a list of positions, which may repeat, and returns a batch
            of those samples. Only unusual batches need it.
        cpu_seconds: How long the comparison of an accelerator with the CPU may take. Zero
            switches the comparison off.
        max_seconds: How long one check may take in all, or `None` for no limit.

    Raises:
        TypeError: `model` is no module, or has no `training_step` and `loss_fn` is missing.
        Exception: Whatever the step raises on the whole batch.
    """
    settings = Settings.checked(batch_sizes, split_batch, cpu_seconds, max_seconds)
    step = _step(model, loss_fn)
    device = next((p.device for p in model.parameters()), torch.device("cpu"))
    if device.type != "cpu":
        batch = move_data_to_device(clone_batch(batch), device)
    check = BatchCheck(step, batch, device, Ranks(), settings)
    try:
        with terminal.progress(IN_PROGRESS):
            verdict = check.verdict()
    except HandlerRaised as carrier:
        raise carrier.error from None
    if check.step_error is not None:
        raise check.step_error
    if verdict.how_to_check:
        verdict.hint = f"Try again {verdict.how_to_check}."
    return GradientReport(verdict.to_finding("gradient"))


def _step(model: Any, loss_fn: Callable[[Any, Any], Any] | None) -> Step:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module; got {type(model).__name__}.")
    is_criterion = type(loss_fn).__module__.startswith("torch.nn") or (
        getattr(loss_fn, "__module__", None) == "torch.nn.functional"
    )
    if callable(loss_fn) and not is_criterion:
        return _LossFunction(model, loss_fn=loss_fn)  # type: ignore[arg-type]
    if loss_fn is None and isinstance(model, lightning_classes("LightningModule")):
        return TrainerStep.of_training(model, 0)  # type: ignore[arg-type]
    raise TypeError(
        "`loss_fn` must take the model and a batch, as in "
        f"`lambda model, batch: F.mse_loss(model(batch[0]), batch[1])`; got {loss_fn!r}."
    )
