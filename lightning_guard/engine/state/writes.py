"""Learn what a step writes, so that only that is copied before each later step."""

from typing import Any

from torch import Tensor, nn

from lightning_guard.compat.tensors import buffer_registry, version_of
from lightning_guard.engine.ops.code_owner import is_within
from lightning_guard.engine.state.parts import SMALL_BYTES, save
from lightning_guard.engine.state.saved import Attributes, Items, Saved
from lightning_guard.engine.state.saved_native import Generator
from lightning_guard.engine.state.snapshot import plain_tensors
from lightning_guard.engine.state.walk import nearby

_MOST_PRESUMED = 32
"""This many objects nearest to a model are always copied, since some steps seldom write them."""
_MOST_BYTES_WHILE_LEARNING = 16 * 2**20


class Writes:
    """Copies everything near the model for one step, and from then on what that step changed."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.forget()

    def forget(self) -> None:
        """Let go of the user's objects, which are often replaced between epochs."""
        self._modules: list[nn.Module] = []
        self._registries: list[dict[str, Any]] = []
        self._all_registries: list[dict[str, Any]] = []
        self._buffer_count = 0
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._objects: dict[int, Any] = {}
        self._tensors: dict[int, Tensor] = {}
        self._lesson: tuple[list[Saved], list[tuple[Tensor, int]]] | None = None

    @property
    def has_new_buffers(self) -> bool:
        """Whether one of the user's own modules has registered a buffer since we last learnt."""
        return sum(map(len, self._all_registries)) > self._buffer_count

    def empty_registries(self) -> list[Saved]:
        """Return copies of the registries of those modules that have no buffer yet."""
        return [Items(own) for own in self._all_registries if not own]

    def capture(self, *, learn: bool) -> tuple[list[Saved], list[Tensor]]:
        """Return copies of objects, and the tensors whose values the caller is to copy."""
        if self._lesson is not None:
            self._conclude(*self._lesson)
        if learn:
            return self._capture_everything()
        parts: list[Saved] = [*map(Attributes, self._modules), *map(Items, self._registries)]
        for value in self._objects.values():
            parts += save(value, whole=False)
        if not (self._slots or self._tensors):
            return parts, []
        held = [holder.get(key) for holder, key in self._slots]
        return parts, plain_tensors([*held, *self._tensors.values()])

    def _capture_everything(self) -> tuple[list[Saved], list[Tensor]]:
        found = nearby(self._module)
        self._objects = {key: value for key, value in self._objects.items() if key in found}
        self._tensors = {key: value for key, value in self._tensors.items() if key in found}
        modules = list(self._module.modules())
        self._modules = [m for m in modules if not is_within(type(m).__module__, ("torch",))]
        self._all_registries = list(map(buffer_registry, self._modules))
        self._registries = [own for own in self._all_registries if own]
        self._buffer_count = sum(map(len, self._registries))
        self._slots = [(own, key) for own in map(buffer_registry, modules) for key in own]
        for own in map(vars, self._modules):
            self._slots += [(own, key) for key, value in own.items() if _is_state(value)]
        held = plain_tensors([holder[key] for holder, key in self._slots])
        known, copied = set(map(id, held)), set(map(id, self._modules))
        parts: list[Saved] = list(map(Items, self._registries))
        others, spare_bytes = [], _MOST_BYTES_WHILE_LEARNING
        for key, (link, own_parts) in found.items():
            value = link.value
            if issubclass(type(value), Tensor):
                is_new = key not in known and _is_state(value) and bool(plain_tensors([value]))
                if is_new and value.nbytes <= min(SMALL_BYTES, spare_bytes):
                    spare_bytes -= value.nbytes
                    others.append(value)
                continue
            parts += own_parts
            is_direct = link.parent is not None and id(link.parent.value) in copied
            is_presumed = is_direct and len(self._objects) < _MOST_PRESUMED
            if any(type(p) is Generator or (is_presumed and p.can_change) for p in own_parts):
                self._objects[key] = value
        self._lesson = parts, [(tensor, version_of(tensor)) for tensor in others]
        return parts, held + others

    def _conclude(self, parts: list[Saved], tensors: list[tuple[Tensor, int]]) -> None:
        self._lesson = None
        copied = set(map(id, (*self._modules, *self._registries)))
        changed = (part.owner for part in parts if part.has_changed())
        self._objects |= {id(owner): owner for owner in changed if id(owner) not in copied}
        self._tensors |= {id(t): t for t, version in tensors if version_of(t) != version}


def _is_state(value: Any) -> bool:
    return issubclass(type(value), Tensor) and not issubclass(type(value), nn.Parameter)
