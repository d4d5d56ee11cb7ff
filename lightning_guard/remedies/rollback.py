"""Keep earlier states of a run in the CPU's memory, and go back to one."""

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
"""By parameter and by the name of a buffer, since pruning renames parameters."""


class _Copy:
    """A tensor of an optimizer's, and the device where it belongs."""

    __slots__ = ("device", "values")

    def __init__(self, tensor: Tensor) -> None:
        self.values, self.device = copy_on(tensor, "cpu"), tensor.device


class KeptState:
    """The weights, the buffers, the optimizers and the scaler as they were at one global step.

    So are the modules that callbacks hold, such as an average of the weights, apart from their
    counters, which go on as epochs do.

    Args:
        earlier: The latest kept state. What is frozen and has not changed is shared with it.

    Attributes:
        flaws: The tensors that were not finite. A buffer may hold Inf.
    """

    def __init__(self, host: Host, earlier: "KeptState | None") -> None:
        self.step, self._scaler = host.global_step, host.scaler.state_dict() if host.scaler else {}
        self._tensors: Copies = _copies(host.module, earlier._tensors if earlier else {})
        self._averages: dict[str, Copies] = {}
        self._untouched: set[str] = set()  # the averages that are as in the first kept state
        for name, module in _modules_of_callbacks(host).items():
            old = earlier._averages.get(name, {}) if earlier else {}
            self._averages[name] = copies = _copies(module, old)
            if earlier is None or (name in earlier._untouched and _are_equal(copies, old)):
                self._untouched.add(name)
        self.flaws = {
            key if isinstance(key, str) else str(id(key))
            for copies in (self._tensors, *self._averages.values())
            for key, copy in copies.items()
            if not is_finite(copy) and (not isinstance(key, str) or has_nan(copy))
        }
        self._optimizers = []
        for optimizer in _optimizers_of(host):
            states = {p: _stowed(state) for p, state in optimizer.state.items()}
            groups = [_stowed(_settings(group)) for group in optimizer.param_groups]
            self._optimizers.append((states, groups))
            stowed = (leaf for _, leaf in leaves(list(states.values())) if type(leaf) is _Copy)
            if not all(is_finite(copy.values) for copy in stowed):
                self.flaws.add(type(optimizer).__name__)

    @torch.inference_mode(False)  # a checkpoint's scan may come during validation
    def restore(self, host: Host) -> None:
        _write(host.module, self._tensors)
        for name, average in _modules_of_callbacks(host).items():
            copies = self._averages.get(name, {})
            # An average that has begun since has nothing to return to but the untrained weights.
            if name in self._untouched and not _are_equal(_copies(average, {}), copies):
                _begin_again(average, host.module)
            else:
                _write(average, copies)
        optimizers = _optimizers_of(host)
        for optimizer, (states, groups) in zip(optimizers, self._optimizers, strict=False):
            optimizer.state.clear()
            optimizer.state.update({p: _fetched(state) for p, state in states.items()})
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                group.update(_fetched(settings))
        if host.scaler and self._scaler:
            host.scaler.load_state_dict(self._scaler)

    def holds(self, module: nn.Module, name: str | None) -> bool:
        """Say whether `restore` would put a parameter or a buffer back."""
        return dict(module.named_parameters()).get(name or "", name) in self._tensors


def state_bytes(host: Host) -> int:
    states = [state for optimizer in _optimizers_of(host) for state in optimizer.state.values()]
    modules = [host.module, *_modules_of_callbacks(host).values()]
    tensors = [tensor for each in modules for tensor in _tensors_of(each).values()]
    tensors += [leaf for _, leaf in leaves(states)]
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


def _copies(module: nn.Module, earlier: Copies) -> Copies:
    copies = {}
    for key, tensor in _tensors_of(module).items():
        copy, old = copy_on(local_part(tensor), "cpu"), earlier.get(key)
        may_be_same = not tensor.requires_grad and type(copy) is Tensor and not copy.is_sparse
        copies[key] = old if may_be_same and old is not None and old.equal(copy) else copy
    return copies


def _are_equal(first: Copies, second: Copies) -> bool:
    shared = first.keys() & second.keys()
    return all(stored_values(first[key]).equal(stored_values(second[key])) for key in shared)


def _write(module: nn.Module, copies: Copies) -> None:
    tensors = _tensors_of(module)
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
    """Return the optimizers and those that they wrap, as ZeRO's does, which hold the state."""
    inner = (each for outer in host.optimizers for each in vars(outer).values())
    return [*host.optimizers, *(each for each in inner if isinstance(each, Optimizer))]


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's entries, which may count steps, without the rates: those move on."""
    return {k: v for k, v in group.items() if k != "params" and "lr" not in k.split("_")}


def _stowed(state: Any) -> Any:
    return rebuild(state, lambda node: _Copy(node) if isinstance(node, Tensor) else node)


def _fetched(state: Any) -> Any:
    return rebuild(state, lambda n: copy_on(n.values, n.device) if type(n) is _Copy else n)
