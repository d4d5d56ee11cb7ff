"""The course of the check through one run: what is still to be looked at, and on which batch."""

import math
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from time import monotonic
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.averaging.across_batches import CountsAcrossBatches
from lightning_guard.checks.gradient.averaging.divisors import PlainLoss
from lightning_guard.checks.gradient.averaging.outside import ABOUT_SCALE, OutsideFactors, Weighting
from lightning_guard.checks.gradient.averaging.real_step import (
    Overflowed,
    RealUpdate,
    Unexplained,
    rank_mismatch,
)
from lightning_guard.checks.gradient.averaging.windows import Windows
from lightning_guard.checks.gradient.batch_check import BatchCheck, Settings
from lightning_guard.checks.gradient.metrics import Metrics
from lightning_guard.checks.gradient.verdict import Topic, Verdict
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import Monitor, Reporter, contained
from lightning_guard.engine.step import Step
from lightning_guard.findings import terminal
from lightning_guard.findings.finding import Position

_MOST_TRIES = 5
_SINGLES_CHECKED = 3
_LONGEST_MANUAL_WINDOW = 256
_MOST_OVERFLOWS = 40
"""A GradScaler needs about half as many steps to find its scale."""


class _Question(Enum):
    """A pass is held back until none of these is open."""

    BATCH = "batch"
    """The last batch gave no verdict, and the next one is to be tried."""
    COUNTS = "counts"
    """Do the batches and ranks of one update divide by the same counts?"""
    UPDATE = "update"
    """Is a real update's gradient the mean of its backward passes?"""
    RANKS = "ranks"
    """Do all ranks apply the same gradient?"""

    @property
    def topic(self) -> Topic:
        return cast(Topic, self.value)


