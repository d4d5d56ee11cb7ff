"""Modules that go on training in eval mode."""

import dis
import inspect
from collections.abc import Container
from contextlib import ExitStack
from functools import cache
from typing import Any

from torch import nn

from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.tensors import buffer_registry
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import code_owner, names_in
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.parameters import nearest_weights

_LOOKS_IN_EVAL = 2


class LeftInEval:
    """Finds modules that began a training step in train mode, and no longer do."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._trained: set[str] = set()
        self._looks: dict[str, int] = {}
        self._suspects: list[str] = []
        self._switches: dict[str, list[bool]] = {}
        self._taps = ExitStack()

    def step_started(self) -> None:
        """Look at the modes. A step that has suspects shows whether it sets their mode itself."""
        modules = {n: m for n, m in self._host.module.named_modules() if _has_modes(m)}
        self._trained.update(name for name, module in modules.items() if module.training)
        in_eval = (name for name in self._trained & modules.keys() if not modules[name].training)
        self._looks = {name: self._looks.get(name, 0) + 1 for name in in_eval}
        self._suspects = [name for name in modules if self._looks.get(name) == _LOOKS_IN_EVAL]
        self._switches = {name: [] for name in self._suspects}
        for name, switches in self._switches.items():
            self._taps.enter_context(wrapped(modules[name], "train", _recording(switches)))

    def step_ended(self, learning: Container[str]) -> list[Verdict]:
        """Take the names of the parameters that get gradients."""
        self.close()
        root = self._host.module
        left, parameters = [], dict[str, None]()
        for name in self._suspects:
            switches = self._switches[name]
            # Calling `eval()` on one part in every step is the usual way to freeze it.
            is_managed = any(switches) or (bool(switches) and root.training)
            own = [each for each in nearest_weights(root, name) if each in learning]
            if own and not is_managed:
                left.append(name)
                parameters |= dict.fromkeys(own)
        self._suspects = []
        if not left:
            return []
        site = self._caller_of_eval()
        return [Verdict(Reason.LEFT_IN_EVAL, list(parameters), site, {"modules": left})]

    def close(self) -> None:
        self._taps.close()

    def _caller_of_eval(self) -> Site | None:
        """Return the line, if just one of the user's hooks has one."""
        hooks = map(inspect.unwrap, self._host.users_hooks("between_epochs"))
        sites = {
            Site("eval", None, code.co_filename, _line_naming(code, "eval"))
            for hook in hooks
            if (code := getattr(hook, "__code__", None)) and "eval" in code.co_names
            if "train" not in code.co_names
        }
        return sites.pop() if len(sites) == 1 else None


def _has_modes(module: nn.Module) -> bool:
    """Say whether a module computes something else in eval mode."""
    kind: Any = type(module)
    if not _reads_its_mode(kind):
        return False
    if code_owner(kind.forward.__module__) != "framework":
        return True
    rates = (vars(module).get(name) for name in ("p", "dropout"))
    has_dropout = any(isinstance(rate, float) and rate > 0 for rate in rates)
    return has_dropout or buffer_registry(module).get("running_mean") is not None


@cache
def _reads_its_mode(kind: type) -> bool:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return code is not None and "training" in names_in(code)


def _recording(switches: list[bool]) -> Method:
    def train(original: Method, mode: bool = True) -> Any:
        switches.append(mode)
        return original(mode)

    return train


def _line_naming(code: Any, name: str) -> int:
    offset = next(each.offset for each in dis.get_instructions(code) if each.argval == name)
    return next(line for start, end, line in code.co_lines() if start <= offset < end)
