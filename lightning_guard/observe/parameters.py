"""The parameters of a run, by name."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_guard.engine.host import Host
from lightning_guard.engine.parameter_set import ParameterSet

_MOST_ITEMS = 256
_REGISTRIES = frozenset(vars(nn.Module()))


class ParameterIndex:
    """Finds all parameters of a run, including those that `named_parameters` misses."""

    def __init__(self, host: Host) -> None:
        self._host, self.module = host, host.module
        self._shards: dict[str, Tensor] | None = None

    def before_first_step(self) -> None:
        """Remember a sharded module's shards, which gathered parameters replace during a step."""
        if self._shards is None and self._host.parallelism.is_sharded:
            self._shards = dict(self.module.named_parameters())

    def of_module(self) -> dict[str, Tensor]:
        """Return the module's parameters, with those that it keeps in plain lists and dicts."""
        named: dict[str, Tensor] = dict(self._shards or self.module.named_parameters())
        if self._containers and not self._shards:
            known = set(map(id, named.values()))
            for place, (owner, attribute) in self._containers.items():
                held = _parameters_in(place, vars(owner).get(attribute))
                named |= {name: each for name, each in held if id(each) not in known}
        return named

    def everything(self) -> dict[str, Tensor]:
        """Return the module's parameters, and any others that the optimizers hold."""
        named = self.of_module()
        known = set(map(id, named.values()))
        for number, optimizer in enumerate(self._host.optimizers):
            for index, group in enumerate(optimizer.param_groups):
                for place, parameter in enumerate(group["params"]):
                    if id(parameter) not in known:
                        known.add(id(parameter))
                        name = f"optimizers[{number}].param_groups[{index}]['params'][{place}]"
                        named[name] = parameter
        return named

    def select(self, names: Collection[str]) -> ParameterSet:
        """Return some of the parameters, for a diagnosis."""
        sizes = {name: p.numel() for name, p in self.everything().items() if not is_lazy(p)}
        return ParameterSet.of(names, sizes)

    @cached_property
    def _containers(self) -> dict[str, tuple[nn.Module, str]]:
        return {
            f"{path}.{attribute}".removeprefix("."): (owner, attribute)
            for path, owner in self.module.named_modules()
            for attribute, value in vars(owner).items()
            if attribute not in _REGISTRIES and next(_parameters_in(attribute, value), None)
        }


def groups_of(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def ids_held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(parameter) for group in groups_of(optimizers) for parameter in group["params"]}


def nearest_weights(root: nn.Module, path: str) -> list[str]:
    """Name the trainable parameters of a module or, if it has none, of the nearest around it."""
    while not (names := list(root.get_submodule(path).named_parameters(path))) and path:
        path = path.rpartition(".")[0]
    return [name for name, parameter in names if parameter.requires_grad]


def _parameters_in(place: str, container: Any) -> Iterator[tuple[str, Tensor]]:
    """Leave out modules in eval mode: a list is a known way to hide a teacher from `train()`."""
    if type(container) in (list, tuple, dict):
        items = container.items() if type(container) is dict else enumerate(container)
        for key, item in islice(items, _MOST_ITEMS):
            if isinstance(item, nn.Parameter):
                yield f"{place}[{key!r}]", item
            elif isinstance(item, nn.Module) and item.training:
                yield from item.named_parameters(f"{place}[{key!r}]")
