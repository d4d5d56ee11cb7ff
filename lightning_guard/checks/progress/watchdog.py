"""A thread that notices when a run stands still."""

import threading
from collections import Counter, defaultdict
from time import monotonic
from types import FrameType

from lightning_guard.checks.progress.findings import slow_loader, stalled, went_on
from lightning_guard.checks.progress.last_resort import BUSY, StackDump, make_forks_safe
from lightning_guard.checks.progress.stacks import (
    Whereabouts,
    WorkerStacks,
    frames_of,
    is_excused,
    is_fetching,
    is_saving,
    locate,
)
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner

_TICK_SECONDS, _LONGEST_TICK = 0.1, 1.0
"""A longer tick means that the whole process was suspended, which is no stall."""
_FIRST_TIME, _SLOWER = 3, 4
_SECONDS_FOR_OTHER_RANKS, _SECONDS_PER_POSTPONEMENT = 1.0, 10.0
_LONG_WAIT, _LARGE_SHARE = 10.0, 0.5


class Watchdog(Monitor):
    """Reads the dispatcher's count of batches ten times a second, so a step does nothing for it.

    The time is charged to a *stage*: a training batch, a validation, the end of an epoch or a
    checkpoint. Each has its own limit.
    """

    def __init__(self, runner: Runner, stall_seconds: float, workers: WorkerStacks) -> None:
        super().__init__(runner)
        self._seconds, self._workers = stall_seconds, workers
        self._trainer_thread, self._is_over = threading.get_ident(), threading.Event()
        self._dump = StackDump(self.host, stall_seconds * 1.25)
        # The training thread writes these three.
        self._events, self._stage, self._entered = 0, ("start", 0), Counter[str]()
        self._advances, self._still, self._quiet_stage = 0, 0.0, "start"
        self._longest: dict[str, float] = defaultdict(float)
        self._own: Whereabouts | None = None
        self._is_stalled = False
        self._total = self._waited = self._postponed_at = 0.0
        make_forks_safe()
        self._thread = threading.Thread(target=self._watch, name="lightning_guard", daemon=True)
        self._thread.start()

    def epoch_started(self) -> None:
        self._enter("start of an epoch")

    def evaluation_started(self) -> None:
        self._enter("sanity check" if self.host.is_rehearsing else "evaluation")

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._events += 1

    def evaluation_ended(self) -> None:
        self._enter("after a sanity check" if self.host.is_rehearsing else "after an evaluation")

    def epoch_ended(self) -> None:
        self._enter("end of an epoch")

    def training_ended(self) -> None:
        self._enter("end")

    def run_ended(self, error: BaseException | None) -> None:
        self._stop()
        if error is None or self._has_advanced:  # not if Ctrl-C has ended the stall
            self._withdraw()
        self._note_slow_loader(_LONG_WAIT)

    def close(self) -> None:
        self._stop()

    @property
    def _count(self) -> int:
        return self.counts.batches + self.host.drawn_batches + self._events

    @property
    def _has_advanced(self) -> bool:
        return self._count != self._advances

    def _enter(self, stage: str) -> None:
        self._entered[stage] += 1
        self._stage = stage, self.counts.batches
        self._events += 1

    def _stop(self) -> None:
        self._is_over.set()
        if self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_PER_POSTPONEMENT)
        self._dump.close()
        self._workers.close()  # a spawned rank that raises is not taken down

    def _watch(self) -> None:
        before = monotonic()
        while not self._is_over.wait(_TICK_SECONDS):
            with BUSY, self.host.outputs.tolerating("could not look for a stall"):
                seconds = min(monotonic() - before, _LONGEST_TICK)
                self._tick(seconds, frames_of(self._trainer_thread))
            before = monotonic()

    def _tick(self, seconds: float, frames: list[FrameType]) -> None:
        self._total += seconds
        if self._total - self._postponed_at > min(self._seconds / 4, _SECONDS_PER_POSTPONEMENT):
            self._postponed_at = self._total
            self._dump.postpone()
            self._note_slow_loader(6 * _LONG_WAIT)  # by then a slow start no longer weighs much
        self._waited += seconds * (is_fetching(frames) and not self._is_stalled)
        if self._has_advanced:
            self._note_advance()
        elif is_excused(frames):
            self._still = 0.0
            self._tell_others(Whereabouts(self.host.rank, self._advances, is_excused=True))
        else:
            self._still += seconds
            if is_saving(frames):
                self._quiet_stage = "checkpoint"
            if frames and self._still > self._limit and not self._is_stalled:
                self._note_stall(frames)

    @property
    def _limit(self) -> float:
        stage = self._quiet_stage
        has_saved_before = stage == "checkpoint" and stage in self._longest
        is_familiar = stage == "batch" or self._entered[stage] > 1 or has_saved_before
        usual = self._seconds if is_familiar else _FIRST_TIME * self._seconds
        return max(usual, _SLOWER * self._longest.get(stage, 0))

    def _note_advance(self) -> None:
        self._withdraw()
        # One long outage in a batch must not hide all shorter ones after it.
        still = min(self._still, self._seconds) if self._quiet_stage == "batch" else self._still
        self._longest[self._quiet_stage] = max(self._longest[self._quiet_stage], still)
        (stage, since), batches = self._stage, self.counts.batches
        if batches > since:  # the first batch also holds the other checks' probes
            stage = "batch" if batches > 1 else "first batch"
        self._advances, self._still, self._quiet_stage = self._count, 0.0, stage
        self._tell_others(None)

    def _tell_others(self, own: Whereabouts | None) -> None:
        if own != self._own:
            self._own = own
            self.host.run.mailbox.put("whereabouts", own)

    def _note_stall(self, frames: list[FrameType]) -> None:
        host, limit = self.host, self._limit
        if self._own is None or self._own.is_excused:
            self._tell_others(locate(frames, host.rank, self._advances, self._workers))
        has_company = host.world_size > 1
        if host.rank or (has_company and self._still < limit + _SECONDS_FOR_OTHER_RANKS):
            return
        others = [host.run.mailbox.get("whereabouts", n) for n in range(1, host.world_size)]
        everyone = [each or Whereabouts(n, -1) for n, each in enumerate([self._own, *others])]
        if any(each.is_excused for each in everyone):
            self._still = 0.0
            return
        # Another rank's limit may be longer. Only one that stays silent beyond that is to blame.
        known = [each for each in everyone if each.advances >= 0]
        is_explained = any(not each.waits_for_ranks for each in known)
        may_answer_yet = len(known) < len(everyone) and self._still < (_FIRST_TIME + 1) * limit
        if may_answer_yet and not is_explained:
            return
        suspects = known if is_explained else everyone
        culprit = min(suspects, key=lambda each: (each.waits_for_ranks, each.advances))
        if not self._has_advanced:
            self._is_stalled = True
            position = host.position(host.batch_idx if host.phase == "train" else None)
            self.runner.report(stalled(culprit, self._still, position, has_company), shared=False)

    def _withdraw(self) -> None:
        if self._is_stalled:
            self._is_stalled = False
            self.runner.report(went_on(self._still, self.host.position()), shared=False)

    def _note_slow_loader(self, at_least: float) -> None:
        """Report a slow loader once the run has waited for it for `at_least` seconds in all."""
        if self.host.rank == 0 and self._waited >= max(at_least, _LARGE_SHARE * self._total):
            note = slow_loader(self._waited, self._total, self.host)
            if self.runner.is_new(note):
                self.runner.report(note, shared=False)
