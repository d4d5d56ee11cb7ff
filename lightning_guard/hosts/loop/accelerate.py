"""What Accelerate's `prepare` does to a model, an optimizer and a loader."""

import sys
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from lightning_guard.compat.patching import replaced
from lightning_guard.hosts.imports import is_instance

_LOADERS, _OPTIMIZERS = "accelerate.data_loader", "accelerate.optimizer"
_PLAIN_FORWARD = "_original_forward"
"""Is set on a model whose `forward` has been wrapped in autocast."""


def without_accelerate(loader: Any) -> Any:
    """Return the DataLoader that a prepared one goes through, or else the loader itself."""
    return loader.base_dataloader if is_instance(loader, _LOADERS, "DataLoaderShard") else loader


def batches_read_ahead(loader: Any) -> int:
    """A prepared loader keeps one batch back, so that it knows which one is the last."""
    return int(without_accelerate(loader) is not loader and not loader.end_of_dataloader)


def is_accelerates_last(loader: Any) -> bool:
    """`accumulate` updates after a prepared loader's last batch, however few it has gathered."""
    return is_instance(loader, _LOADERS, "DataLoaderStateMixin") and loader.end_of_dataloader


def accelerates_scaler(optimizer: Any) -> GradScaler | None:
    return optimizer.scaler if is_instance(optimizer, _OPTIMIZERS, "AcceleratedOptimizer") else None


def accelerates_autocast(model: nn.Module) -> torch.dtype | None:
    """Return the dtype in which a prepared model's forward pass runs, if it is mixed."""
    if not any(_PLAIN_FORWARD in vars(each) for each in model.modules()):
        return None
    state = sys.modules["accelerate.state"].AcceleratorState._shared_state
    return torch.float16 if state.get("_mixed_precision") == "fp16" else torch.bfloat16


def without_accelerates_autocast(model: nn.Module) -> AbstractContextManager[Any]:
    stack = ExitStack()
    for each in model.modules():
        if _PLAIN_FORWARD in vars(each):
            stack.enter_context(replaced(each, "forward", vars(each)[_PLAIN_FORWARD]))
    return stack
