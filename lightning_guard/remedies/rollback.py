"""Keep earlier states of a run in the CPU's memory, and go back to one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.tensors import local_part, stored_values
from lightning_guard.engine.batches.tree import leaves, rebuild
from lightning_guard.engine.host import Host
from lightning_guard.engine.state.undo_writes import overwrite
from lightning_guard.engine.tensors.finite import has_nan, is_finite


class _Copy:
    """A tensor of an optimizer's, and the device where it belongs."""

    __slots__ = ("device", "values")

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.device = _on_cpu(tensor), tensor.device


@dataclass
class KeptState:
    """The weights, the buffers, the optimizers and the scaler as they were at one global step.

    Attributes:
        flaws: The tensors that were not finite. A buffer may hold Inf.
    """

    step: int
    tensors: dict[str, Tensor]
    optimizers: list[tuple[dict[Tensor, Any], list[dict[str, Any]]]]
    scaler: dict[str, Any]
    flaws: set[str]

    @classmethod
    def of(cls, host: Host, earlier: "KeptState | None") -> "KeptState":
        """Copy the present state. What is frozen and has not changed is shared with `earlier`."""
        tensors, flaws, buffers = {}, set(), dict(host.module.named_buffers())
        for name, tensor in _tensors_of(host).items():
            copy, old = _on_cpu(local_part(tensor)), earlier and earlier.tensors.get(name)
            may_be_same = not (old is None or tensor.requires_grad) and copy.layout is torch.strided
            tensors[name] = (
                old if may_be_same and isinstance(old, Tensor) and old.equal(copy) else copy
            )
            if not is_finite(copy) and (name not in buffers or has_nan(copy)):
                flaws.add(name)
        optimizers = []
        for optimizer in _optimizers_of(host):
            states = {p: _stowed(state) for p, state in optimizer.state.items()}
            optimizers.append((states, [_stowed(_settings(g)) for g in optimizer.param_groups]))
            copies = (leaf for _, leaf in leaves(list(states.values())) if type(leaf) is _Copy)
            if not all(is_finite(copy.values) for copy in copies):
                flaws.add(type(optimizer).__name__)
        scaler = host.scaler.state_dict() if host.scaler else {}
        return cls(host.global_step, tensors, optimizers, scaler, flaws)

    def restore(self, host: Host) -> None:
        with torch.inference_mode(False):  # a checkpoint's scan may come during validation
            for name, tensor in _tensors_of(host).items():
                if (copy := self.tensors.get(name)) is not None:
                    overwrite([local_part(tensor)], [copy.to(tensor.device)])
            for optimizer, (states, groups) in zip(
                _optimizers_of(host), self.optimizers, strict=False
            ):
                optimizer.state.clear()
                optimizer.state.update({p: _fetched(state) for p, state in states.items()})
                for group, settings in zip(optimizer.param_groups, groups, strict=False):
                    group.update(_fetched(settings))
            if host.scaler and self.scaler:
                host.scaler.load_state_dict(self.scaler)


def state_bytes(host: Host) -> int:
    states = [state for optimizer in _optimizers_of(host) for state in optimizer.state.values()]
    tensors = [*_tensors_of(host).values(), *(leaf for _, leaf in leaves(states))]
    return sum(stored_values(each).nbytes for each in tensors if isinstance(each, Tensor))


def _tensors_of(host: Host) -> dict[str, Tensor]:
    """Return the model's tensors, and those of modules that callbacks hold, such as an average."""
    modules = {"": host.module}
    for owner, each in host.users_objects():
        held = vars(each).items() if owner.startswith("callbacks.") else ()
        modules |= {f"{owner}.{name}": m for name, m in held if isinstance(m, torch.nn.Module)}
    names: dict[Tensor, str] = {}
    for prefix, module in modules.items():
        for name, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
            names.setdefault(tensor, name)
    return {name: each for each, name in names.items() if not torch.nn.parameter.is_lazy(each)}


def _optimizers_of(host: Host) -> list[Optimizer]:
    """Include those that others wrap, as ZeRO's does, and that hold the real state."""
    inner = (each for outer in host.optimizers for each in vars(outer).values())
    return [*host.optimizers, *(each for each in inner if isinstance(each, Optimizer))]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers count their steps here. The rates belong to the schedule, which goes on."""
    return {k: v for k, v in group.items() if k != "params" and "lr" not in k.split("_")}


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _stowed(state: Any) -> Any:
    return rebuild(state, lambda node: _Copy(node) if isinstance(node, Tensor) else node)


def _fetched(state: Any) -> Any:
    return rebuild(state, lambda n: n.values.to(n.device, copy=True) if type(n) is _Copy else n)
