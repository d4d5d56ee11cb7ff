"""Run a diagnosis inside a training run: on all ranks, within a time limit, and without failing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from lightning_guard.checks.anomaly import messages
from lightning_guard.checks.anomaly.detect.climb import Climb
from lightning_guard.checks.anomaly.explain.blame import Scope, diagnose, most_telling
from lightning_guard.checks.anomaly.explain.divergence import explain_climb, loss_when_scaled
from lightning_guard.checks.anomaly.explain.observer import Observation, observe
from lightning_guard.checks.anomaly.explain.samples import identifiers
from lightning_guard.checks.anomaly.explain.spike import locate_spike, spike_fault
from lightning_guard.checks.anomaly.fault import Diverged, Fault, Located, NotRerun, Spiked, Symptom
from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.checks.anomaly.policy import Respond
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import Reporter
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.bundle import pack_bundle, plain_attributes, write_bundle
from lightning_guard.engine.rerun.rerun import Attempt, Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.tensors.describe import describe_tensor
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import is_out_of_memory

T = TypeVar("T")


class Limits(NamedTuple):
    max_bundles: int
    max_bundle_bytes: float
    timeout_seconds: float
    reports_repeats: bool


class Explainer:
    def __init__(
        self,
        reporter: Reporter,
        rows: RowFinder,
        counts: FaultCounts,
        limits: Limits,
        respond: Respond,
    ) -> None:
        self._reporter, self._host, self._ranks = reporter, reporter.host, reporter.ranks
        self.rows, self._counts, self._limits, self._respond = rows, counts, limits, respond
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

    def evaluation_fault(
        self, record: StepRecord, results: list[str], loader_idx: int
    ) -> Fault | None:
        """Diagnose on this rank alone, since ranks may evaluate different numbers of batches."""
        options, symptom = RerunOptions(results), Symptom(results=results)
        return self.harmless_fault(record, options, symptom, loader_idx)

    def harmless_fault(
        self,
        record: StepRecord,
        options: RerunOptions,
        symptom: Symptom,
        loader_idx: int | None = None,
    ) -> Fault | None:
        """Diagnose on this rank alone a value that no update has used."""
        if record.step.is_sharded:
            record.obstacle = messages.SHARDED
        with self._interruptible(record, symptom):
            return self._diagnose(record, options, symptom, Ranks(), Scope(), loader_idx)

    def lone_fault(
        self,
        record: StepRecord,
        options: RerunOptions,
        calm: EarlierStep | None = None,
        loader_idx: int | None = None,
    ) -> Fault | None:
        """Return the value that made this rank's step raise or give up, if there is one."""
        alone = self._host.world_size > 1
        if alone and record.step.is_sharded:
            return None
        scope = Scope(self.rows.batch_size(loader_idx), wants_fix=self._is_new, calm=calm)
        self._known = None
        # The step has done as its author meant, or has an exception that matters more than ours.
        with (
            suppress(Exception, CannotRerun),
            Rerun(record, options, Ranks(), observe, alone=alone).opened() as rerun,
        ):
            scope = scope._replace(on_located=partial(setattr, self, "_known"))
            self._known = diagnose(rerun, Symptom(loss=True), scope)
        fault, self._known = self._known, None
        is_located = fault and isinstance(fault.detail, Located)
        return self._with_rows(fault, record, loader_idx) if fault and is_located else None

    def divergence(
        self, record: StepRecord, options: RerunOptions, climb: Climb
    ) -> Diverged | None:
        """Diagnose a high loss, or of a NaN if the run `is_broken`."""
        ranks, step = self._ranks, record.position["global_step"] or 0

        def experiment(factors: dict[str, float]) -> float | None:
            def scaled(rerun: Rerun[Observation]) -> float:
                return loss_when_scaled(rerun, factors, climb.curve.points[-1].loss)

            losses = ranks.gather(self._attempt(scaled, record, replace(options), ranks, observe))
            numbers = [each for each in losses if not isinstance(each, str)]
            return max(numbers) if len(numbers) == len(losses) else None

        return explain_climb(climb, self._host, ranks, step, experiment, options.is_broken)

    def spike(
        self,
        record: StepRecord,
        options: RerunOptions,
        spiked: Spiked,
        calm: EarlierStep | None,
    ) -> Fault:
        ranks, fault = self._ranks, spike_fault(record.position, spiked)
        # Another batch may have another shape, which the other ranks' collectives would not.
        calm = calm if ranks.world_size == 1 else None

        def locate(rerun: Rerun[Observation]) -> Fault:
            return self._with_rows(
                locate_spike(rerun, spiked, calm, self.rows.batch_size(None)), record
            )

        with self._interruptible(record, Symptom(loss=True), fault):
            own = self._attempt(locate, record, options, ranks, partial(observe, measure=True))
            if isinstance(own, str):
                own = replace(fault, detail=spiked._replace(not_rerun=own))
            return max(ranks.gather(own), key=lambda each: getattr(each.detail, "on_rerun", 0) or 0)

    def _diagnose(
        self,
        record: StepRecord,
        options: RerunOptions,
        symptom: Symptom,
        ranks: Ranks,
        scope: Scope,
        loader_idx: int | None = None,
    ) -> Fault | None:
        scope = scope._replace(
            loader_size=self.rows.batch_size(loader_idx),
            wants_fix=self._is_new,
            on_located=partial(setattr, self, "_known"),
        )
        locate = partial(diagnose, symptom=symptom, scope=scope)
        result = self._attempt(locate, record, options, ranks, observe)
        if not isinstance(result, str):
            return result and self._with_rows(result, record, loader_idx)
        if self._known is not None:
            return replace(self._known, cut_short=result)
        batch = record.step.last_drawn_batch() if record.step.draws_batches else record.batch
        bad_inputs = None
        with suppress(RuntimeError):  # after a sticky device error, no tensor can be read
            tensors = tensor_leaves(batch).items()
            bad = {place: describe_tensor(each) for place, each in tensors if not is_finite(each)}
            bad_inputs = None if batch is None else bad
        return Fault.not_rerun(record.position, NotRerun(symptom, result, bad_inputs))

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
                reason = messages.raised(error)
                if not is_out_of_memory(error):
                    raise
        return reason

    def _with_rows(self, fault: Fault, record: StepRecord, loader_idx: int | None = None) -> Fault:
        if not (fault.samples and fault.follows_data):
            return fault
        rows = self.rows.rows_of(fault.samples, fault.batch_size, fault.place or "", loader_idx)
        names = identifiers(record.batch, fault.samples, fault.batch_size or 0)
        return replace(fault, rows=rows, identifiers=names)

    def _is_new(self, fault: Fault) -> bool:
        is_repeat = self._counts.knows(fault.key)
        is_reported = not is_repeat or (self._limits.reports_repeats and not fault.is_handled)
        return is_reported and not self._reporter.check.ignores(fault.cause)

    def _deserves_bundle(self, fault: Fault, scope: Scope) -> bool:
        return (
            self._counts.bundles < self._limits.max_bundles
            and fault.stage in ("input", "forward", "backward")
            and fault.was_rerun
            and (scope.is_about_data or fault.is_from_data)
            and not self._reporter.check.ignores(fault.cause)
            and not self._counts.knows(fault.key)
        )

    def _with_bundle(self, fault: Fault, record: StepRecord, options: RerunOptions) -> Fault:
        outputs, most = self._host.outputs, self._limits.max_bundle_bytes
        name = f"guard/bundles/{outputs.run_id}-batch{fault.position['total_batch_idx']}.pt"
        with outputs.tolerating("could not save a replay bundle"):
            try:
                finding = messages.describe(fault)
                content = pack_bundle(record, options, finding, most, self._initial_attributes)
                return replace(fault, bundle=write_bundle(content, outputs.log_dir, name))
            except CannotRerun as obstacle:
                return replace(fault, not_bundled=str(obstacle))
        return replace(fault, not_bundled=messages.UNWRITABLE)

    @contextmanager
    def _interruptible(
        self, record: StepRecord, symptom: Symptom, known: Fault | None = None
    ) -> Iterator[None]:
        """Report what is known if Ctrl-C or a signal's handler ends the run meanwhile."""
        self._known = known
        try:
            with terminal.progress(messages.IN_PROGRESS):
                yield
        except (KeyboardInterrupt, SystemExit, HandlerRaised):
            self._ranks.fail(messages.INTERRUPTED)
            unlocated = Fault.not_rerun(record.position, NotRerun(symptom, messages.INTERRUPTED))
            self._respond(self._known or unlocated, "warn", shared=False)
            raise
        finally:
            self._known = None

    def _time_limited(
        self, record: StepRecord, options: RerunOptions, symptom: Symptom
    ) -> AbstractContextManager[None]:
        seconds = self._limits.timeout_seconds

        def leave_word() -> None:
            fault = Fault.not_rerun(record.position, NotRerun(symptom, messages.timed_out(seconds)))
            self._reporter.report(messages.describe(fault), shared=False)

        return self._ranks.watchdog(seconds, leave_word) if options.is_broken else nullcontext()
