"""The checks as Lightning callbacks."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from inspect import signature
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_guard.checks.anomaly.check import AnomalyOptions
from lightning_guard.checks.gradient.check import GradientOptions
from lightning_guard.checks.learning.check import LearningOptions
from lightning_guard.checks.memory.check import MemoryOptions
from lightning_guard.checks.progress.check import ProgressOptions
from lightning_guard.checks.update.check import UpdateOptions
from lightning_guard.engine import options
from lightning_guard.engine.check import Check
from lightning_guard.engine.runner import Runner
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.store import to_record
from lightning_guard.hosts.trainer.hooks import EventCallback, own_attributes
from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.spawned_findings import SpawnedFindings
from lightning_guard.registry import CHECKS

Part = TypeVar("Part", bound="CheckCallback")


class CheckCallback(Check, EventCallback):
    """Makes the Trainer a check's host."""

    _runner: Runner | None

    @classmethod
    def from_choice(cls: type[Part], choice: Any, preset: Mapping[str, Any]) -> Part | None:
        """Return what an argument of `Guard` stands for, on top of a preset's `guard:` section."""
        if isinstance(choice, cls):
            return choice
        if not isinstance(choice, (bool, Mapping)):
            raise TypeError(
                f"`{cls.check}` must be True, False, a mapping of options or an instance of "
                f"{cls.__name__}; got {choice!r}."
            )
        given = {"enabled": choice} if isinstance(choice, bool) else dict(choice)
        for name in given:
            options.one_of(f"{cls.check}'s option", name, [*signature(cls).parameters, "enabled"])
        is_enabled = options.flag("enabled", given.pop("enabled", True))
        return cls(**preset.get(cls.check, {}) | given) if is_enabled else None

    def __getstate__(self) -> dict[str, Any]:
        """Keep the options and what a checkpoint would, as builtins, and leave the run behind."""
        blank = object.__new__(type(self))
        blank._reset()
        state = self.state_dict() | {"findings": list(map(to_record, self.findings))}
        address = self._spawned.address if get_spawning_popen() is not None else None
        return {"options": own_attributes(self, but=vars(blank)), "state": state, "file": address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["options"])
        self._reset()
        self._spawned = SpawnedFindings(state["file"])
        self.load_state_dict(state["state"])

    @property
    def findings(self) -> list[Finding]:
        """Everything found so far, oldest first, by any rank that reported to this process."""
        self._merge(self._spawned.collect())
        return super().findings

    def _enter(self, scope: ExitStack, trainer: Trainer, stage: str) -> None:
        events = scope.enter_context(self._connected(trainer))
        self._runner = runner = Runner(self, TrainerHost.of(trainer), events.dispatcher)
        scope.callback(setattr, self, "_runner", None)
        scope.push(runner.close)
        scope.push(lambda kind, error, traceback: runner.end(error))

    def _reset(self) -> None:
        super()._reset()
        self._spawned, self._runner = SpawnedFindings(), None

    def _add(self, finding: Finding, is_writer: bool) -> None:
        super()._add(finding, is_writer)
        if is_writer:
            with suppress(OSError):
                self._spawned.post(finding)


class AnomalyLocator(AnomalyOptions, CheckCallback):
    __doc__ = AnomalyOptions.__doc__


class GradientMeanCheck(GradientOptions, CheckCallback):
    __doc__ = GradientOptions.__doc__


class UpdateCheck(UpdateOptions, CheckCallback):
    __doc__ = UpdateOptions.__doc__


class LearningCheck(LearningOptions, CheckCallback):
    __doc__ = LearningOptions.__doc__


class ProgressCheck(ProgressOptions, CheckCallback):
    __doc__ = ProgressOptions.__doc__


class MemoryTracker(MemoryOptions, CheckCallback):
    __doc__ = MemoryOptions.__doc__


PARTS: dict[str, type[CheckCallback]] = {
    name: globals()[entry.callback] for name, entry in CHECKS.items()
}