class GradientMonitor(Monitor):
    """With several ranks, all take the same course, because all act on the same verdicts."""

    def __init__(
        self, reporter: Reporter, settings: Settings, every_n_steps: int | None, metrics: Metrics
    ) -> None:
        super().__init__(reporter)
        self._settings, self._every_n_steps, self._metrics = settings, every_n_steps, metrics
        self._open: set[_Question] = set()
        self._due_at: float = 0
        self._held: tuple[Verdict, Position] | None = None
        self._tries, self._seconds_spent, self._overflows = 0, 0.0, 0
        self._has_accumulated = self._is_new_epoch = self._has_judged = False
        self._counts: CountsAcrossBatches | None = None
        self._plain_loss: PlainLoss | None = None
        self._has_updated, self._is_manual = True, self.host.is_manual
        self._last_objective, self._was_single = 0, False
        self._windows = Windows() if self._is_manual else None
        self._outside: OutsideFactors | None = None
        self._unconfirmed: list[tuple[Verdict, Position]] = []
        self._update: RealUpdate | None = None
        self._replicated: list[nn.Parameter] = []
        self._compared: set[tuple[int, int, int]] = set()
        self._reported: set[tuple[object, ...]] = set()
        reporter.cleanup.callback(self._drop_update)

    @property
    def has_judged(self) -> bool:
        return self._has_judged

    @contained
    def epoch_started(self) -> None:
        if self.ranks.world_size > 1 and self.host.parallelism.is_replicated:
            self._replicated = list(self.host.module.parameters())
        self._is_new_epoch = True

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if (objective := self.host.objective) > self._last_objective:
            self._last_objective, self._due_at = objective, 0
        if self._open or self._unconfirmed or self._is_new_epoch or self._due_at < math.inf:
            self._look_at(batch, batch_idx)

    def batch_ended(self, batch: Any) -> None:
        is_busy = self._open or self._unconfirmed or self._update or self._is_new_epoch
        # Hand-written windows are counted, and a change of what DDP trains is compared.
        if not (is_busy or self._is_manual or self._replicated):
            self.pause(self._due_at - self.host.global_step)

    def before_backward(self, loss: Tensor) -> None:
        if self._windows:
            self.reporter.safely(self._windows.add_pass, loss)
        if self._update:
            self.reporter.safely(self._update.before_backward, self.host.total_batch_idx)

    def after_backward(self) -> None:
        if self._update:
            self._end_backward(self._update)

    def gradients_ready(self, optimizer: Optimizer) -> None:
        self._has_updated = True
        if self._outside:
            self._judge_loops_update(self._outside)
        elif self._update and self._is_manual:
            self._judge_own_update(self._update, Weighting(1, len(self._update.batches)))
        if self._windows:
            self._judge_window(self._windows)
        if self._replicated:
            self._compare_ranks(optimizer)

    @contained
    def epoch_ended(self) -> None:
        host = self.host
        batches, full = host.batch_idx + 1, host.accumulation
        is_complete = host.is_last_batch or batches == host.epoch_length("train")
        if is_complete and (short := batches % full) and not (host.is_trial or host.is_exact):
            reason = messages.SHORT_EPOCH if batches < full else messages.SHORT_WINDOW
            verdict = reason(short=short, full=full, share=short / full)
            if _Question.BATCH not in self._open and _key_of(verdict) not in self._reported:
                self._release()
            self._publish(verdict, host.position())

    @contained
    def training_ended(self) -> None:
        self._end_counts(None)
        self._release()
        self._confirm(Weighting())

    @contained
    def _look_at(self, batch: Any, batch_idx: int) -> None:
        host, self._is_new_epoch = self.host, False
        if host.accumulation > 1 and not self._has_accumulated:  # any epoch can switch it on
            self._has_accumulated, self._due_at = True, 0
        is_due, opens_window = host.global_step >= self._due_at, batch_idx % host.accumulation == 0
        if self._is_manual:
            opens_window, self._has_updated = self._has_updated, False
        if (is_due or self._counts) and not self.ranks.any(batch is None):
            check = BatchCheck.in_training(host, self.ranks, self._settings, batch, batch_idx)
            with terminal.progress(messages.IN_PROGRESS):
                if is_due:
                    self._check(check, host.position(batch_idx))
                if self._counts:
                    alarm = self._counts.look(check, is_new=opens_window)
                    self._plain_loss = self._counts.plain_loss
                    if alarm or self._counts.is_done:
                        self._end_counts(alarm)
        if self._update and len(self._update.batches) > _LONGEST_MANUAL_WINDOW:
            self._drop_update()
            self._answer(_Question.UPDATE, None, is_tested=False)
        if opens_window:
            self._drop_update()  # it stays open if its last batch had no loss
            if _Question.UPDATE in self._open:
                self._update = RealUpdate(host.module, self.ranks)
        if not self._open:
            self._release()
        if host.weigh_next_loss and (self._open or self._unconfirmed):
            self._follow_factors()

    def _follow_factors(self) -> None:
        self._outside = outside = self._outside or OutsideFactors(self.host, self.ranks)
        if len(outside) <= _LONGEST_MANUAL_WINDOW:
            outside.batch_started()
        else:
            self._confirm(Weighting())

    def _check(self, check: BatchCheck, position: Position) -> None:
        if _Question.BATCH not in self._open:
            self._release()
            self._tries, self._seconds_spent = 0, 0.0
        self._tries += 1
        obstacle = _lasting_obstacle(self.host, check.step)
        verdict = obstacle or self._common_verdict(check)
        self._metrics.log(self.host, verdict, is_periodic=self._every_n_steps is not None)
        self._held = verdict, position
        host = self.host
        is_averaged = bool(self._replicated) or host.accumulation > 1
        wants_more = verdict.is_single and not (is_averaged or self._is_manual)
        most = _MOST_TRIES if verdict.reason.may_retry else _SINGLES_CHECKED * wants_more
        if self._tries < most:
            self._open.add(_Question.BATCH)
            return
        self._open.discard(_Question.BATCH)
        self._due_at = math.inf
        if self._every_n_steps and (verdict.cause != "not_checked" or verdict.reason.may_retry):
            self._due_at = self.host.global_step + self._every_n_steps
        # A manual step may accumulate by itself. With several optimizers we cannot follow that.
        may_accumulate = self._is_manual and len(host.optimizers) == 1 and verdict.has_fixed_weights
        verdict.left_out += ["update"] * (self._is_manual and not may_accumulate)
        if (is_averaged or may_accumulate) and not obstacle:
            self._compared.clear()
            if verdict.has_fixed_weights:
                self._counts = CountsAcrossBatches(host, verdict, check.traits)
            else:
                verdict.left_out.append("counts")
            questions = {
                _Question.UPDATE: may_accumulate or not self._is_manual,
                _Question.RANKS: self._replicated,
                _Question.COUNTS: self._counts,
            }
            self._open.update(filter(questions.get, questions))
        if not verdict.passed:
            self._release()

    def _common_verdict(self, check: BatchCheck) -> Verdict:
        """Return the gravest of the ranks' verdicts."""
        began = monotonic()
        own = replace(check.verdict(self._seconds_spent), rank=self.ranks.rank)
        gravest = self.ranks.reduce(own, _graver)
        self._seconds_spent += monotonic() - began
        return gravest

    @contained
    def _end_backward(self, update: RealUpdate) -> None:
        update.close()
        if not (self.host.is_accumulating or self._is_manual):
            self._update = None
            self._ask(_Question.UPDATE, update.verdict)

    @contained
    def _judge_loops_update(self, outside: OutsideFactors) -> None:
        self._outside, weighting = None, outside.weighting()
        if self._update:
            self._judge_own_update(self._update, weighting)
        self._confirm(weighting)

    def _confirm(self, weighting: Weighting) -> None:
        """Report the alarms that have waited to see what the loop does to the loss."""
        waiting, self._unconfirmed = self._unconfirmed, []
        for verdict, position in waiting:
            is_true = weighting.confirms(verdict.cause)
            self._report(verdict if is_true else messages.WEIGHTED_OUTSIDE(), position)

    @contained
    def _judge_own_update(self, update: RealUpdate, outside: Weighting) -> None:
        """Judge the first update of a manual step, which has now shown how long its window is."""
        self._drop_update()
        batches, loss = self.ranks.first((len(update.batches), self._plain_loss))
        if batches > 1:
            scale = self.host.scaler.get_scale() if self.host.scaler else 1
            self._ask(_Question.UPDATE, lambda: update.undivided(loss, batches, scale, outside))
            return
        self._was_single = True
        if not self._replicated:  # nothing is averaged
            self._counts = None
            self._open.discard(_Question.COUNTS)
        self._open.discard(_Question.UPDATE)
        self._answer(_Question.UPDATE, None)

    @contained
    def _judge_window(self, windows: Windows) -> None:
        alarm, host = windows.end_update(), self.host
        if len(host.optimizers) > 1 or self._last_objective:  # passes are not batches then
            self._windows = None
        elif alarm:
            self._report(alarm, host.position(host.batch_idx))
        elif windows.length > 1 and self._was_single and not self._has_accumulated:
            # A counter that starts at 0 makes the first update after one batch.
            self._has_accumulated, self._due_at = True, 0

    def _end_counts(self, alarm: Verdict | None) -> None:
        counts, self._counts = self._counts, None
        if counts is not None:
            if self._held and counts.is_cut_short:
                self._held[0].left_out.append("later_counts")
            self._answer(_Question.COUNTS, alarm or counts.slight, is_tested=counts.has_compared)

    @contained
    def _compare_ranks(self, optimizer: Optimizer) -> None:
        """Compare at each optimizer's first step with each set of trainable weights."""
        trainable = hash(tuple([parameter.requires_grad for parameter in self._replicated]))
        key = id(optimizer), len(optimizer.param_groups), trainable
        if key not in self._compared:
            module, own = self.host.module, self.host.parallelism.unaveraged
            stepped = {p for group in optimizer.param_groups for p in group["params"]}
            names = [
                name for name, p in module.named_parameters() if p in stepped and name not in own
            ]
            if self._ask(_Question.RANKS, lambda: rank_mismatch(module, names, self.ranks)):
                self._compared.add(key)

    def _ask(self, question: _Question, judge: Callable[[], Verdict | None]) -> bool:
        """Return whether the question is settled. A gradient that overflowed leaves it open."""
        alarm = None
        try:
            alarm = judge()
        except Unexplained:
            self._answer(question, None, is_tested=False)
            return True
        except Overflowed:
            self._overflows += 1
            if self._overflows < _MOST_OVERFLOWS:
                return False
        self._answer(question, alarm, is_tested=bool(alarm) or self._overflows < _MOST_OVERFLOWS)
        return True

    def _answer(self, question: _Question, alarm: Verdict | None, is_tested: bool = True) -> None:
        """Close a question. An alarm takes the place of the pass for the update's first batch."""
        held = self._held[0] if self._held else None
        if held and question in self._open:
            (held.also_tested if is_tested else held.left_out).append(question.topic)
        self._open.discard(question)
        if alarm is not None and (alarm.is_alarm or (held and held.passed)):
            if held and held.passed:
                smaller = [
                    row for row in held.table if all(row["size"] < r["size"] for r in alarm.table)
                ]
                alarm.table, self._held = smaller + alarm.table, None
            alarm.rank = alarm.rank or 0
            self._metrics.log(self.host, alarm, is_periodic=self._every_n_steps is not None)
            self._publish(alarm, self.host.position(self.host.batch_idx))
        if not self._open:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            unanswered = self._open - {_Question.BATCH}
            held[0].left_out += [each.topic for each in _Question if each in unanswered]
            self._publish(*held)

    def _publish(self, verdict: Verdict, position: Position) -> None:
        if self.host.weigh_next_loss and verdict.cause in ABOUT_SCALE:
            self._unconfirmed.append((verdict, position))
        else:
            self._report(verdict, position)

    def _report(self, verdict: Verdict, position: Position) -> None:
        """Report a verdict that every rank has. Only a check's own note is reported again."""
        if verdict.is_alarm or verdict.cause == "short_window":
            if _key_of(verdict) in self._reported:
                return
            self._reported.add(_key_of(verdict))
        self._has_judged |= verdict.cause != "short_window"
        self.reporter.react(self.reporter.report(messages.describe(verdict, position)))

    def _drop_update(self) -> None:
        if self._update:
            self._update.close()
        self._update = None


def _graver(*verdicts: Verdict) -> Verdict:
    gravest = max(verdicts, key=lambda v: (v.is_alarm, not v.passed, v.is_weighted))
    return replace(gravest, has_fixed_weights=all(v.has_fixed_weights for v in verdicts))


def _key_of(verdict: Verdict) -> tuple[object, ...]:
    return verdict.cause, *(verdict.site.fields().values() if verdict.site else [verdict.module])


def _lasting_obstacle(host: Host, step: Step) -> Verdict | None:
    if engine := host.parallelism.opaque_engine:
        return messages.OPAQUE(engine=engine)
    if step.is_sharded:
        return messages.SHARDED()
    return messages.DRAWS_BATCHES() if step.draws_batches else None
