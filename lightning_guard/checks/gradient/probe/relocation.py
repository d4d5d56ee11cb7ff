"""Point a model at another device, or at another number of processes, for one rerun."""

from contextlib import AbstractContextManager

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_guard.compat.patching import replaced


def swap_in_host_copies(root: nn.Module) -> None:
    """Replace a model's tensors with copies on the CPU. Only a sandbox can undo this."""
    copies: dict[int, Tensor] = {}

    def on_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copy = tensor.detach().cpu()
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
        return copies[id(tensor)]

    for module in root.modules():
        attributes = vars(module)
        for holder in (attributes, attributes["_parameters"], attributes["_buffers"]):
            holder.update({k: on_host(v) for k, v in holder.items() if isinstance(v, Tensor)})
        if "_device" in attributes:  # behind `.device` of a LightningModule or a metric
            attributes["_device"] = torch.device("cpu")


def as_only_process(trainer: Trainer) -> AbstractContextManager[None]:
    """Make `trainer.world_size` read 1."""
    environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
    return replaced(environment, "world_size", lambda: 1)
