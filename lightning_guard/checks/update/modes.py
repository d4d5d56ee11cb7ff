"""Modules that run in the wrong mode."""

import dis
import inspect
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.checks.update.trace.noise import EvaluationCalls, has_drawn_since
from lightning_guard.checks.update.trace.rerun import watch_rerun
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.tensors import buffer_registry, local_part
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import code_owner, names_in
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.step import Step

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

    def step_ended(self, learning: Iterable[str]) -> Verdict | None:
        """Take the names of the parameters that get gradients."""
        self.close()
        root, learning = self._host.module, set(learning)
        left, parameters = [], dict[str, None]()
        for name in self._suspects:
            switches = self._switches[name]
            # Calling `eval()` on one part in every step is the usual way to freeze it.
            is_managed = any(switches) or (bool(switches) and root.training)
            if not is_managed and (
                own := [n for n in _nearest_weights(root, name) if n in learning]
            ):
                left.append(name)
                parameters |= dict.fromkeys(own)
        self._suspects = []
        if not left:
            return None
        return Verdict(
            Reason.LEFT_IN_EVAL, list(parameters), self._caller_of_eval(), {"modules": left}
        )

    def close(self) -> None:
        self._taps.close()

    def _caller_of_eval(self) -> Site | None:
        """Return the line, if just one of the user's hooks has one."""
        hooks = map(inspect.unwrap, self._host.hooks_between_steps(across_epochs=True))
        sites = {
            Site("eval", None, code.co_filename, _line_naming(code, "eval"))
            for hook in hooks
            if (code := getattr(hook, "__code__", None)) and "eval" in code.co_names
            if "train" not in code.co_names
        }
        return sites.pop() if len(sites) == 1 else None


class EvaluationStep:
    """Watches one step of validation or testing."""

    def __init__(self, host: Host, batch: Any, *, is_visible: bool) -> None:
        """Take `is_visible` as: no compiled code will run."""
        self._host, self._batch, self._is_visible = host, batch, is_visible
        self._statistics = {
            name: mean
            for name, module in host.module.named_modules()
            if (mean := buffer_registry(module).get("running_mean")) is not None
            if not nn.parameter.is_lazy(mean)
        }
        self._before = [local_part(mean).clone() for mean in self._statistics.values()]
        self._calls = EvaluationCalls(host.module, host.device, list(self._statistics.values()))
        self._random = RandomState.capture(host.device, quick=True)
        self._watching = ExitStack()
        if is_visible:
            self._watching.enter_context(self._calls.watching())

    def close(self) -> None:
        self._watching.close()

    @property
    def needs_rerun(self) -> bool:
        return not self._is_visible and has_drawn_since(self._random)

    def rerun(self, step: Step) -> list[Verdict]:
        try:
            with torch.no_grad():
                watch_rerun(self._host, step, self._batch, self._calls)
        except CannotRerun as refusal:
            return [Verdict(Reason.UNTRACED_NOISE, figures={"obstacle": str(refusal)})]
        return []

    def verdicts(self) -> list[Verdict]:
        root, calls, phase = self._host.module, self._calls, self._host.phase
        if calls.failure:
            obstacle = f"following the step raised {calls.failure!r}"
            return [Verdict(Reason.UNTRACED_NOISE, figures={"obstacle": obstacle})]
        verdicts = []
        if calls.dropout:
            first = calls.dropout[0]
            modules = list(dict.fromkeys(each.module for each in calls.dropout if each.module))
            is_in_train_mode = root.get_submodule(first.module or "").training
            figures = {"modules": modules, "phase": phase, "in_train_mode": is_in_train_mode}
            verdicts.append(Verdict(Reason.DROPOUT, [], first, figures))
        pairs = zip(self._statistics.items(), self._before, strict=True)
        if edited := [name for (name, mean), old in pairs if _differs(local_part(mean), old)]:
            site = calls.readers.get(id(self._statistics[edited[0]]))
            # Without a site the step was compiled, or had gradients on, as an inner loop has.
            if site or not self._is_visible:
                own = [n for name in edited for n in _nearest_weights(root, name)]
                figures = {"modules": edited, "phase": phase}
                verdicts.append(Verdict(Reason.STATISTICS, list(dict.fromkeys(own)), site, figures))
        return verdicts


def _differs(now: Tensor, before: Tensor) -> bool:
    return not torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)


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


def _nearest_weights(root: nn.Module, path: str) -> list[str]:
    """Name the trainable parameters of a module or, if it has none, of the nearest around it."""
    while not (names := list(root.get_submodule(path).named_parameters(path))) and path:
        path = path.rpartition(".")[0]
    return [name for name, parameter in names if parameter.requires_grad]


def _recording(switches: list[bool]) -> Method:
    def train(original: Method, mode: bool = True) -> Any:
        switches.append(mode)
        return original(mode)

    return train


def _line_naming(code: Any, name: str) -> int:
    offset = next(each.offset for each in dis.get_instructions(code) if each.argval == name)
    return next(line for start, end, line in code.co_lines() if start <= offset < end)
