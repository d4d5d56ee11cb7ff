"""Decide on which batch the gradient is probed, and follow the real updates after it."""

import math
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.checks.gradient.averaging.across_batches import CountsAcrossBatches
from lightning_guard.checks.gradient.averaging.divisors import PlainLoss
from lightning_guard.checks.gradient.averaging.outside import ABOUT_SCALE, OutsideFactors, Weighting
from lightning_guard.checks.gradient.averaging.real_step import (
    Overflowed,
    RealUpdate,
    Unexplained,
    rank_mismatch,
)
from lightning_guard.checks.gradient.averaging.windows import Windows, short_window
from lightning_guard.checks.gradient.batch_check import IN_PROGRESS, BatchCheck, Settings
from lightning_guard.checks.gradient.metrics import GradientMetrics
from lightning_guard.checks.gradient.verdict import GradientVerdict, unchecked
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step
from lightning_guard.findings import terminal
from lightning_guard.findings.fields import Position

_MOST_TRIES = 5
_SINGLES_CHECKED = 3
_LONGEST_MANUAL_WINDOW = 256
_MOST_OVERFLOWS = 40
"""How many non-finite gradients to wait out. A GradScaler finds its scale in about half."""

# What is tested after the probes, in the words of the note on a pass.
_COUNTS = "the loss's counts across the batches and ranks of an update"
_UPDATE = "the gradient of a real update"
_RANKS = "that the ranks apply the same gradient"


