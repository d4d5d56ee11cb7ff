"""Modules that go on training in eval mode."""

import dis
import inspect
from collections.abc import Callable, Container
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.compat.tensors import buffer_registry
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.ops.code_owner import code_owner, names_in
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_sampled, updates_until_sample
from lightning_guard.engine.step import Step
from lightning_guard.observe.parameters import ParameterIndex

_SAMPLES_IN_EVAL = 2


class EvalModeModules(NamedTuple):
    """Modules that have trained in train mode, and have now begun two sampled steps in eval mode.

    Attributes:
        switches: By module, the modes that the latest of those steps gave it.
        learning: The names of the parameters that get gradients.
        callers: The lines where the user's hooks between epochs call `eval()`, and not `train()`.
    """

    model: ParameterIndex
    switches: dict[str, list[bool]]
    learning: Container[str]
    callers: set[Site]


class ModeMonitor(BatchMonitor):
    """Observes `EvalModeModules`."""

    def __init__(
        self, runner: Runner, model: ParameterIndex, learning: Callable[[], set[str]]
    ) -> None:
        super().__init__(runner)
        self._model, self._learning, self._sampled_update = model, learning, -1
        self._trained: set[str] = set()
        self._samples_in_eval: dict[str, int] = {}
        self._switches: dict[str, list[bool]] = {}

    def step_started(self, step: Step, batch: Any) -> None:
        update = self.counts.updates
        is_due = update != self._sampled_update and is_sampled(update, is_in_doubt=False)
        if not (is_due and step.is_training):
            return
        self._sampled_update, counts = update, self._samples_in_eval
        modules = {n: m for n, m in self.host.module.named_modules() if _has_modes(m)}
        self._trained.update(name for name, module in modules.items() if module.training)
        in_eval = (name for name in modules if name in self._trained and not modules[name].training)
        self._samples_in_eval = counts = {name: counts.get(name, 0) + 1 for name in in_eval}
        self._switches = {name: [] for name in counts if counts[name] == _SAMPLES_IN_EVAL}
        for name, switches in self._switches.items():
            self.during_batch.enter_context(wrapped(modules[name], "train", _recording(switches)))

    def step_ended(self, step: Step, output: Any) -> None:
        self.during_batch.close()

    def batch_ended(self, batch: Any) -> None:
        switches, self._switches = self._switches, {}
        if switches:
            found = EvalModeModules(
                self._model, switches, self._learning(), self._callers_of_eval()
            )
            self.runner.observe(found)
        self.pause(updates_until_sample(self.counts.updates, is_in_doubt=False))

    def _callers_of_eval(self) -> set[Site]:
        return {
            Site("eval", None, code.co_filename, _line_naming(code, "eval"))
            for hook in map(inspect.unwrap, self.host.users_hooks("between_epochs"))
            if (code := getattr(hook, "__code__", None)) and "eval" in code.co_names
            if "train" not in code.co_names
        }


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
