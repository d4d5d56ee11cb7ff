"""Runs a diagnosis inside a Trainer: on all ranks, within a time limit, and without failing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.checks.anomaly.detect.spikes import Spike
from lightning_guard.checks.anomaly.explain.blame import (
    describe_without_rerun,
    diagnose,
    fault_key,
    most_telling,
)
from lightning_guard.checks.anomaly.explain.observer import Script
from lightning_guard.checks.anomaly.explain.spike import describe_spike, locate_spike
from lightning_guard.checks.anomaly.fault_counts import Ledger
from lightning_guard.checks.anomaly.messages import Symptom, not_located
from lightning_guard.checks.anomaly.policy import Respond
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun import bundle
from lightning_guard.engine.rerun.rerun import Reenactment, reenacting
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.findings import terminal
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Run
from lightning_guard.hosts.trainer.host import is_sharded
from lightning_guard.hosts.trainer.private import last_drawn_batch
from lightning_guard.hosts.trainer.step import draws_batches_itself


@dataclass(frozen=True)
class Limits:
    rerun: bool
    max_snapshot_bytes: float
    max_bundles: int
    max_bundle_bytes: float
    timeout_seconds: float
    ignore: tuple[str, ...]


class Investigator:
    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        ranks: Ranks,
        ledger: Ledger,
        limits: Limits,
        respond: Respond,
    ) -> None:
        self._ranks, self._respond = ranks, respond
        self._located: Finding | None = None
        self.rows = RowFinder(trainer)
        self._trainer = trainer
        self._module = module
        self._run = Run.of(trainer)
        self._ledger = ledger
        self._limits = limits
        self._initial_attributes = bundle.plain_attributes(module)

    def training_fault(
        self, record: StepRecord, script: Script, symptom: Symptom, shared: Symptom
    ) -> Finding | None:
        """Return the one finding that all ranks share, or `None` if the values are deliberate.

        Args:
            symptom: What this rank saw; `shared` is what any rank saw.
        """
        ranks = self._ranks
        with self._interruptible(record, shared), self._time_limited(record, script, shared):
            own = self._diagnose(record, script, symptom or shared, ranks)
            finding = most_telling(ranks.gather((own, symptom)))
            if finding is None or not self._deserves_bundle(finding):
                return finding
            if finding.rank == ranks.rank:
                finding = self._with_bundle(finding, record, script)
            self._ledger.bundles += 1
            return ranks.gather(finding)[finding.rank or 0]

    def evaluation_fault(
        self, record: StepRecord, results: list[str], dataloader_idx: int
    ) -> Finding | None:
        """Diagnose on this rank alone, since ranks may evaluate different numbers of batches."""
        if is_sharded(self._trainer):
            record.obstacle = "one rank cannot run a sharded model alone"
        symptom = Symptom(results=results)
        with self._interruptible(record, symptom):
            return self._diagnose(record, Script(results), symptom, Ranks(), dataloader_idx)

    def exception_fault(
        self, record: StepRecord, script: Script, error: Exception
    ) -> Finding | None:
        """Return the bad value that made a step raise, if that is what happened."""
        script = replace(script, error=type(error))
        try:
            with reenacting(self._module, record, script, Ranks()) as reenactment:
                finding = diagnose(reenactment, Symptom(loss=True), self.rows.batch_size(None))
        except (Exception, CannotRerun):  # the user's own exception matters more than ours
            return None
        if finding is None or "reached" not in finding.evidence:
            return None
        return self.rows.with_rows(finding, None)

    def spike(
        self,
        record: StepRecord,
        script: Script,
        spike: Spike,
        layer_norms: dict[str, float],
        calm_arguments: tuple[Any, ...] | None,
    ) -> Finding:
        ranks = self._ranks
        finding = describe_spike(record.position, spike, layer_norms)

        def locate(reenactment: Reenactment) -> Finding:
            # Another batch may have another shape, which the other ranks' collectives would not.
            calm = calm_arguments if ranks.world_size == 1 else None
            return locate_spike(reenactment, finding, spike, calm, self.rows.batch_size(None))

        with self._interruptible(record, Symptom(loss=True), finding):
            own = self._attempt(locate, record, replace(script, measure=True), ranks)
            if isinstance(own, Finding):
                finding = self.rows.with_rows(own, None)
            else:
                finding.evidence["facts"]["No rerun"] = f"The step could not be rerun: {own}."
            return max(ranks.gather(finding), key=lambda f: float(f.evidence.get("on_rerun", 0)))

    def _diagnose(
        self,
        record: StepRecord,
        script: Script,
        symptom: Symptom,
        ranks: Ranks,
        dataloader_idx: int | None = None,
    ) -> Finding | None:
        def locate(reenactment: Reenactment) -> Finding | None:
            size = self.rows.batch_size(dataloader_idx)
            return diagnose(reenactment, symptom, size, partial(setattr, self, "_located"))

        result = self._attempt(locate, record, script, ranks)
        if isinstance(result, str) and self._located is not None:
            self._located.evidence["facts"]["Cut short"] = f"No samples were sought: {result}."
            return self._located
        if not isinstance(result, str):
            return result and self.rows.with_rows(result, dataloader_idx)
        batch = record.batch
        if draws_batches_itself(self._module, record.hook):
            batch = last_drawn_batch(self._trainer) if record.hook == "training_step" else None
        try:
            return describe_without_rerun(record, batch, symptom, result)
        except RuntimeError:  # after a sticky device error, no tensor can be read
            return not_located(record.position, symptom, result, {})

    def _attempt(
        self,
        work: Callable[[Reenactment], Finding | None],
        record: StepRecord,
        script: Script,
        ranks: Ranks,
    ) -> Finding | str | None:
        """Return the result, or the reason why there is none."""
        alone = ranks.world_size < self._trainer.world_size
        reason = "the rerun failed"
        with self._run.tolerating("could not rerun a step"):
            try:
                with reenacting(self._module, record, script, ranks, alone) as reenactment:
                    return work(reenactment)
            except CannotRerun as obstacle:
                reason = str(obstacle)
            except Exception as error:
                reason = f"the rerun raised {type(error).__name__}: {error}".splitlines()[0]
                raise
        return reason

    def _deserves_bundle(self, finding: Finding) -> bool:
        return (
            self._ledger.bundles < self._limits.max_bundles
            and finding.stage in ("input", "forward", "backward")
            and "not_rerun" not in finding.evidence
            and finding.cause not in self._limits.ignore
            and fault_key(finding) not in self._ledger.faults
        )

    def _with_bundle(self, finding: Finding, record: StepRecord, script: Script) -> Finding:
        name = f"guard/bundles/{self._run.id}-batch{finding.total_batch_idx}.pt"
        evidence = dict(finding.evidence)
        fact = "Not saved: it could not be written."
        with self._run.tolerating("could not save a replay bundle"):
            try:
                content = bundle.pack(
                    self._module,
                    record,
                    script,
                    finding,
                    self._limits.max_bundle_bytes,
                    self._initial_attributes,
                )
                fact = evidence["bundle"] = bundle.write(content, self._run.log_dir, name)
            except CannotRerun as obstacle:
                fact = f"Not saved: {obstacle}."
        evidence["facts"] = evidence.get("facts", {}) | {"Bundle": fact}
        return replace(finding, evidence=evidence)

    @contextmanager
    def _interruptible(
        self, record: StepRecord, symptom: Symptom, known: Finding | None = None
    ) -> Iterator[None]:
        """Report what is known if Ctrl-C or a signal's handler ends the run meanwhile."""
        self._located = known
        try:
            with terminal.progress("rerunning an anomalous step"):
                yield
        except (KeyboardInterrupt, SystemExit, HandlerRaised):
            self._ranks.fail("the run was interrupted")
            unlocated = not_located(record.position, symptom, "the run was interrupted", {})
            self._respond(self._located or unlocated, "warn", shared=False)
            raise
        finally:
            self._located = None

    def _time_limited(
        self, record: StepRecord, script: Script, symptom: Symptom
    ) -> AbstractContextManager[None]:
        seconds = self._limits.timeout_seconds

        def leave_word() -> None:
            reason = f"the ranks' reruns did not finish in {seconds:g} s"
            finding = not_located(record.position, symptom, reason, {})
            self._run.store(replace(finding, run_id=self._run.id))
            terminal.show(finding)

        return self._ranks.watchdog(seconds, leave_word) if script.is_broken else nullcontext()