class GradientMonitor(Monitor):
    """Probes the first batch, and holds back a pass until the tests of averaging have ended.

    With several ranks, all take the same course, because all act on the same verdicts.
    """

    def __init__(
        self,
        runner: Runner,
        settings: Settings,
        every_n_steps: int | None,
        metrics: GradientMetrics,
    ) -> None:
        super().__init__(runner)
        self._settings, self._every_n_steps, self._metrics = settings, every_n_steps, metrics
        self._held: GradientVerdict | None = None  # the probes' verdict, until it is reported
        self._open_tests: list[str] = []
        self._due_at: float = 0  # the global step of the next probe
        self._tries, self._seconds_spent, self._overflows = 0, 0.0, 0
        self._has_accumulated = self._has_judged = self._was_single = False
        self._has_updated, self._last_objective = True, 0
        self._counts: CountsAcrossBatches | None = None
        self._plain_loss: PlainLoss | None = None
        self._windows = Windows() if self.host.is_manual else None
        self._outside: OutsideFactors | None = None
        self._unconfirmed: list[GradientVerdict] = []  # alarms that the user's loop may refute
        self._update: RealUpdate | None = None
        self._replicated: list[nn.Parameter] = []  # the parameters that DDP keeps on every rank
        self._compared: set[tuple[int, int, int]] = set()

    @property
    def has_judged(self) -> bool:
        return self._has_judged

    def epoch_started(self) -> None:
        if self.ranks.world_size > 1 and self.host.parallelism.is_replicated:
            self._replicated = list(self.host.module.parameters())

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        host = self.host
        if host.objective > self._last_objective:
            self._last_objective, self._due_at = host.objective, 0
        if host.accumulation > 1 and not self._has_accumulated:  # any epoch can switch it on
            self._has_accumulated, self._due_at = True, 0
        opens_window = self._has_updated if host.is_manual else batch_idx % host.accumulation == 0
        is_due, self._has_updated = host.global_step >= self._due_at, False
        if (is_due or self._counts) and not self.ranks.any(batch is None):
            check = BatchCheck.in_training(host, self.ranks, self._settings, batch, batch_idx)
            with terminal.progress(IN_PROGRESS):
                if is_due:
                    self._probe(check, host.position(batch_idx))
                if self._counts:
                    alarm = self._counts.add(check, is_new=opens_window)
                    self._plain_loss = self._counts.plain_loss
                    if alarm or self._counts.is_done:
                        self._end_counts(alarm)
        if self._update and len(self._update.batches) > _LONGEST_MANUAL_WINDOW:
            self.close()
            self._end_test(_UPDATE, None, is_tested=False)
        if opens_window:
            self.close()  # the test stays open if its last batch had no loss
            if _UPDATE in self._open_tests:
                self._update = RealUpdate(host.module, self.ranks)
        if not self._is_testing:
            self._release()
        if host.weigh_next_loss and (self._is_testing or self._unconfirmed):
            self._outside = outside = self._outside or OutsideFactors(host, self.ranks)
            if len(outside) <= _LONGEST_MANUAL_WINDOW:
                outside.batch_started()
            else:
                self._confirm(Weighting())

    def before_backward(self, loss: Tensor) -> None:
        if self._windows:
            self._windows.add_pass(loss)
        if self._update:
            self._update.before_backward(self.host.total_batch_idx)

    def after_backward(self) -> None:
        if update := self._update:
            update.close()
            if not (self.host.is_accumulating or self.host.is_manual):
                self._update = None
                self._test(_UPDATE, update.verdict)

    def gradients_ready(self, optimizer: Optimizer) -> None:
        outside, self._outside, self._has_updated = self._outside, None, True
        weighting = outside.weighting() if outside else None
        if self._update and self.host.is_manual:
            self._test_manual_update(self._update, weighting)
        if weighting:
            self._confirm(weighting)
        if self._windows:
            self._test_window(self._windows)
        if self._replicated:
            self._compare_ranks(optimizer)

    def batch_ended(self, batch: Any) -> None:
        # Manual accumulation, and the set of parameters that DDP trains, can change at any step.
        is_busy = self._is_testing or self._unconfirmed or self._update
        if not (is_busy or self.host.is_manual or self._replicated):
            self.pause(self._due_at - self.host.global_step)

    def epoch_ended(self) -> None:
        host = self.host
        batches = host.batch_idx + 1
        is_complete = host.is_last_batch or batches == host.epoch_length("train")
        if is_complete and batches % host.accumulation and not (host.is_trial or host.is_exact):
            verdict = replace(short_window(batches, host.accumulation), position=host.position())
            if self.runner.is_new(verdict):
                if not self._tries:
                    self._release()
                self._report(verdict)

    def training_ended(self) -> None:
        self._end_counts(None)
        self._release()
        self._confirm(Weighting())

    def close(self) -> None:
        if self._update:
            self._update.close()
        self._update = None

    @property
    def _is_testing(self) -> bool:
        """Whether another batch is to be probed, or a test of averaging is still open."""
        return bool(self._tries or self._open_tests)

    def _probe(self, check: BatchCheck, position: Position) -> None:
        host, began = self.host, monotonic()
        if not self._tries:
            self._release()
            self._seconds_spent = 0.0
        verdict = obstacle = _lasting_obstacle(host, check.step)
        if verdict is None:
            own = replace(check.verdict(self._seconds_spent), fields={"rank": self.ranks.rank})
            verdict = self.ranks.reduce(own, _graver)
        self._log(verdict)
        self._held, verdict.position = verdict, position
        self._tries += 1
        self._seconds_spent += monotonic() - began
        is_averaged = bool(self._replicated) or host.accumulation > 1
        wants_more = verdict.is_single and not (is_averaged or host.is_manual)
        if self._tries < (_MOST_TRIES if verdict.may_retry else _SINGLES_CHECKED * wants_more):
            return
        self._tries, self._due_at = 0, math.inf
        if self._every_n_steps and (verdict.cause != "not_checked" or verdict.may_retry):
            self._due_at = host.global_step + self._every_n_steps
        # A manual step may accumulate by itself. With several optimizers we cannot follow that.
        may_accumulate = host.is_manual and len(host.optimizers) == 1 and verdict.has_fixed_weights
        verdict.left_out += [_UPDATE] * (host.is_manual and not may_accumulate)
        if (is_averaged or may_accumulate) and not obstacle:
            self._compared.clear()
            if verdict.has_fixed_weights:
                self._counts = CountsAcrossBatches(host, verdict, check.traits)
            else:
                verdict.left_out.append(_COUNTS)
            can_follow = may_accumulate or not host.is_manual
            tests = {_COUNTS: self._counts, _UPDATE: can_follow, _RANKS: self._replicated}
            self._open_tests = list(filter(tests.get, tests))
        if not verdict.passed:
            self._release()

    def _end_counts(self, alarm: GradientVerdict | None) -> None:
        counts, self._counts = self._counts, None
        if counts is not None:
            if self._held and counts.is_cut_short:
                self._held.left_out.append("the counts of the window's later batches")
            self._end_test(_COUNTS, alarm or counts.slight, is_tested=counts.has_compared)

    def _test_manual_update(self, update: RealUpdate, weighting: Weighting | None) -> None:
        """Judge the first update of a manual step, which has now shown how long its window is."""
        self.close()
        batches, loss = self.ranks.first((len(update.batches), self._plain_loss))
        if batches > 1:
            host, outside = self.host, weighting or Weighting(1, len(update.batches))
            scale, clips = host.scaler.get_scale() if host.scaler else 1, host.only_clips
            self._test(_UPDATE, lambda: update.undivided(loss, batches, scale, outside, clips))
            return
        self._was_single = True
        if self._replicated:
            self._open_tests = [each for each in self._open_tests if each != _UPDATE]
        else:  # nothing is averaged
            self._counts, self._open_tests = None, []
        if not self._is_testing:
            self._release()

    def _test_window(self, windows: Windows) -> None:
        alarm, host = windows.end_update(), self.host
        if len(host.optimizers) > 1 or self._last_objective:  # passes are not batches then
            self._windows = None
        elif alarm and host.is_window_cut_short:
            note = replace(alarm, cause="short_window", severity="note", position=host.position())
            if self.runner.is_new(note):
                self._report(note)
        elif alarm:
            self._report(replace(alarm, position=host.position(host.batch_idx)))
        elif windows.length > 1 and self._was_single and not self._has_accumulated:
            # A counter that starts at 0 makes the first update after one batch.
            self._has_accumulated, self._due_at = True, 0

    def _compare_ranks(self, optimizer: Optimizer) -> None:
        """Compare at each optimizer's first step with each set of trainable weights."""
        trainable = hash(tuple([parameter.requires_grad for parameter in self._replicated]))
        key = id(optimizer), len(optimizer.param_groups), trainable
        if key not in self._compared:
            module, own = self.host.module, self.host.parallelism.unaveraged
            stepped = {p for group in optimizer.param_groups for p in group["params"]}
            names = [n for n, p in module.named_parameters() if p in stepped and n not in own]
            if self._test(_RANKS, lambda: rank_mismatch(module, names, self.ranks)):
                self._compared.add(key)

    def _test(self, test: str, judge: Callable[[], GradientVerdict | None]) -> bool:
        """Return whether the test has ended. A gradient that overflowed leaves it open."""
        try:
            self._end_test(test, judge())
        except Unexplained:
            self._end_test(test, None, is_tested=False)
        except Overflowed:
            self._overflows += 1
            if self._overflows < _MOST_OVERFLOWS:
                return False
            self._end_test(test, None, is_tested=False)
        return True

    def _end_test(self, test: str, found: GradientVerdict | None, is_tested: bool = True) -> None:
        """Add a test to the pass that is held back, or let what it has found take its place."""
        held = self._held
        if test in self._open_tests:
            self._open_tests.remove(test)
            if held:
                (held.also_tested if is_tested else held.left_out).append(test)
        if found is not None and (found.is_alarm or (held and held.passed)):
            if held and held.passed:
                least = min((row["size"] for row in found.table), default=math.inf)
                found.table = [row for row in held.table if row["size"] < least] + found.table
                self._held = None
            self._log(found)
            found.position = self.host.position(self.host.batch_idx) | {"rank": 0}
            self._publish(found)
        if not self._is_testing:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        if held:
            held.left_out += self._open_tests
            self._publish(held)

    def _publish(self, verdict: GradientVerdict) -> None:
        if self.host.weigh_next_loss and verdict.cause in ABOUT_SCALE:
            self._unconfirmed.append(verdict)
        else:
            self._report(verdict)

    def _confirm(self, weighting: Weighting) -> None:
        """Report the alarms that have waited to see what the loop does to the loss."""
        waiting, self._unconfirmed = self._unconfirmed, []
        for verdict in waiting:
            note = unchecked(
                "the step's loss is no plain mean over the update's samples, but the loop "
                "multiplies it by a factor that may correct this",
                "Apply that factor where the step computes its loss.",
            )
            is_true = weighting.confirms(verdict.cause)
            self._report(verdict if is_true else replace(note, position=verdict.position))

    def _report(self, verdict: GradientVerdict) -> None:
        """Report a verdict that every rank has. Each periodic check leaves its note again."""
        self._has_judged |= verdict.cause != "short_window"
        if self.runner.is_new(verdict) or not verdict.is_alarm:
            self.runner.react(self.runner.report(verdict))

    def _log(self, verdict: GradientVerdict) -> None:
        self._metrics.log(self.host, verdict, is_periodic=self._every_n_steps is not None)


def _graver(*verdicts: GradientVerdict) -> GradientVerdict:
    gravest = max(verdicts, key=lambda v: (v.is_alarm, not v.passed, v.is_weighted))
    return replace(gravest, has_fixed_weights=all(v.has_fixed_weights for v in verdicts))


def _lasting_obstacle(host: Host, step: Step) -> GradientVerdict | None:
    hint = "Call `verify_gradients` on the model in one process, before it is wrapped."
    if engine := host.parallelism.opaque_engine:
        return unchecked(f"{engine} keeps the gradients to itself", hint)
    if step.is_sharded:
        return unchecked("FSDP2 or ModelParallelStrategy shards the parameters", hint)
    why = "the step takes `dataloader_iter`, so a probe would use up data"
    return unchecked(why) if step.draws_batches else None
