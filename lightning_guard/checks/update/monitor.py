"""The course of the update check through one run."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch.optim import Optimizer

from lightning_guard.checks.update import messages
from lightning_guard.checks.update.data.reading import MOST_BATCHES, Reading
from lightning_guard.checks.update.metrics import Metrics
from lightning_guard.checks.update.modes import EvaluationStep, LeftInEval
from lightning_guard.checks.update.tracing import Tracing
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.checks.update.weights.intent import Intent
from lightning_guard.checks.update.weights.look import LOOK_EVERY, is_look
from lightning_guard.checks.update.weights.replicas import Replicas
from lightning_guard.checks.update.weights.sample import (
    PendingNorms,
    gradients_of,
    parameters_by_name,
)
from lightning_guard.checks.update.weights.stale import PassLog, Staleness
from lightning_guard.checks.update.weights.unoptimized import Unoptimized
from lightning_guard.compat.autograd import around_backward
from lightning_guard.compat.dispatch import has_compiled_code
from lightning_guard.engine.monitor import Monitor, Reporter, contained
from lightning_guard.engine.refusals import current
from lightning_guard.engine.step import Step

_LOG_EVERY, _LOGGED_UPDATES, _LONGEST_LOG = 64, 12, 512
_SHORTEST_RUN = 6
"""At the end of a run, what has lasted for so many updates is reported."""
_LONGEST_ACCUMULATION = 4096


class UpdateMonitor(Monitor):
    """Each rank finds for itself. They exchange verdicts after batches that all of them count."""

    def __init__(self, reporter: Reporter, patience: int) -> None:
        super().__init__(reporter)
        host, self._patience = self.host, patience
        self._batches = self._updates = self._evaluations = self._openings = 0
        self._followers: dict[Optimizer, Follower] = {}
        self._stepped: list[Follower] = []
        self._after_backward: PendingNorms | None = None
        self._log: PassLog | None = None
        self._staleness, self._unoptimized = Staleness(), Unoptimized(host)
        self._left_in_eval, self._metrics = LeftInEval(host), Metrics(host)
        self._reading: Reading | None = None
        self._evaluation: EvaluationStep | None = None
        self._unwatched_loader, self._watched_loaders = False, set[int]()
        self._opens_update = self._looks_at_modes = self._has_stepped = self._has_rerun = False
        self._has_cpu_batch = False
        self._found: list[Verdict] = []
        self._settled: dict[tuple[object, ...], set[str]] = {}
        self._in_batch = ExitStack()
        self._sees_gradients = not host.parallelism.opaque_engine
        self._tracing: Tracing | None = None
        self._replicas: Replicas | None = None
        reporter.cleanup.callback(self._close)

    @contained
    def loader_opened(self, loader: Any) -> None:
        if self.host.phase == "train":
            if self._reading is None:
                self._openings += 1
                if self._openings.bit_count() > 1:  # loaders that are made anew for each epoch
                    return
                self._reading = Reading(self.host, self.ranks)
            self._reading.tap(loader)

    @contained
    def training_started(self) -> None:
        host, parallelism = self.host, self.host.parallelism
        self._scaler, self._opens_update = host.scaler, True
        are_equal = parallelism.is_replicated and not parallelism.may_drift and host.world_size > 1
        self._replicas = Replicas(host, self.ranks) if are_equal else None
        if not self._openings:  # the loaders are an earlier run's
            self._openings, self._reading = 1, Reading(host, self.ranks)
        if engine := parallelism.opaque_engine:
            self._publish(Verdict(Reason.OPAQUE_ENGINE, figures={"engine": engine}))

    @contained
    def batch_moving(self, batch: Any) -> None:
        if self._reading and self.host.phase == "train":
            self._read(batch)
            self._has_cpu_batch = True

    @contained
    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if self._reading and not self._has_cpu_batch:
            self._read(batch)
        if self._opens_update and self._sees_gradients:
            self._open_update()
        if self._log and self.host.updates_in_step:  # a step may call `backward` directly
            self._in_batch.close()
            self._in_batch.enter_context(around_backward(self._pass_begins, self._pass_ends))
        if self._tracing and self._tracing.is_busy:
            self._tracing.batch_started(batch, batch_idx)

    @contained
    def step_started(self, step: Step, batch: Any) -> None:
        if step.is_training:
            if self._looks_at_modes:
                self._left_in_eval.step_started()
        elif self._unwatched_loader and self._has_stepped:  # by then we know what is compiled
            self._evaluation = EvaluationStep(self.host, batch, is_visible=not has_compiled_code())

    def before_backward(self) -> None:
        if self._log and not self.host.updates_in_step:
            self._pass_begins()

    @contained
    def after_backward(self) -> None:
        if self._log and not self.host.updates_in_step:
            self._log.after_backward()
        if self._scaler is not None and self._sees_gradients and not self.host.is_accumulating:
            counts = [each.updates for each in self._followers.values()]
            if not counts or any(map(is_look, counts)):
                gradients = gradients_of(dict(self.host.module.named_parameters()))
                self._after_backward = PendingNorms.of(self.host, gradients)

    @contained
    def step_ended(self, step: Step, output: Any) -> None:
        self._has_stepped = True
        if step.is_training and self._looks_at_modes:
            self._looks_at_modes, all_rests = False, [f.rests for f in self._followers.values()]
            learning = (name for rests in all_rests for name in rests.learning)
            self._keep(filter(None, [self._left_in_eval.step_ended(learning)]))
        elif evaluation := self._evaluation:
            self._evaluation, self._unwatched_loader = None, False
            evaluation.close()
            if evaluation.needs_rerun and not self._has_rerun:
                self._has_rerun = True
                self._keep(evaluation.rerun(step))
            self._keep(evaluation.verdicts())

    @contained
    def before_update(self, optimizer: Optimizer) -> None:
        if not self._sees_gradients or optimizer not in self.host.optimizers:
            return
        if self._tracing is None:  # by now lazy parameters exist, and targets have been copied
            self._tracing = Tracing(self.host, self._intent, self._patience)
        if (follower := self._followers.get(optimizer)) is None:
            follower = self._followers[optimizer] = Follower(self.host, optimizer)
        if self._log:
            self._log.before_update(optimizer)
        if self._tracing.is_busy:
            self._tracing.before_update(optimizer)
        if follower not in self._stepped:
            if not self._stepped and is_look(self._updates):
                self._look_for_unoptimized(self._updates)
            self._stepped.append(follower)
            follower.before_update(self._after_backward)

    @contained
    def batch_ended(self, batch: Any) -> None:
        self._batches += 1
        self._has_cpu_batch, self._after_backward = False, None
        if self._tracing and self._tracing.is_busy:
            self._tracing.batch_ended()
            self._keep(self._tracing.verdicts(self._patience))
        self._in_batch.close()
        if self._stepped:
            self._end_update()
        elif not self._updates and self._sees_gradients and is_look(self._batches - 1):
            self._look_for_unoptimized(self._batches - 1)
            self._judge_unoptimized(math.inf, _LONGEST_ACCUMULATION)
        if self._reading and self._reading.batches >= MOST_BATCHES:
            self._end_reading()
        if self.ranks.world_size == 1:
            self._exchange()
        elif self._is_exchange_due():
            self._exchange()
            if self._replicas:
                self._replicas.take()

    @contained
    def evaluation_started(self) -> None:
        self._close_batch()
        self._evaluations += 1
        self._watched_loaders.clear()

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        # Dropout in `predict` is the usual way to Monte Carlo dropout.
        is_due = self._evaluations.bit_count() == 1 and self.host.phase != "predict"
        if is_due and self._sees_gradients and loader_idx not in self._watched_loaders:
            self._watched_loaders.add(loader_idx)
            self._unwatched_loader = True

    @contained
    def evaluation_ended(self) -> None:
        self._unwatched_loader = False
        if self._evaluations.bit_count() == 1:
            # Only an end needs all ranks, and some programs evaluate on one.
            self._exchange(is_alone=self.reporter.check.on_finding == "warn")

    @contained
    def epoch_ended(self) -> None:
        self._close_batch()
        if self._reading:
            self._end_reading()
        if not self._updates:
            self._judge_unoptimized(math.inf, self._patience)
        if self.host.epoch == 0 or self.ranks.world_size == 1:
            self._exchange()
        if self.host.epoch == 0:
            self._metrics.flush()

    @contained
    def training_ended(self) -> None:
        self._close_batch()
        least = _SHORTEST_RUN if self._updates <= self._patience + LOOK_EVERY else self._patience
        for follower in self._followers.values():
            for look in follower.read():
                self._metrics.add(look)
            self._keep(follower.stalls.verdicts(least))
        if self._tracing:
            self._keep(self._tracing.verdicts(least))
        if self._log:
            self._keep(self._staleness.verdicts(self._log))
        self._judge_unoptimized(least, least)
        self._metrics.flush()
        self._exchange()

    @cached_property
    def _intent(self) -> Intent:
        return Intent(self.host)

    def _read(self, batch: Any) -> None:
        assert self._reading is not None
        if self._reading.batches or not self.host.training_step(0).draws_batches:
            self._reading.add(batch)
        elif self._reading.has_several_sources:
            self._publish(Verdict(Reason.DRAWN_BATCHES))

    def _end_reading(self) -> None:
        reading, self._reading = self._reading, None
        assert reading is not None
        reading.close()
        self._keep(reading.verdicts())

    def _open_update(self) -> None:
        host, self._opens_update = self.host, False
        self._looks_at_modes = is_look(self._updates)
        place = self._updates % _LOG_EVERY
        if place == 0:
            self._log = PassLog(host, parameters_by_name(host.module, host.optimizers))
        elif place == _LOGGED_UPDATES:
            self._end_log()

    @contained
    def _pass_begins(self) -> None:
        if self._log and not current.is_running:
            self._log.before_backward()
            if len(self._log.events) > _LONGEST_LOG:
                self._end_log()

    @contained
    def _pass_ends(self) -> None:
        if self._log and not current.is_running:
            self._log.after_backward()

    def _end_log(self) -> None:
        log, self._log = self._log, None
        self._keep(self._staleness.verdicts(log) if log else ())

    def _end_update(self) -> None:
        assert self._tracing is not None
        stepped, self._stepped, self._opens_update = self._stepped, [], True
        self._updates += 1
        for follower in stepped:
            for look in follower.after_update() if follower.has_work else ():
                self._metrics.add(look)
                self._keep(follower.stalls.verdicts(self._patience))
                self._keep(self._tracing.verdicts(self._patience))
                others = [each for each in self._followers.values() if each is not follower]
                self._tracing.plan(follower, others, self._updates)
        if is_look(self._updates - 2):
            self._judge_unoptimized(self._patience, 2 * self._patience)

    def _look_for_unoptimized(self, now: int) -> None:
        optimizers = self.host.optimizers
        self._followers = {each: f for each, f in self._followers.items() if each in optimizers}
        if now == 0:  # what was counted in batches is now counted in updates
            self._unoptimized = Unoptimized(self.host)
        self._unoptimized.look(now, self._followers)

    def _judge_unoptimized(self, least: float, least_in_optimizer: float) -> None:
        self._unoptimized.read()
        for verdict in filter(self._is_new, self._unoptimized.verdicts(least, least_in_optimizer)):
            names, verdict.parameters = (
                verdict.parameters,
                self._intent.undeclared(verdict.parameters),
            )
            self._settled.setdefault(_key_of(verdict), set()).update(
                set(names) - set(verdict.parameters)
            )
            self._keep([verdict] if verdict.parameters else [])

    def _is_exchange_due(self) -> bool:
        updates, rest = divmod(self._batches, self.host.accumulation)
        return rest == 0 and is_look(updates)

    def _keep(self, verdicts: Iterable[Verdict]) -> None:
        self._found += filter(self._is_new, verdicts)

    def _is_new(self, verdict: Verdict) -> bool:
        settled = self._settled.get(_key_of(verdict))
        return settled is None or not settled.issuperset(verdict.parameters)

    def _exchange(self, *, is_alone: bool = False) -> None:
        found, self._found = self._found, []
        by_rank = {self.host.rank: found}
        if self.ranks.world_size > 1 and not is_alone:
            replicas = self._replicas
            sent = self.ranks.gather((found, replicas.digest() if replicas else None))
            by_rank = {rank: verdicts for rank, (verdicts, _) in enumerate(sent)}
            if replicas and (verdict := replicas.verdict([digest for _, digest in sent])):
                by_rank[0].append(verdict)
        for rank, verdicts in by_rank.items():
            for verdict in verdicts:
                self._publish(verdict, rank)

    def _publish(self, verdict: Verdict, rank: int = 0) -> None:
        if self._is_new(verdict):
            host = self.host
            self._settled.setdefault(_key_of(verdict), set()).update(verdict.parameters)
            position = host.position(host.batch_idx if host.phase == "train" else None)
            position["rank"] = rank
            named = parameters_by_name(host.module, host.optimizers)
            self._metrics.flush()
            self.reporter.react(self.reporter.report(messages.describe(verdict, named, position)))

    def _close_batch(self) -> None:
        """A batch that a hook has called off does not end."""
        if self._tracing:
            self._tracing.close()
        self._in_batch.close()

    def _close(self) -> None:
        self._close_batch()
        for part in self._left_in_eval, self._reading, self._evaluation:
            if part is not None:
                part.close()


def _key_of(verdict: Verdict) -> tuple[object, ...]:
    return verdict.reason, *((verdict.site.file, verdict.site.line) if verdict.site else ())
