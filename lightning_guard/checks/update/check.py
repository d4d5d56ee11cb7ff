"""The update check's causes, options and monitors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.check import Check, Reaction
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.options import at_least, one_of, some_of
from lightning_guard.engine.parameter_set import ParameterSet
from lightning_guard.engine.runner import Runner
from lightning_guard.observe.backward_passes import BackwardMonitor
from lightning_guard.observe.batches.monitor import DeliveryMonitor
from lightning_guard.observe.evaluation_step import EvaluationMonitor
from lightning_guard.observe.frozen_parts import FrozenParts
from lightning_guard.observe.module_modes import ModeMonitor
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.replicas import ReplicaMonitor
from lightning_guard.observe.resume import ResumeMonitor
from lightning_guard.observe.unapplied_gradients import UnappliedGradientMonitor
from lightning_guard.observe.updates import UpdateMonitor

UpdateCause = Literal[
    "no_gradient",
    "not_optimized",
    "not_moving",
    "stale_gradient",
    "wrong_mode",
    "duplicate_samples",
    "replicas_diverged",
    "bad_resume",
    "not_checked",
]


class UpdateOptions(Check):
    """Tests that each update is the one that was meant, and so finds runs that do not learn.

    It samples one update in 32 of each optimizer, and more early on or while something is in
    doubt, without a sync with the device. A run that passes gets no finding.

    Args:
        on_finding: What a failure does besides being reported: "warn", "stop" training after this
            batch, or "raise" a `GuardError`.
        ignore: Causes not to report, such as "wrong_mode" for Monte Carlo dropout.
        patience: For how many updates a parameter may go without a gradient, or stay where it
            is, before that is reported.
    """

    check, rules = "update", f"{__package__}.rules"
    causes = get_args(UpdateCause)
    default_evidence = ParameterSet().evidence()
    _resume_record: dict[str, Any] | None

    def __init__(
        self,
        *,
        on_finding: Reaction = "warn",
        ignore: Sequence[UpdateCause] = (),
        patience: int = 40,
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Reaction),
            ignore=some_of("ignore", ignore, UpdateCause),
        )
        self.patience = at_least("patience", patience, 8, whole=True)

    def state_dict(self) -> dict[str, Any]:
        record = self._resume_monitor.record() if self._resume_monitor else self._resume_record
        return super().state_dict() | ({"resume": record} if record else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._resume_record = state_dict.get("resume")
        if self._resume_monitor:
            self._resume_monitor.saved = self._resume_record

    def _reset(self) -> None:
        super()._reset()
        self._resume_monitor: ResumeMonitor | None = None
        self._resume_record = None

    def _keep_resume_record(self) -> None:
        """A checkpoint may be saved after the run, whose objects the check must not keep."""
        monitor, self._resume_monitor, self._resume_record = self._resume_monitor, None, None
        with suppress(RuntimeError):  # the device may have failed
            self._resume_record = monitor.record() if monitor else None

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        host, parallelism = runner.host, runner.host.parallelism
        model, frozen, compiled = ParameterIndex(host), FrozenParts(host), CompiledCode()
        # Dropout in `predict` is the usual way to Monte Carlo dropout.
        if host.first_phase != "predict" and not parallelism.opaque_engine:
            yield EvaluationMonitor(runner, model, compiled)
        if host.first_phase != "train":
            return
        yield DeliveryMonitor(runner)
        if engine := parallelism.opaque_engine:
            summary = (
                f"Only the data is checked: {engine} keeps the weights and gradients to itself."
            )
            hint = "Run a hundred steps without it to check the updates."
            runner.not_checked(summary, hint, "opaque_engine", engine=engine)
            return
        if host.rank == 0:
            self._resume_monitor = ResumeMonitor(runner, self._resume_record)
            runner.cleanup.callback(self._keep_resume_record)
            yield self._resume_monitor
        yield (updates := UpdateMonitor(runner, model, frozen, compiled, self.patience))
        yield UnappliedGradientMonitor(runner, model, frozen, self.patience)
        yield BackwardMonitor(runner, model)
        yield ModeMonitor(runner, model, updates.learning)
        if host.world_size > 1:
            yield ReplicaMonitor(runner, model)
