"""Run a diagnosis inside a training run: on all ranks, within a time limit, and without failing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from lightning_guard.checks.anomaly.detect.loss_history import Diverged, LossHistory
from lightning_guard.checks.anomaly.explain.blame import Scope, diagnose, most_telling
from lightning_guard.checks.anomaly.explain.divergence import explain_rise, loss_when_scaled
from lightning_guard.checks.anomaly.explain.observer import Observation, observe
from lightning_guard.checks.anomaly.explain.samples import identifiers
from lightning_guard.checks.anomaly.explain.spike import Spiked, locate_spike, spike_fault
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.bundle import pack_bundle, plain_attributes, write_bundle
from lightning_guard.engine.rerun.rerun import Attempt, Rerun, RerunOptions, weights_over_time
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.tensors.describe import describe_tensor
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import is_a_device_assert, is_out_of_memory, who_raised

T = TypeVar("T")


_IN_PROGRESS = "rerunning an anomalous step"
_INTERRUPTED = "the run was interrupted"


class RerunLimits(NamedTuple):
    max_bundles: int
    max_bundle_bytes: float
    timeout_seconds: float
    reports_repeats: bool


class Explainer:
    """Makes the reruns that a diagnosis needs. If they are cut short, it says what is known."""

    def __init__(
        self, runner: Runner, rows: RowFinder, reporter: FaultReporter, limits: RerunLimits
    ) -> None:
        self._runner, self._host, self._ranks = runner, runner.host, runner.ranks
        self.rows, self._reporter, self._counts, self._limits = (
            rows,
            reporter,
            reporter.counts,
            limits,
        )
        self._known: Fault | None = None
        self._initial_attributes = plain_attributes(self._host.module)

    def training_fault(
        self, record: StepRecord, options: RerunOptions, own: Symptom, shared: Symptom, scope: Scope
    ) -> Fault | None:
        """Return the one fault that all ranks share, or `None` if the values are deliberate.

        Args:
            own: What this rank saw; `shared` is what any rank saw.
        """
        ranks = self._ranks
        with self._interruptible(record, shared), self._time_limited(record, options, shared):
            diagnosis = self._diagnose(record, options, own or shared, ranks, scope)
            fault = most_telling(ranks.gather((diagnosis, own)))
            if fault is None or not self._deserves_bundle(fault, scope):
                return fault
            rank = fault.position["rank"] or 0
            if rank == ranks.rank:
                fault = self._with_bundle(fault, record, options)
            self._counts.bundles += 1
            return ranks.gather(fault)[rank]

    def harmless_fault(
        self,
        record: StepRecord,
        options: RerunOptions,
        symptom: Symptom,
        loader_idx: int | None = None,
    ) -> Fault | None:
        """Diagnose on this rank alone a value that no update has used."""
        if record.step.is_sharded:
            record.obstacle = "one rank cannot run a sharded model alone"
        with self._interruptible(record, symptom):
            return self._diagnose(record, options, symptom, Ranks(), Scope(), loader_idx)

    def lone_fault(
        self,
        record: StepRecord,
        options: RerunOptions,
        ordinary: EarlierStep | None = None,
        loader_idx: int | None = None,
    ) -> Fault | None:
        """Return the value that made this rank's step raise or give up, if there is one."""
        alone = self._host.world_size > 1
        if alone and record.step.is_sharded:
            return None
        scope, self._known = Scope(self.rows.batch_size(loader_idx), ordinary=ordinary), None
        # The step has done as its author meant, or has an exception that matters more than ours.
        with (
            suppress(Exception, CannotRerun),
            Rerun(record, options, Ranks(), observe, alone=alone).opened() as rerun,
        ):
            self._locate(Symptom(loss=True), scope, rerun)
        fault, self._known = self._known, None
        return self.with_rows(fault, record, loader_idx) if fault and fault.origin else None

    def divergence(
        self, record: StepRecord, options: RerunOptions, history: LossHistory
    ) -> Diverged | None:
        """Diagnose a high loss, or a NaN if the run `is_broken`."""
        ranks, step = self._ranks, record.position["global_step"] or 0

        def experiment(factors: dict[str, float]) -> float | None:
            def scaled(rerun: Rerun[Observation]) -> float:
                return loss_when_scaled(rerun, factors, history.curve.points[-1].loss)

            losses = ranks.gather(self._attempt(scaled, record, replace(options), ranks, observe))
            numbers = [each for each in losses if not isinstance(each, str)]
            return max(numbers) if len(numbers) == len(losses) else None

        return explain_rise(history, self._host, ranks, step, experiment, options.is_broken)

    def spike(
        self,
        record: StepRecord,
        options: RerunOptions,
        spiked: Spiked,
        ordinary: EarlierStep | None,
    ) -> Fault:
        ranks, fault = self._ranks, spike_fault(record.position, spiked)
        # Another batch may have another shape, which the other ranks' collectives would not.
        ordinary = ordinary if ranks.world_size == 1 else None

        def locate(rerun: Rerun[Observation]) -> Fault:
            return self.with_rows(
                locate_spike(rerun, spiked, ordinary, self.rows.batch_size(None)), record
            )

        with self._interruptible(record, Symptom(loss=True), fault):
            own = self._attempt(locate, record, options, ranks, partial(observe, measure=True))
            if isinstance(own, str):
                own = fault.with_fact("No rerun", f"The step could not be rerun: {own}.")
            return max(ranks.gather(own), key=lambda each: each.evidence.get("on_rerun", 0))

    def with_bundle_if_due(self, fault: Fault, record: StepRecord) -> Fault:
        """Save a bundle on this rank alone."""
        if record.obstacle or not self._deserves_bundle(fault, Scope()):
            return fault
        self._counts.bundles += 1
        return self._with_bundle(fault, record, RerunOptions(weights=weights_over_time(record)))

    def _diagnose(
        self,
        record: StepRecord,
        options: RerunOptions,
        symptom: Symptom,
        ranks: Ranks,
        scope: Scope,
        loader_idx: int | None = None,
    ) -> Fault | None:
        scope = scope._replace(loader_size=self.rows.batch_size(loader_idx))
        result = self._attempt(
            partial(self._locate, symptom, scope), record, options, ranks, observe
        )
        if not isinstance(result, str):
            return result and self.with_rows(result, record, loader_idx)
        if self._known is not None:
            return self._known.with_fact("Cut short", f"No samples were sought: {result}.")
        fault = Fault.not_rerun(record.position, symptom, result)
        batch = record.step.last_drawn_batch() if record.step.draws_batches else record.batch
        with suppress(RuntimeError):  # after a sticky device error, no tensor can be read
            tensors = tensor_leaves(batch).items()
            bad = [
                f"{place}: {describe_tensor(each)}"
                for place, each in tensors
                if not is_finite(each)
            ]
            if batch is not None:
                fault.facts = {
                    "Batch": "; ".join(bad[:3]) or "Every tensor in it is finite."
                } | fault.facts
        return fault

    def _locate(self, symptom: Symptom, scope: Scope, rerun: Rerun[Observation]) -> Fault | None:
        """Diagnose, but seek no fix for a fault that will only be counted."""
        for self._known, is_fix_next in diagnose(rerun, symptom, scope):
            if is_fix_next and not self._will_be_reported(self._known):
                break
        return self._known

    def _attempt(
        self,
        locate: Callable[[Rerun[Observation]], T],
        record: StepRecord,
        options: RerunOptions,
        ranks: Ranks,
        work: Callable[[Attempt], Observation],
    ) -> T | str:
        """Return the result, or the reason why there is none."""
        alone, reason = ranks.world_size < self._host.world_size, ""
        with self._host.outputs.tolerating("could not rerun a step"):
            try:
                with Rerun(record, options, ranks, work, alone=alone).opened() as rerun:
                    return locate(rerun)
            except CannotRerun as obstacle:
                reason = str(obstacle)
            except Exception as error:
                who = "the rerun" if who_raised(error) == "the step" else "lightning_guard"
                reason = f"{who} raised {type(error).__name__}: {error}".splitlines()[0]
                if not is_out_of_memory(error):
                    raise
        return reason

    def with_rows(self, fault: Fault, record: StepRecord, loader_idx: int | None = None) -> Fault:
        if not (fault.samples and fault.follows_data):
            return fault
        rows = self.rows.rows_of(fault.samples, fault.batch_size, fault.place or "", loader_idx)
        names = {}
        with suppress(RuntimeError):  # after a device-side assert, no tensor can be read
            names = identifiers(record.batch, fault.samples, fault.batch_size or 0)
        return fault.with_rows(rows, names)

    def _will_be_reported(self, fault: Fault) -> bool:
        is_repeat = self._counts.knows(fault.key)
        is_reported = not is_repeat or (self._limits.reports_repeats and not fault.is_handled)
        return is_reported and not self._runner.check.ignores(fault.cause)

    def _deserves_bundle(self, fault: Fault, scope: Scope) -> bool:
        return (
            self._counts.bundles < self._limits.max_bundles
            and fault.stage in ("input", "forward", "backward")
            and fault.was_rerun
            and (scope.is_about_data or fault.is_from_data)
            and not self._runner.check.ignores(fault.cause)
            and not self._counts.knows(fault.key)
        )

    def _with_bundle(self, fault: Fault, record: StepRecord, options: RerunOptions) -> Fault:
        outputs, most = self._host.outputs, self._limits.max_bundle_bytes
        name = f"guard/bundles/{outputs.run_id}-batch{fault.position['total_batch_idx']}.pt"
        obstacle = "it could not be written"
        with outputs.tolerating("could not save a replay bundle"):
            try:
                finding = fault.to_finding("anomaly")
                content = pack_bundle(record, options, finding, most, self._initial_attributes)
                path = write_bundle(content, outputs.log_dir, name)
                return fault.with_fact("Bundle", path, bundle=path)
            except CannotRerun as refusal:
                obstacle = str(refusal)
            except RuntimeError as error:
                if not is_a_device_assert(error):
                    raise
                obstacle = "the weights cannot be read after a device-side assert"
        return fault.with_fact("Bundle", f"Not saved: {obstacle}.")

    @contextmanager
    def _interruptible(
        self, record: StepRecord, symptom: Symptom, known: Fault | None = None
    ) -> Iterator[None]:
        """Report what is known if Ctrl-C or a signal's handler ends the run meanwhile."""
        self._known = known
        try:
            with terminal.progress(_IN_PROGRESS):
                yield
        except (KeyboardInterrupt, SystemExit, HandlerRaised):
            self._ranks.fail(_INTERRUPTED)
            unlocated = Fault.not_rerun(record.position, symptom, _INTERRUPTED)
            self._reporter.report(self._known or unlocated, shared=False)
            raise
        finally:
            self._known = None

    def _time_limited(
        self, record: StepRecord, options: RerunOptions, symptom: Symptom
    ) -> AbstractContextManager[None]:
        seconds = self._limits.timeout_seconds

        def leave_word() -> None:
            reason = f"the ranks' reruns did not finish in {seconds:g} s"
            self._runner.report(Fault.not_rerun(record.position, symptom, reason), shared=False)

        return self._ranks.watchdog(seconds, leave_word) if options.is_broken else nullcontext()
