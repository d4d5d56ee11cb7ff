"""Keep earlier states of a run in the CPU's memory, and go back to one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.compat.tensors import copy_on, local_part, stored_values
from lightning_guard.engine.batches.tree import leaves, rebuild
from lightning_guard.engine.host import Host
from lightning_guard.engine.state.undo_writes import overwrite
from lightning_guard.engine.tensors.finite import has_nan, is_finite

Copies = dict[Tensor | str, Tensor]


class _Copy:
    """A tensor of an optimizer's, and the device where it belongs."""

    __slots__ = ("device", "values")

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.device = _on_cpu(tensor), tensor.device


@dataclass
class KeptState:
    """The weights, the buffers, the optimizers and the scaler as they were at one global step.

    Attributes:
        tensors: Copies, by parameter and by the name of a buffer. Pruning renames parameters.
        averages: Likewise for each module that a callback holds. Its counters go on, as epochs do.
        untouched: The names of those modules that have not changed since the first kept state.
        flaws: The tensors that were not finite. A buffer may hold Inf.
    """

    step: int
    tensors: Copies
    averages: dict[str, Copies]
    untouched: set[str]
    optimizers: list[tuple[dict[Tensor, Any], list[dict[str, Any]]]]
    scaler: dict[str, Any]
    flaws: set[str]

    @classmethod
    def of(cls, host: Host, earlier: "KeptState | None") -> "KeptState":
        """Copy the present state. What is frozen and has not changed is shared with `earlier`."""
        tensors = _copies(_tensors_of(host.module), earlier.tensors if earlier else {})
        old = earlier.averages if earlier else {}
        averages = {n: _copies(own, old.get(n, {})) for n, own in _averages_of(host).items()}
        untouched = {
            name
            for name, copies in averages.items()
            if earlier is None or (name in earlier.untouched and _are_equal(copies, old[name]))
        }
        flaws = {
            key if isinstance(key, str) else str(id(key))
            for copies in (tensors, *averages.values())
            for key, copy in copies.items()
            if not is_finite(copy) and (not isinstance(key, str) or has_nan(copy))
        }
        optimizers = []
        for optimizer in _optimizers_of(host):
            states = {p: _stowed(state) for p, state in optimizer.state.items()}
            optimizers.append((states, [_stowed(_settings(g)) for g in optimizer.param_groups]))
            copies = (leaf for _, leaf in leaves(list(states.values())) if type(leaf) is _Copy)
            if not all(is_finite(copy.values) for copy in copies):
                flaws.add(type(optimizer).__name__)
        scaler = host.scaler.state_dict() if host.scaler else {}
        return cls(host.global_step, tensors, averages, untouched, optimizers, scaler, flaws)

    def restore(self, host: Host) -> None:
        # An average that has begun since has nothing to return to but the untrained weights.
        begun = [
            name
            for name, tensors in _averages_of(host).items()
            if name in self.untouched and not _are_equal(_copies(tensors, {}), self.averages[name])
        ]
        with torch.inference_mode(False):  # a checkpoint's scan may come during validation
            _write(_tensors_of(host.module), self.tensors)
            for name, tensors in _averages_of(host).items():
                _write(tensors, {} if name in begun else self.averages.get(name, {}))
            for name, module in _modules_of_callbacks(host).items():
                if name in begun:
                    _begin_again(module, host.module)
            for optimizer, (states, groups) in zip(
                _optimizers_of(host), self.optimizers, strict=False
            ):
                optimizer.state.clear()
                optimizer.state.update({p: _fetched(state) for p, state in states.items()})
                for group, settings in zip(optimizer.param_groups, groups, strict=False):
                    group.update(_fetched(settings))
            if host.scaler and self.scaler:
                host.scaler.load_state_dict(self.scaler)

    def holds(self, module: nn.Module, name: str | None) -> bool:
        """Say whether `restore` would put a parameter or a buffer back."""
        return dict(module.named_parameters()).get(name or "", name) in self.tensors


def state_bytes(host: Host) -> int:
    states = [state for optimizer in _optimizers_of(host) for state in optimizer.state.values()]
    modules = [host.module, *_modules_of_callbacks(host).values()]
    tensors = [
        *(t for each in modules for t in _tensors_of(each).values()),
        *(leaf for _, leaf in leaves(states)),
    ]
    return sum(stored_values(each).nbytes for each in tensors if isinstance(each, Tensor))


def _tensors_of(module: nn.Module) -> Copies:
    tensors: Copies = {parameter: parameter for parameter in module.parameters()}
    tensors.update(module.named_buffers())
    return {key: each for key, each in tensors.items() if not nn.parameter.is_lazy(each)}


def _modules_of_callbacks(host: Host) -> dict[str, nn.Module]:
    """Return the modules that callbacks hold, such as an average of the weights."""
    own = set(host.module.modules())
    return {
        f"{owner}.{name}": member
        for owner, each in host.users_objects()
        for name, member in (vars(each).items() if owner.startswith("callbacks.") else ())
        if isinstance(member, nn.Module) and member not in own
    }


def _averages_of(host: Host) -> dict[str, Copies]:
    return {name: _tensors_of(module) for name, module in _modules_of_callbacks(host).items()}


def _copies(tensors: Copies, earlier: Copies) -> Copies:
    copies = {}
    for key, tensor in tensors.items():
        copy, old = _on_cpu(local_part(tensor)), earlier.get(key)
        may_be_same = not tensor.requires_grad and type(copy) is Tensor and not copy.is_sparse
        copies[key] = old if may_be_same and old is not None and old.equal(copy) else copy
    return copies


def _are_equal(first: Copies, second: Copies) -> bool:
    shared = first.keys() & second.keys()
    return all(stored_values(first[key]).equal(stored_values(second[key])) for key in shared)


def _write(tensors: Copies, copies: Copies) -> None:
    for key in tensors.keys() & copies.keys():
        overwrite([local_part(tensors[key])], [copies[key].to(tensors[key].device)])


def _begin_again(average: nn.Module, model: nn.Module) -> None:
    """Give an average the weights of the model, or of the part of it that it is a copy of."""
    own = list(average.parameters())
    for part in model.modules():
        if [each.shape for each in part.parameters()] == [each.shape for each in own]:
            weights = [p.detach().to(o.device) for p, o in zip(part.parameters(), own, strict=True)]
            return overwrite(list(map(local_part, own)), list(map(local_part, weights)))
    return None


def _optimizers_of(host: Host) -> list[Optimizer]:
    """Include those that others wrap, as ZeRO's does, and that hold the real state."""
    inner = (each for outer in host.optimizers for each in vars(outer).values())
    return [*host.optimizers, *(each for each in inner if isinstance(each, Optimizer))]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Some optimizers count their steps here. The rates belong to the schedule, which goes on."""
    return {k: v for k, v in group.items() if k != "params" and "lr" not in k.split("_")}


def _on_cpu(tensor: Tensor) -> Tensor:
    return copy_on(tensor, "cpu")


def _stowed(state: Any) -> Any:
    return rebuild(state, lambda node: _Copy(node) if isinstance(node, Tensor) else node)


def _fetched(state: Any) -> Any:
    return rebuild(state, lambda n: copy_on(n.values, n.device) if type(n) is _Copy else n)
