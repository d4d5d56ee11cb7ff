"""Recognise parts of a model that are meant not to train."""

from collections.abc import Collection, Iterable, Iterator

from torch import nn

from lightning_guard.engine.host import Host
from lightning_guard.observe.elements import PendingCopy, request_elements, trainable_parameters


class FrozenParts:
    """A part is frozen on purpose if it is held in eval mode, or is a copy of one that trains."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._first: PendingCopy | None = None

    def sample_first_weights(self) -> PendingCopy:
        """Call this before the first update, when lazy parameters and copied networks exist."""
        if self._first is None:
            self._first = request_elements(self._host, trainable_parameters(self._host.module))
        return self._first

    def undeclared(self, names: Collection[str]) -> list[str]:
        """Of some parameters that do not train, return those that are not frozen on purpose."""
        root, idle = self._host.module, set(names)
        modules = dict(root.named_modules())
        active = (n for n, p in root.named_parameters() if p.requires_grad and n not in idle)
        learning = {path for name in active for path in _paths_above(name)}
        has_modes = self._has_modes(learning)
        parts = {path for name in idle for path in _paths_above(name) if path in modules} - learning
        declared = {
            path
            for path in parts
            if (has_modes and not modules[path].training)
            or any(self._is_copy(path, other, modules) for other in learning)
        }
        return [name for name in names if declared.isdisjoint(_paths_above(name))]

    def in_eval_mode(self, names: Collection[str]) -> list[str]:
        """Return the parameters whose module is in eval mode while others are in train mode."""
        modules = dict(self._host.module.named_modules())
        owners = {name: modules.get(name.rpartition(".")[0]) for name in names}
        held = [name for name, owner in owners.items() if owner is not None and not owner.training]
        return held if held and self._has_modes(modules) else []

    def _has_modes(self, paths: Iterable[str]) -> bool:
        """Say whether any weights are in train mode. A library may load all in eval mode."""
        modules = map(self._host.module.get_submodule, paths)
        weights = (p for each in modules if each.training for p in each.parameters(recurse=False))
        return any(parameter.requires_grad for parameter in weights)

    def _is_copy(self, path: str, other: str, modules: dict[str, nn.Module]) -> bool:
        if type(modules[path]) is not type(modules[other]) or _are_in_one_stack(path, other):
            return False
        own, others = (dict(modules[each].named_parameters()) for each in (path, other))
        if [(n, p.shape) for n, p in own.items()] != [(n, p.shape) for n, p in others.items()]:
            return False
        if self._host.is_resumed:  # the copy is some steps old
            return True
        rows = self.sample_first_weights().read()
        pairs = [(rows.get(f"{path}.{name}"), rows.get(f"{other}.{name}")) for name in own]
        known = [(a, b) for a, b in pairs if a is not None and b is not None]
        # Norm layers all begin with the same constants.
        return any(a.std() for a, _ in known) and all((a == b).all() for a, b in known)


def _paths_above(name: str) -> Iterator[str]:
    """Yield the paths of the modules that hold a parameter, apart from the root.

    >>> list(_paths_above("net.0.weight"))
    ['net.0', 'net']
    """
    while name := name.rpartition(".")[0]:
        yield name


def _are_in_one_stack(path: str, other: str) -> bool:
    """The layers of a stack are often made by copying the first."""
    pairs = zip(path.split("."), other.split("."), strict=False)
    return all(a == b or (a.isdigit() and b.isdigit()) for a, b in pairs)
