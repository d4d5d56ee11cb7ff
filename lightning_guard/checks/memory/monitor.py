"""Take readings as a run goes on, and report what the ranks conclude from them."""

import math
import socket
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from os import getpid
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from lightning_guard.checks.memory import messages
from lightning_guard.checks.memory.growth.curve import ChartPoint
from lightning_guard.checks.memory.limits.forecast import (
    RankReport,
    forecasts,
    neighbours,
    reports_for_each_rank,
)
from lightning_guard.checks.memory.metrics import MemoryMetrics
from lightning_guard.checks.memory.oom import add_note, lacks_readings
from lightning_guard.checks.memory.sample.schedule import Sampler
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.verdict import Key, MemoryVerdict
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Reported, Runner
from lightning_guard.findings.fields import Phase
from lightning_guard.findings.finding import Finding

CHECKPOINT = "guard/memory-stop.ckpt"
_FIRST_AGREEMENT = 4
# A loop that makes a new Trainer and a new tracker for each round continues the same readings.
_SAMPLERS: "WeakKeyDictionary[nn.Module, Sampler]" = WeakKeyDictionary()


@dataclass
class MemoryHistory:
    """What one tracker keeps from one run to the next.

    Attributes:
        gauges: For each reported growth, the process and the measure that it explains.
    """

    reported: dict[Hashable, Reported] = field(default_factory=dict)
    gauges: dict[Key, Key] = field(default_factory=dict)
    metrics: MemoryMetrics | None = None


