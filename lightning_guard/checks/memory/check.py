"""The callback that says why RAM grows and what holds it."""

import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from os import getpid
from time import perf_counter
from typing import Any, Literal
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.checks.memory import messages as wording
from lightning_guard.checks.memory import oom as rescue
from lightning_guard.checks.memory.limits.forecast import Forecast, Share, forecasts, neighbours
from lightning_guard.checks.memory.metrics import Journal
from lightning_guard.checks.memory.sample.schedule import Pace, Watch
from lightning_guard.checks.memory.sample.surroundings import Scene
from lightning_guard.checks.memory.sample.workers import Loaders
from lightning_guard.checks.memory.verdict import Verdict
from lightning_guard.compat.patching import wrapped
from lightning_guard.engine.check import Check, contained
from lightning_guard.engine.options import one_of, some_of
from lightning_guard.findings.finding import Finding, MemoryCause, Phase
from lightning_guard.findings.outputs import Run, phase_of
from lightning_guard.hosts.trainer.feeding import around_loops, around_validation

Policy = Literal["raise", "stop", "warn"]

_FIRST_AGREEMENT = 4
_PHASES: dict[str, Phase] = {"validate": "validation", "test": "test", "predict": "predict"}
# A loop that makes a new Trainer and a new tracker for each round is still one story.
_WATCHES: "WeakKeyDictionary[LightningModule, Watch]" = WeakKeyDictionary()


