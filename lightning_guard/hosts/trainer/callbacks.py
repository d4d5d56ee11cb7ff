"""The checks as Lightning callbacks."""

from contextlib import ExitStack, suppress
from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.checks.anomaly.check import AnomalyOptions
from lightning_guard.checks.gradient.check import GradientOptions
from lightning_guard.checks.learning.check import LearningOptions
from lightning_guard.checks.memory.check import MemoryOptions
from lightning_guard.checks.progress.check import ProgressOptions
from lightning_guard.checks.update.check import UpdateOptions
from lightning_guard.engine.check import Check
from lightning_guard.engine.runner import Runner
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.store import to_record
from lightning_guard.hosts.trainer.hooks import EventCallback, own_attributes
from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.spawned_findings import SpawnedFindings


class CheckCallback(Check, EventCallback):
    """Makes the Trainer a check's host."""

    _runner: Runner | None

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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end()
        self._call.enter_context(TrainerHost.join(trainer).run.call())
        events = self._call.enter_context(self._connected(trainer))
        self._runner = self._start(TrainerHost.of(trainer), events.dispatcher)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        try:
            if self._runner is not None:
                self._runner.end(None)
        except BaseException as error:
            self._end(error)
            raise
        self._end()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._runner is not None:
            self._runner.end(exception)
        self._end(exception)

    def _reset(self) -> None:
        super()._reset()
        self._spawned, self._call = SpawnedFindings(), ExitStack()
        self._runner, self._listeners = None, {}

    def _add(self, finding: Finding, is_writer: bool) -> None:
        super()._add(finding, is_writer)
        if is_writer:
            with suppress(OSError):
                self._spawned.post(finding)

    def _end(self, error: BaseException | None = None) -> None:
        runner, self._runner = self._runner, None
        with self._call:
            if runner is not None:
                runner.close(error)
                if error is not None:
                    runner.host.run.note_error(error)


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