class MemoryMonitor(Monitor):
    """Drives a `Sampler` during one Trainer call, and reports its verdicts.

    The ranks agree here, and not in the runner, because a forecast needs all their readings.
    """

    def __init__(self, runner: Runner, history: MemoryHistory) -> None:
        super().__init__(runner)
        host, runner.reported, self._gauges = self.host, history.reported, history.gauges
        earlier = history.metrics
        known = (earlier and earlier.sampler, _SAMPLERS.get(host.module))
        idle = (each for each in known if each and each.pid == getpid() and not each.is_active)
        self._sampler = _SAMPLERS[host.module] = sampler = next(idle, None) or Sampler()
        is_same = earlier is not None and earlier.sampler is sampler
        self._metrics = history.metrics = earlier if earlier and is_same else MemoryMetrics(sampler)
        context = MemoryContext(host)
        self._loaders = context.loaders
        self._stops = runner.check.on_finding == "stop"
        if runner.check.on_finding != "warn":  # this run is just as close to the limit
            for key, (finding, _) in list(runner.reported.items()):
                if finding and finding.cause == "near_limit":
                    del runner.reported[key]
        self._steps_agreed = _FIRST_AGREEMENT
        self._steps_to_agreement = _FIRST_AGREEMENT if self.ranks.world_size > 1 else math.inf
        self._is_near_limit, self._logs_waits = False, host.has_loggers
        self._others_have_judged = self.ranks.world_size == 1
        runner.cleanup.callback(self._loaders.close)
        runner.cleanup.callback(sampler.end)
        sampler.begin(context)
        self._unwanted = () if sampler.has_device else ("before_backward",)

    def handles(self, event: str) -> bool:
        return event not in self._unwanted and super().handles(event)

    def resumed(self, batches: int, updates: int) -> None:
        self._sampler.batches += batches
        self._steps_to_agreement -= batches

    @property
    def has_judged(self) -> bool:
        """Say whether a leak would have been reported by now, and no growth is still in doubt.

        The other ranks count as they stood when all last agreed.
        """
        sampler, run_id = self._sampler, self.host.outputs.run_id
        if any(finding.run_id != run_id for finding in self._warnings):
            return False  # growth that an earlier run reported is not reported again
        return sampler.has_judged and not sampler.verdicts and self._others_have_judged

    def loader_opened(self, loader: Any) -> None:
        self._loaders.adopt(self.host.phase, loader)

    def phase_changed(self, phase: Phase) -> None:
        if self.host.first_phase == "train":
            self._sampler.enter(phase)
            if phase == "validation":
                self._sampler.begin_epoch(phase)
            self._metrics.note()

    def epoch_started(self) -> None:
        self._sampler.begin_epoch("train")

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        self._sampler.waited += perf_counter() - self._sampler.idle_since

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self.batch_started(None, batch_idx)

    def before_backward(self, loss: Tensor) -> None:
        if self._sampler.batches + 1 >= self._sampler.due:  # a reading is next
            self._sampler.before_backward()

    def batch_ended(self, batch: Any) -> None:
        is_urgent = self._count_step(batch, 0)
        self._steps_to_agreement -= 1
        if is_urgent or self._steps_to_agreement == 0:
            self._agree()
        if not self._logs_waits:
            steps = min(self._sampler.due - self._sampler.batches, self._steps_to_agreement)
            self.pause(steps - 1, self._sampler.deadline - perf_counter())

    def evaluation_batch_ended(self, batch: Any, loader_idx: int) -> None:
        if self._count_step(batch, loader_idx):
            self._agree()
            if self._stops and self._is_near_limit:
                self.host.end_evaluation()

    def evaluation_ended(self) -> None:
        if self.host.first_phase != "train":
            self.epoch_ended()

    def epoch_ended(self) -> None:
        self._sampler.end_epoch(self.host.phase)
        self._metrics.note(log=True, record=self.host.epoch == 0)
        self._agree()

    def run_ended(self, error: BaseException | None) -> None:
        if error is None:
            self._metrics.note(record=True)
            self._sampler.enter(None)
            return
        with suppress(Exception):  # never bury the user's error under one of ours
            sampler = self._sampler
            if sampler.latest and lacks_readings(error):
                usages, table = sampler.context.usages(), sampler.by_phase.table()
                add_note(error, messages.last_readings(sampler.latest, usages, table))
            self._metrics.note(record=True)

    @property
    def _warnings(self) -> list[Finding]:
        """The warnings that have not been withdrawn."""
        findings = (each.finding for each in self.runner.reported.values())
        return [finding for finding in findings if finding and finding.severity == "warning"]

    def _count_step(self, batch: Any, loader_idx: int) -> bool:
        """Take any reading that is due. Return whether a single process now has a verdict."""
        sampler = self._sampler
        sampler.batches += 1
        sampler.idle_since = now = perf_counter()
        if sampler.batches < sampler.due and now < sampler.deadline:
            return False
        sampler.attend()
        queued = self._loaders.queued_bytes(self.host, batch, loader_idx)
        self._metrics.queued[self.host.phase] = queued
        self._metrics.note()
        return self.ranks.world_size == 1 and bool(sampler.verdicts)

    def _agree(self) -> None:
        """Report the ranks' new verdicts and react to them."""
        ranks, host = self.ranks, self.host
        if ranks.world_size == 1 and not self._sampler.verdicts:
            return
        reports, own = ranks.consult(self._report_for_others(), reports_for_each_rank)
        if ranks.world_size > 1:
            self._steps_agreed = min(2 * self._steps_agreed, *(each.patience for each in reports))
            self._steps_to_agreement = self._steps_agreed
        self._metrics.hear_from(neighbours(reports, own))
        self._others_have_judged = all(s.has_judged for n, s in enumerate(reports) if n != own)
        verdicts = [(n, verdict) for n, each in enumerate(reports) for verdict in each.verdicts]
        for _, verdict in verdicts:
            if verdict.stopped and not any(verdict.stopped in each.growing for each in reports):
                with host.outputs.tolerating("could not report on memory"):
                    self._withdraw(verdict.stopped, verdict)
        news = [(n, v) for n, v in verdicts if not v.stopped and self._is_news(v)]
        self._is_near_limit = any(verdict.cause == "near_limit" for _, verdict in news)
        must_stop = self._stops and any(verdict.cause != "not_checked" for _, verdict in news)
        has_work_to_lose = must_stop and host.first_phase == "train"
        checkpoint = f"{host.outputs.log_dir}/{CHECKPOINT}" if has_work_to_lose else None
        findings = []
        for rank, verdict in news:
            with host.outputs.tolerating("could not report on memory"):
                findings.append(self._announce(verdict, reports, rank, checkpoint))
        if checkpoint:
            with host.outputs.tolerating(f"could not save a checkpoint to {checkpoint}"):
                host.save_checkpoint(checkpoint, self.ranks)
        for finding in findings:
            self.runner.react(finding)

    def _announce(
        self, verdict: MemoryVerdict, reports: list[RankReport], rank: int, checkpoint: str | None
    ) -> Finding | None:
        alike = [n for n, s in enumerate(reports) if verdict.key in (v.key for v in s.verdicts)]
        outlook = forecasts(verdict, neighbours(reports, rank))
        if any(each.usage.resource == "memory" and not each.levels_off for each in outlook):
            self._metrics.pressing.add(verdict.key)
        self._metrics.note(record=True)
        soonest, ranks = next(iter(outlook), None), alike if len(reports) > 1 else []
        return self.runner.report(
            messages.describe(verdict, soonest, ranks, checkpoint, self._warnings)
        )

    def _withdraw(self, key: Key, verdict: MemoryVerdict) -> None:
        """Say that some growth has stopped on every rank. If it resumes, it is news again."""
        if (known := self.runner.reported.get(key)) and known.finding:
            self._gauges.pop(key, None)
            self._metrics.pressing.discard(key)
            self._metrics.note(record=True)
            self.runner.report(messages.withdraw(known.finding, verdict))

    def _report_for_others(self) -> RankReport:
        sampler, machine = self._sampler, socket.gethostname()
        if (latest := sampler.latest) is None:
            return RankReport(machine)
        verdicts, sampler.verdicts = sampler.verdicts, []
        rate = sampler.reported.rate
        return RankReport(
            machine,
            verdicts,
            point=ChartPoint.of(latest, self.host.global_step),
            scopes=frozenset(usage.scope for usage in sampler.context.usages()),
            paces=sampler.paces(),
            patience=sampler.limits.safe_steps,
            growing=frozenset(sampler.reported.growing),
            rate=rate.per_second if rate else 0.0,
            has_judged=sampler.has_judged,
        )

    def _is_news(self, verdict: MemoryVerdict) -> bool:
        """Record a verdict, and say whether it is the first of its kind and not ignored."""
        gauge, reported = (verdict.process, verdict.measure), self.runner.reported
        is_vague = verdict.holder is None and verdict.cause != "near_limit"
        if verdict.key in reported or (is_vague and gauge in self._gauges.values()):
            return False
        reported[verdict.key] = Reported(None, set())
        if verdict.cause not in ("near_limit", "not_checked"):
            self._gauges[verdict.key] = gauge
        return not self.runner.ignores(verdict.cause)
