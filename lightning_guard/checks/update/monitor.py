"""The course of the update check through one run."""

import math
from contextlib import ExitStack
from itertools import count
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.update.metrics import Metrics
from lightning_guard.checks.update.outbox import Outbox
from lightning_guard.checks.update.tracing import Tracing
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.checks.update.weights.follower import Follower
from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.monitor import Monitor, Reporter, contained
from lightning_guard.engine.schedule import EARLY_LOOKS, LOOK_EVERY, is_look
from lightning_guard.engine.step import Step
from lightning_guard.observe.backward_passes import Staleness
from lightning_guard.observe.batches.monitor import Readings
from lightning_guard.observe.elements import PendingNorms, gradients_of
from lightning_guard.observe.evaluation_step import Evaluations
from lightning_guard.observe.frozen_parts import Intent
from lightning_guard.observe.module_modes import LeftInEval
from lightning_guard.observe.parameters import Roster
from lightning_guard.observe.unapplied_gradients import Unoptimized

_SHORT_PATIENCE = 6
"""At the end of a run that was too short for its patience, so many updates suffice."""
_LONGEST_ACCUMULATION = 4096


class UpdateMonitor(Monitor):
    """Hands the events to the parts, which put their verdicts in the outbox."""

    def __init__(self, reporter: Reporter, patience: int) -> None:
        super().__init__(reporter)
        host, self._patience = self.host, patience
        self._sees_gradients = not host.parallelism.opaque_engine
        self._batches = self._updates = 0
        self._opens_update = self._looks_at_modes = self._has_ended = False
        self._is_in_manual_step = False
        self._followers: dict[Optimizer, Follower] = {}
        self._stepped: list[Follower] = []
        self._after_backward: PendingNorms | None = None
        self._in_batch, self._compiled = ExitStack(), CompiledCode()

        self._roster, self._intent, self._metrics = Roster(host), Intent(host), Metrics(host)
        self._outbox = Outbox(reporter, self._roster, self._metrics)
        keep = self._outbox.keep
        self._readings = Readings(host, self.ranks, keep)
        self._evaluations = Evaluations(host, self._compiled, keep)
        self._left_in_eval = LeftInEval(host)
        self._staleness = Staleness(host, self._roster, keep)
        self._unoptimized = Unoptimized(host, self._roster, self._intent)
        self._tracing = Tracing(host, self._intent, self._compiled, patience)
        for part in self._readings, self._evaluations, self._left_in_eval:
            reporter.cleanup.callback(part.close)
        reporter.cleanup.callback(self._close_batch)

    @property
    def has_judged(self) -> bool:
        """Say whether a fault that is there from the start would have been reported by now."""
        if self.host.first_phase != "train":
            return self._evaluations.has_watched
        if not self._sees_gradients:
            return self._readings.has_compared
        if self._has_ended and not self._tracing.lacks_early_trace:
            return self._updates > EARLY_LOOKS[-1]
        return self._has_outlasted_patience

    @contained
    def loader_opened(self, loader: Any) -> None:
        if self.host.phase == "train":
            self._readings.loader_opened(loader)

    @contained
    def training_started(self) -> None:
        self._scaler, self._opens_update = self.host.scaler, self._sees_gradients
        self._roster.before_first_step()
        self._readings.training_started()
        self._outbox.training_started()
        if engine := self.host.parallelism.opaque_engine:
            self._outbox.publish(Verdict(Reason.OPAQUE_ENGINE, figures={"engine": engine}))

    @contained
    def batch_moving(self, batch: Any) -> None:
        if self.host.phase == "train":
            self._readings.batch_moving(batch)

    @contained
    def batch_started(self, batch: Any, batch_idx: int) -> None:
        self._readings.batch_started(batch)
        if self._opens_update:
            self._opens_update, self._looks_at_modes = (
                False,
                is_look(self._updates, is_in_doubt=False),
            )
            self._staleness.open_update(self._updates)
            if self._looks_at_modes:
                self._in_batch.enter_context(self._compiled.noticing())
        self._tracing.batch_started(batch, batch_idx)

    @contained
    def step_started(self, step: Step, batch: Any) -> None:
        if not step.is_training:
            self._evaluations.step_started(batch, has_trained=self._batches > 0)
            return
        self._is_in_manual_step = step.updates_itself
        if self._staleness.log and step.updates_itself:
            self._in_batch.enter_context(self._staleness.around_passes(self.reporter.safely))
        if self._looks_at_modes:
            self._left_in_eval.step_started()

    @contained
    def step_ended(self, step: Step, output: Any) -> None:
        if not step.is_training:
            self._evaluations.step_ended(step)
            return
        self._tracing.step_ended(output)
        if self._looks_at_modes:
            self._looks_at_modes = False
            learning = {name for each in self._followers.values() for name in each.rests.learning}
            self._outbox.keep(self._left_in_eval.step_ended(learning))

    def before_backward(self, loss: Tensor) -> None:
        if self._staleness.log and not self._is_in_manual_step:
            self.reporter.safely(self._staleness.before_backward)

    @contained
    def after_backward(self) -> None:
        if self._staleness.log and not self._is_in_manual_step:
            self._staleness.after_backward()
        if self._scaler is None or not self._sees_gradients or self.host.is_accumulating:
            return
        if not self._followers or any(each.looks_next for each in self._followers.values()):
            gradients = gradients_of(self._roster.everything())
            self._after_backward = PendingNorms.of(self.host, gradients)

    def resumed(self, batches: int, updates: int) -> None:
        updates = min(updates, batches)  # a batch counts once, however often it steps
        self._batches, self._updates = self._batches + batches, self._updates + updates
        self._opens_update |= updates > 0
        for follower in self._followers.values():
            follower.updates += updates

    @contained
    def evaluation_started(self) -> None:
        self._close_batch()
        self._roster.before_first_step()
        self._evaluations.started()

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._evaluations.batch_started(loader_idx)

    @contained
    def evaluation_ended(self) -> None:
        if self._evaluations.is_due:
            # Only an end needs all ranks, and some programs evaluate on one.
            self._outbox.send(is_alone=self.reporter.check.on_finding == "warn")

    @contained
    def epoch_ended(self) -> None:
        self._close_batch()
        self._readings.end()
        if not self._updates:
            self._outbox.keep(self._unoptimized.verdicts(math.inf, self._patience))
        if self.host.epoch == 0 or self.ranks.world_size == 1:
            self._outbox.send()
        if self.host.epoch == 0:
            self._metrics.flush()

    @contained
    def training_ended(self) -> None:
        self._close_batch()
        self._has_ended, keep = True, self._outbox.keep
        patience = self._patience if self._has_outlasted_patience else _SHORT_PATIENCE
        for follower in self._followers.values():
            for look in follower.read():
                self._metrics.add(look)
            keep(follower.stalls.verdicts(patience))
        keep(self._tracing.verdicts(patience))
        keep(self._unoptimized.verdicts(patience, patience))
        self._staleness.end_log()
        self._metrics.flush()
        self._outbox.send()

    @contained
    def run_ended(self, error: BaseException | None) -> None:
        if error:
            self._metrics.flush()

    @property
    def _has_outlasted_patience(self) -> bool:
        """A rest is timed from two updates after one look, up to another, which is then traced."""
        last_look = math.ceil((self._patience + 1) / LOOK_EVERY) * LOOK_EVERY
        return self._updates > last_look + 2

    @contained
    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if (follower := self._followers.get(optimizer)) is None:
            if not self._sees_gradients or optimizer not in self.host.optimizers:
                return
            self._intent.before_first_update()
            follower = self._followers[optimizer] = Follower(self.host, optimizer)
        if self._staleness.log:
            self._staleness.log.before_update(optimizer)
        self._tracing.before_update(optimizer)
        if follower not in self._stepped:
            is_due = not self._stepped and self._unoptimized.is_due(self._updates)
            named = self._roster.everything() if is_due or follower.looks_next else {}
            if is_due:
                self._forget_replaced_optimizers()
                self._unoptimized.look(self._updates, named, self._followers)
            self._stepped.append(follower)
            follower.before_update(named, self._after_backward)

    @contained
    def batch_ended(self, batch: Any) -> None:
        self._batches += 1
        self._after_backward = None
        if self._tracing.is_busy:
            self._tracing.batch_ended()
            self._outbox.keep(self._tracing.verdicts(self._patience))
        self._in_batch.close()
        if self._stepped:
            self._end_update()
        elif not self._updates and self._sees_gradients and is_look(self._batches - 1):
            # There is no update yet, so batches count.
            self._unoptimized.look(self._batches - 1, self._roster.everything(), ())
            self._outbox.keep(self._unoptimized.verdicts(math.inf, _LONGEST_ACCUMULATION))
        self._readings.batch_ended()
        self._outbox.batch_ended(self._batches)
        self.pause(self._idle_batches())

    def _end_update(self) -> None:
        stepped, self._stepped, self._opens_update = self._stepped, [], True
        self._updates += 1
        keep, patience = self._outbox.keep, self._patience
        for follower in stepped:
            for look in follower.after_update() if follower.has_work else ():
                self._metrics.add(look)
                keep(follower.stalls.verdicts(patience))
                keep(self._tracing.verdicts(patience))
                self._tracing.plan(follower, self._followers.values(), self._updates)
        if is_look(self._updates - 2):  # its numbers have arrived
            keep(self._unoptimized.verdicts(patience, 2 * patience))

    def _idle_batches(self) -> int:
        """Return how many of the next batches need only be counted."""
        updates, followers = self._updates, list(self._followers.values())
        if len(followers) != 1 or len(self.host.optimizers) != 1 or followers[0].updates != updates:
            return 0
        is_busy = self._readings.is_busy or self._tracing.is_busy or self._staleness.log
        has_work = followers[0].has_work or followers[0].rests.by_name
        if is_busy or has_work or updates <= LOOK_EVERY or updates % LOOK_EVERY < 2:
            return 0
        is_in_doubt = followers[0].is_in_doubt or self._unoptimized.is_in_doubt
        later = (n for n in count(updates) if is_look(n, is_in_doubt=is_in_doubt))
        idle = next(later) - updates
        if self.ranks.world_size > 1:  # the ranks compare notes at the end of every so many batches
            idle = min(idle, (-self._batches - 1) % LOOK_EVERY)
        return idle

    def _forget_replaced_optimizers(self) -> None:
        optimizers = self.host.optimizers
        self._followers = {each: f for each, f in self._followers.items() if each in optimizers}

    def _close_batch(self) -> None:
        """A batch that a hook has called off does not end."""
        self._tracing.close()
        self._in_batch.close()
