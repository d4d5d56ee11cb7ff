"""Run a diagnosis inside a training run: on all ranks, within a time limit, and without failing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from lightning_guard.checks.anomaly.explain.blame import Scope, diagnose, most_telling
from lightning_guard.checks.anomaly.explain.observer import Observation, observe
from lightning_guard.checks.anomaly.explain.samples import identifiers
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.checks.anomaly.policy import ENDINGS, Policy
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.bundle import pack_bundle, plain_attributes, write_bundle
from lightning_guard.engine.rerun.rerun import Attempt, Rerun, RerunOptions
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


class Explainer:
    """Makes the reruns that a diagnosis needs. If they are cut short, it says what is known.

    Attributes:
        evaluated_loader: The index of the loader that the latest evaluation batch came from.
    """

    def __init__(self, runner: Runner, reporter: FaultReporter, policy: Policy) -> None:
        self._runner, self.host, self.ranks = runner, runner.host, runner.ranks
        self._reporter, self._counts, self._policy = reporter, reporter.counts, policy
        self.rows = runner.cleanup.enter_context(RowFinder.shared(self.host))
        self.evaluated_loader = 0
        self._known: Fault | None = None
        self._initial_attributes = plain_attributes(self.host.module)

    def training_fault(
        self, record: StepRecord, options: RerunOptions, own: Symptom, shared: Symptom, scope: Scope
    ) -> Fault | None:
        """Return the one fault that all ranks share, or `None` if the values are deliberate.

        Args:
            own: What this rank saw; `shared` is what any rank saw.
        """
        ranks, seconds = self.ranks, self._policy.timeout_seconds

        def report_timeout() -> None:
            reason = f"the ranks' reruns did not finish in {seconds:g} s"
            self._runner.report(Fault.not_rerun(record.position, shared, reason), shared=False)

        time_limit = ranks.watchdog(seconds, report_timeout) if options.is_broken else nullcontext()
        with self.interruptible(record, shared), time_limit:
            diagnosis = self._diagnose(record, options, own or shared, ranks, scope)
            fault = most_telling(ranks.gather((diagnosis, own)))
            if fault and (scope.is_about_data or fault.is_from_data):
                return self.with_bundle(fault, record, options, ranks)
            return fault

    def harmless_fault(
        self, record: StepRecord, options: RerunOptions, symptom: Symptom
    ) -> Fault | None:
        """Diagnose on this rank alone a value that no update has used."""
        if record.step.is_sharded:
            record.obstacle = "one rank cannot run a sharded model alone"
        with self.interruptible(record, symptom):
            fault = self._diagnose(record, options, symptom, Ranks(), Scope())
        return fault and replace(fault, severity="warning")

    def lone_fault(
        self, record: StepRecord, options: RerunOptions, ordinary: EarlierStep | None = None
    ) -> Fault | None:
        """Return the value that made this rank's step raise or give up, if there is one."""
        alone = self.host.world_size > 1
        if alone and record.step.is_sharded:
            return None
        self._known = None
        # The step has done as its author meant, or has an exception that matters more than ours.
        with (
            suppress(Exception, CannotRerun),
            Rerun(record, options, Ranks(), observe, alone=alone).opened() as rerun,
        ):
            self._locate(Symptom(loss=True), Scope(ordinary=ordinary), rerun)
        fault, self._known = self._known, None
        return self.with_rows(fault, record) if fault and fault.origin else None

    def attempt(
        self,
        locate: Callable[[Rerun[Observation]], T],
        record: StepRecord,
        options: RerunOptions,
        ranks: Ranks,
        work: Callable[[Attempt], Observation] = observe,
    ) -> T | str:
        """Open a rerun for `locate`. Return its result, or the reason why there is none."""
        alone, reason = ranks.world_size < self.host.world_size, ""
        with self.host.outputs.tolerating("could not rerun a step"):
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

    def loader_size(self, record: StepRecord) -> int | None:
        """Return how many samples the loader says that a step's batch has."""
        return self.rows.batch_size(self._loader_of(record))

    def with_rows(self, fault: Fault, record: StepRecord) -> Fault:
        if not (fault.samples and fault.follows_data):
            return fault
        loader_idx, names = self._loader_of(record), {}
        rows = self.rows.rows_of(fault.samples, fault.batch_size, fault.place or "", loader_idx)
        with suppress(RuntimeError):  # after a device-side assert, no tensor can be read
            names = identifiers(record.batch, fault.samples, fault.batch_size or 0)
        return fault.with_rows(rows, names)

    def with_bundle(
        self, fault: Fault, record: StepRecord, options: RerunOptions, ranks: Ranks
    ) -> Fault:
        """Save a replay bundle for a new fault, on the rank that has it. A collective."""
        is_replayable = fault.stage in ("input", "forward", "backward") and fault.was_rerun
        is_new = not (self._counts.knows(fault.key) or self._policy.ignores(fault.cause))
        if not (is_replayable and is_new and self._counts.bundles < self._policy.max_bundles):
            return fault
        self._counts.bundles += 1
        is_mine = fault.position["rank"] == self.host.rank
        return ranks.first_given(self._saved(fault, record, options) if is_mine else None) or fault

    @contextmanager
    def interruptible(
        self, record: StepRecord, symptom: Symptom, known: Fault | None = None
    ) -> Iterator[None]:
        """Report what is known if Ctrl-C or a signal's handler ends the run meanwhile."""
        self._known = known
        try:
            with terminal.progress(_IN_PROGRESS):
                yield
        except (KeyboardInterrupt, SystemExit, HandlerRaised):
            self.ranks.fail(_INTERRUPTED)
            unlocated = Fault.not_rerun(record.position, symptom, _INTERRUPTED)
            self._reporter.report(self._known or unlocated, shared=False)
            raise
        finally:
            self._known = None

    def _loader_of(self, record: StepRecord) -> int | None:
        return None if record.step.is_training else self.evaluated_loader

    def _diagnose(
        self, record: StepRecord, options: RerunOptions, seen: Symptom, ranks: Ranks, scope: Scope
    ) -> Fault | None:
        result = self.attempt(partial(self._locate, seen, scope), record, options, ranks)
        if not isinstance(result, str):
            return result and self.with_rows(result, record)
        if self._known is not None:
            return self._known.with_fact("Cut short", f"No samples were sought: {result}.")
        fault = Fault.not_rerun(record.position, seen, result)
        batch = record.step.last_drawn_batch() if record.step.draws_batches else record.batch
        if batch is not None:
            with suppress(RuntimeError):  # after a sticky device error, no tensor can be read
                tensors = tensor_leaves(batch).items()
                bad = [f"{at}: {describe_tensor(x)}" for at, x in tensors if not is_finite(x)]
                inputs = "; ".join(bad[:3]) or "Every tensor in it is finite."
                fault.facts = {"Batch": inputs} | fault.facts
        return fault

    def _locate(self, symptom: Symptom, scope: Scope, rerun: Rerun[Observation]) -> Fault | None:
        """Diagnose, but seek no fix for a fault that will only be counted."""
        policy, scope = self._policy, scope._replace(loader_size=self.loader_size(rerun.record))
        for fault, is_fix_next in diagnose(rerun, symptom, scope):
            self._known, ends_run = fault, policy.on_finding in ENDINGS and not fault.is_handled
            is_repeat = self._counts.knows(fault.key) and not ends_run
            if is_fix_next and (is_repeat or policy.ignores(fault.cause)):
                break
        return self._known

    def _saved(self, fault: Fault, record: StepRecord, options: RerunOptions) -> Fault:
        outputs, most = self.host.outputs, self._policy.max_bundle_mb * 1e6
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