class MemoryTracker(Check):
    """Tracks the memory of the main process, its DataLoader workers and the device.

    It reports steady growth by the fourth epoch, or within 800 steps of a long one, with the
    object that holds the memory and the time left. Most steps cost two reads of a clock.

    Args:
        on_finding: `"warn"`, `"stop"` (save a checkpoint, then end the run cleanly) or `"raise"`.
        ignore: Causes not to report, such as `["fragmentation"]`.
    """

    check = "memory"

    def __init__(self, *, on_finding: Policy = "warn", ignore: Sequence[MemoryCause] = ()) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Policy),
            ignore=some_of("ignore", ignore, MemoryCause),
        )

    def _reset(self) -> None:
        super()._reset()
        self._reported: set[tuple[str, str]] = set()
        self._watch: Watch | None = None
        self._journal: Journal | None = None
        self._pace = Pace()
        self._steps_to_agreement = -1
        self._steps_agreed = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        # Counting down from -1 never reaches an agreement, which one process does not need.
        self._steps_agreed = _FIRST_AGREEMENT
        self._steps_to_agreement = _FIRST_AGREEMENT if self._ranks.world_size > 1 else -1

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer)
        super().teardown(trainer, pl_module, stage)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._explain(exception)
        super().on_exception(trainer, pl_module, exception)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin_epoch(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch(trainer)
        self._agree(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._end_epoch(trainer)
            self._agree(trainer)

    on_test_end = on_predict_end = on_validation_end

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        pace = self._pace
        pace.waited += perf_counter() - pace.idle_since

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
    on_predict_batch_start = on_train_batch_start

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_urgent = self._count_step(trainer, batch, 0)
        self._steps_to_agreement -= 1
        if is_urgent or self._steps_to_agreement == 0:
            self._agree(trainer)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._count_step(trainer, batch, dataloader_idx):
            causes = self._agree(trainer)
            if self.on_finding == "stop" and "near_limit" in causes:
                raise StopIteration  # `should_stop` does not reach these loops, but this ends them

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _start(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        known = (self._watch, _WATCHES.get(pl_module))
        watch = next((w for w in known if w and w.pid == getpid() and not w.is_active), Watch())
        if watch is not self._watch:
            self._watch, self._journal, self._pace = watch, Journal(watch), watch.pace
        _WATCHES[pl_module] = watch
        if self.on_finding != "warn":  # the next call is just as close to the limit
            self._reported = {key for key in self._reported if key[0] != "near_limit"}
        loaders = Loaders()
        cleanup.callback(loaders.close)
        cleanup.callback(watch.end)

        def adopt(process_dataloader: Callable[[Any], Any], loader: Any) -> Any:
            loader = process_dataloader(loader)
            self._adopt(trainer, loader)
            return loader

        def validate(run: Callable[[], Any]) -> Any:
            self._enter(trainer, "validation")
            results = run()
            self._enter(trainer, "train")
            return results

        cleanup.enter_context(around_loops(trainer, self._explaining_errors))
        cleanup.enter_context(wrapped(trainer.strategy, "process_dataloader", adopt))
        if trainer.state.fn == "fit":
            cleanup.enter_context(around_validation(trainer, validate))
        watch.begin(Scene(trainer, loaders), _PHASES.get(trainer.state.fn or "", "train"))

    def _explaining_errors(self, run: Callable[[], Any]) -> Any:
        try:
            return run()
        except BaseException as error:
            self._explain(error)
            raise

    def _explain(self, error: BaseException) -> None:
        with suppress(Exception):  # never bury the user's error under one of ours
            watch, journal = self._parts()
            if watch.latest and rescue.lacks_readings(error):
                usages, table = watch.scene.usages(), watch.ledger.table()
                rescue.add_note(error, wording.last_readings(watch.latest, usages, table))
            journal.note(record=True)

    def _parts(self) -> tuple[Watch, Journal]:
        assert self._watch is not None
        assert self._journal is not None
        return self._watch, self._journal

    def _count_step(self, trainer: Trainer, batch: Any, loader: int) -> bool:
        """Return whether there is a verdict, and no other rank to wait for."""
        pace = self._pace
        pace.steps += 1
        pace.idle_since = now = perf_counter()
        if pace.steps < pace.due and now < pace.deadline:
            return False
        self._attend(trainer, batch, loader)
        return self._steps_to_agreement < 0 and bool(self._watch and self._watch.verdicts)

    @contained
    def _attend(self, trainer: Trainer, batch: Any, loader: int) -> None:
        watch, journal = self._parts()
        watch.attend()
        journal.queued[phase_of(trainer)] = watch.scene.loaders.queued_bytes(trainer, batch, loader)
        journal.note()

    @contained
    def _adopt(self, trainer: Trainer, loader: Any) -> None:
        self._parts()[0].scene.loaders.adopt(phase_of(trainer), loader)

    @contained
    def _enter(self, trainer: Trainer, phase: Phase) -> None:
        watch, journal = self._parts()
        watch.enter(phase)
        if phase == "validation":
            watch.begin_epoch(phase)
        journal.note()

    @contained
    def _begin_epoch(self, trainer: Trainer) -> None:
        self._parts()[0].begin_epoch("train")

    @contained
    def _end_epoch(self, trainer: Trainer) -> None:
        watch, journal = self._parts()
        watch.end_epoch(phase_of(trainer))
        journal.note(log=True, record=trainer.current_epoch == 0)

    @contained
    def _close(self, trainer: Trainer) -> None:
        watch, journal = self._parts()
        journal.note(record=True)
        watch.enter(None)

    def _agree(self, trainer: Trainer) -> list[str]:
        """Report the ranks' new verdicts and react to them. Return their causes."""
        causes: list[str] = []
        if self._ranks.world_size > 1 or (self._watch and self._watch.verdicts):
            self._exchange(trainer, causes)
        return causes

    @contained
    def _exchange(self, trainer: Trainer, causes: list[str]) -> None:
        ranks = self._ranks
        shares = ranks.gather(self._share())
        if ranks.world_size > 1:
            self._steps_agreed = min(2 * self._steps_agreed, *(each.patience for each in shares))
            self._steps_to_agreement = self._steps_agreed
        if self._journal:
            self._journal.neighbours = neighbours(shares, ranks.rank)
        news = [
            (n, v) for n, share in enumerate(shares) for v in share.verdicts if self._is_news(v)
        ]
        must_stop = self.on_finding == "stop" and any(v.cause != "not_checked" for _, v in news)
        checkpoint = rescue.checkpoint_path(trainer) if must_stop else None
        findings = []
        for rank, verdict in news:
            with Run.of(trainer).tolerating("could not report on memory"):
                findings.append(self._announce(trainer, verdict, shares, rank, checkpoint))
        if must_stop:
            rescue.save(trainer, checkpoint)
        for reported in findings:
            self._react(trainer, reported)
        causes += [verdict.cause for _, verdict in news]

    def _announce(
        self,
        trainer: Trainer,
        verdict: Verdict,
        shares: Sequence[Share],
        rank: int,
        checkpoint: str | None,
    ) -> Finding | None:
        alike = [n for n, s in enumerate(shares) if verdict.key in (v.key for v in s.verdicts)]
        leaks = [each for each in self._findings if each.severity == "warning"]
        if verdict.cause == "near_limit" and leaks:
            verdict.facts["Earlier"] = leaks[-1].summary
        outlook = forecasts(verdict, neighbours(shares, rank))
        self._show_forecast(trainer, outlook)
        soonest, ranks = next(iter(outlook), None), alike if len(shares) > 1 else []
        finding = wording.describe(verdict, soonest, ranks, checkpoint)
        return self._report(trainer, finding, shared=True)

    def _share(self) -> Share:
        watch, host = self._watch, socket.gethostname()
        if watch is None or watch.latest is None:
            return Share(host)
        verdicts, watch.verdicts = watch.verdicts, []
        scopes = frozenset(usage.scope for usage in watch.scene.usages())
        sizes = watch.latest.main, watch.latest.in_workers
        return Share(host, verdicts, *sizes, scopes, watch.paces(), watch.lookout.safe_steps)

    def _is_news(self, verdict: Verdict) -> bool:
        """Note a verdict, and say whether it is the first of its kind and not ignored."""
        explained = (verdict.process, f"<{verdict.measure}>")
        is_vague = verdict.holder is None and verdict.cause != "near_limit"
        if verdict.key in self._reported or (is_vague and explained in self._reported):
            return False
        self._reported.add(verdict.key)
        if verdict.cause not in ("near_limit", "not_checked"):
            self._reported.add(explained)
        return verdict.cause not in self.ignore

    @contained
    def _show_forecast(self, trainer: Trainer, outlook: Sequence[Forecast]) -> None:
        journal = self._parts()[1]
        in_ram = (each for each in outlook if each.usage.resource == "memory")
        journal.forecast = next((each for each in in_ram if not each.levels_off), journal.forecast)
        journal.note(record=True)
