"""Sample a run's losses: often at its start, and seldom once the model is seen to learn."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import BatchMonitor
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step, loss_of
from lightning_guard.observe.call_listener import BatchRerun, rerunning
from lightning_guard.observe.elements import (
    PendingCopy,
    is_plain,
    request_elements,
    trainable_parameters,
)
from lightning_guard.observe.losses.collapse import Collapse, find_collapse
from lightning_guard.observe.losses.fit import Fit
from lightning_guard.observe.losses.hand_written import LabelSwap
from lightning_guard.observe.losses.plan import EARLY_BATCHES, ComparisonPlan
from lightning_guard.observe.losses.progress import Progress
from lightning_guard.observe.losses.steps import StepLosses
from lightning_guard.observe.losses.tokens import TokenFlows, alignments, trace_tokens
from lightning_guard.observe.parameters import groups_of

_LONGEST_GAP = 16
_VISIBLE_SHARE = 0.5
_MOST_WEIGHTS = _MOST_UNREAD = 16
_COMPETING = "several optimizers take turns, as in a GAN, whose losses say nothing of progress"
_UNCLEAR = "its predictions are too close to guessing to tell"
_NOT_FINITE = "the latest loss that was sampled is NaN or Inf"
_NO_LABELS = "the loss is written by hand, and no tensor of the batch serves only as its labels"


class LossMonitor(BatchMonitor):
    """Observes `StepLosses` and `TokenFlows` in the first steps, and `Progress` throughout.

    A step is listened to as it runs. It is rerun only if it is compiled, if its loss is written by
    hand, or to see which tokens a prediction depends on.

    Attributes:
        obstacle: Why it cannot tell whether the model learns, as a clause.
        untraced: Why it could not tell which tokens a prediction depends on.
        early: The latest of the first steps' records.
        step: The latest training step that was sampled.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.progress, self._compiled = Progress(), CompiledCode()
        self.obstacle: str | None = None
        self.untraced: str | None = None
        self.early: StepLosses | None = None
        self.step: Step | None = None
        self._seen: StepLosses | None = None
        self._losses: deque[tuple[int, QueuedCopy]] = deque()
        self._unread: deque[StepLosses] = deque()
        self._weights: tuple[dict[str, Tensor], PendingCopy] | None = None
        self._labels: list[str] | None = None
        self._plan = ComparisonPlan(self.host, self.progress)
        self._is_sampled = self._is_listening = self._is_hand_written = False
        self._wants_tokens = self._is_latest_nonfinite = False
        self._flows: TokenFlows | None = None
        self._guess: float | None = None

    @property
    def has_judged(self) -> bool:
        return self.progress.is_learning and not self.cannot_judge

    @property
    def cannot_judge(self) -> bool:
        return bool(self.untraced or self._why_unjudged)

    @property
    def remark(self) -> str:
        is_outdated = self.host.run.has_ending or self._is_latest_nonfinite
        sentences = [] if is_outdated else [self.progress.in_words()]
        if why := self._why_unjudged:
            sentences.append(f"Whether the model learns was not judged: {why}.")
        if self.untraced:
            sentences.append(f"Whether the model sees its targets was not tested: {self.untraced}.")
        return " ".join(filter(None, sentences))

    @property
    def _why_unjudged(self) -> str | None:
        # After a skip or a rollback, a NaN may be one that the run has survived.
        if self._is_latest_nonfinite and not self.host.run.has_ending:
            return _NOT_FINITE
        if self.progress.is_learning:
            return None
        is_unclear = self.progress.is_due and not self.progress.is_failing
        return self.obstacle or (_UNCLEAR if is_unclear else None)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        host, number, self._is_sampled = self.host, self.counts.batches, True
        self._read()
        if batch is None:
            return
        self.step = step = host.training_step(batch_idx)
        if host.is_manual and len(host.optimizers) > 1:
            self.obstacle = _COMPETING
        if self._wants_tokens:
            self._wants_tokens = False
            self.untraced = self._rerun(self._trace_tokens, step, batch)
            if self._flows is not None:
                self.runner.observe(self._flows)
        is_unexplained = self._plan.has_begun_window and self.progress.collapse is None
        if is_unexplained and self.progress.is_failing:
            self.progress.collapse = Collapse(None, None)
            self._rerun(self._find_collapse, step, batch)
        is_early = number in EARLY_BATCHES
        if not (is_early or number >= self._next_comparison()):
            return
        needs_rerun = self._compiled.has_run or self._is_hand_written
        self._plan.note_comparison(number, needs_rerun=needs_rerun)
        if self._is_hand_written and not is_early:
            self.obstacle = self._rerun(self._swap_labels, step, batch) or self.obstacle
            self._conclude()
            return
        self._seen = seen = StepLosses(host, batch, is_early=is_early)
        self._is_listening = not self._compiled.has_run
        if self._compiled.has_run and (why := self._rerun(seen.record, step, batch)):
            self._seen, self.obstacle = None, f"the model is compiled, and {why}"

    def step_started(self, step: Step, batch: Any) -> None:
        if step.is_training and self.counts.batches == 1:
            self.during_batch.enter_context(self._compiled.noticing())
        elif step.is_training and self._is_listening and self._seen:
            self.during_batch.enter_context(self._seen.listening())

    def before_backward(self, loss: Tensor) -> None:
        if self.step and self.step.updates_itself:
            self._note_loss(loss)

    def step_raised(self, step: Step, error: BaseException) -> None:
        self.during_batch.close()
        self._seen = None

    def step_ended(self, step: Step, output: Any) -> None:
        self.during_batch.close()
        if step.is_training and (loss := loss_of(output)) is not None:
            self._note_loss(loss)
        self._is_listening = False

    def batch_ended(self, batch: Any) -> None:
        self.during_batch.close()
        number, seen, self._seen = self.counts.batches, self._seen, None
        self._unread += [seen] if seen else []
        if not self._unread and number > EARLY_BATCHES[-1]:
            gap = math.inf if self.obstacle else self._plan.batches_until_next(number)
            self.pause(min(number // 8, _LONGEST_GAP, gap) - 1)

    def training_ended(self) -> None:
        self._read(most_unread=0)
        self._plan.end()
        self._observe()

    def _note_loss(self, loss: Tensor) -> None:
        if self._is_sampled and is_plain(loss) and not is_capturing(self.host.device):
            self._is_sampled = False
            self._losses.append((self.host.global_step, QueuedCopy(loss.detach().float().sum())))
            if self._is_listening and self._seen:
                self._seen.on_loss(loss)

    def _next_comparison(self) -> float:
        return math.inf if self.obstacle else self._plan.next_batch()

    def _read(self, most_unread: int = _MOST_UNREAD) -> None:
        """Take in the samples that have arrived from the device, so that no step waits for them."""
        losses, unread = self._losses, self._unread
        while losses and (losses[0][1].has_arrived or len(losses) > most_unread):
            step, copy = losses.popleft()
            self._is_latest_nonfinite = not math.isfinite(loss := float(copy.on_cpu()))
            if not self._is_latest_nonfinite and self.obstacle != _COMPETING:
                self._add_loss(step, loss)
        while unread and (unread[0].has_arrived or len(unread) > most_unread):
            self._add_calls(unread.popleft())

    def _add_calls(self, seen: StepLosses) -> None:
        if seen.failure:
            self.obstacle = seen.failure
            return
        if seen.is_early:
            seen.earlier, self.early = self.early, seen
            self.runner.observe(seen)
            is_time = seen.earlier is not None and self._flows is None
            self._wants_tokens = is_time and bool(alignments(seen))
        if not (self.obstacle or self.progress.is_learning):
            self._compare(seen)

    def _compare(self, seen: StepLosses) -> None:
        calls = [call for call in seen.calls if "target" in call]
        if not math.isfinite(share := seen.share_of(calls)):
            return
        self._is_hand_written = share < _VISIBLE_SHARE and not seen.is_full
        by_line = defaultdict(list)
        for call in calls:
            is_minimised = bool((call["weight"] > 0).any())
            by_line[call.site, is_minimised].append(call)
        for line, own in by_line.items():
            self.progress.fits.setdefault(line, Fit(share=seen.share_of(own))).add(own, seen.loss)
        self._conclude()
        if self._is_hand_written:
            self._plan.note_hand_written()

    def _add_loss(self, step: int, loss: float) -> None:
        rates = (group.get("lr") for group in groups_of(self.host.optimizers))
        rate = max((each for each in rates if isinstance(each, float)), default=0.0)
        if self.progress.add_loss(step, loss, rate):
            self._plan.begin_final_window()
        if self._weights is None:
            self._weights = _sample_weights(self.host)
        if loss < 0:
            self._observe()

    def _conclude(self) -> None:
        self.progress.judge_fits()
        self._plan.note_result(self.counts.batches)
        self._show_fit()
        self._observe()

    def _show_fit(self) -> None:
        """Hand the tab the level of guessing, and the comparison behind the verdict."""
        if self.host.outputs.has_board and (fit := self.progress.main_fit):
            self._guess, last = fit.guess or self._guess, fit.comparisons[-1]
            record = {"guess": self._guess, "own": last.own, "other": last.other}
            self.host.outputs.record("learning", record | {"global_step": self.host.global_step})

    def _observe(self) -> None:
        progress = self.progress
        if progress.is_due and progress.is_failing and self._weights and self._weights[0]:
            parameters, first = self._weights
            copies = first, request_elements(self.host, parameters)
            then, now = (np.array(list(each.read().values())) for each in copies)
            progress.weight_change = float(np.linalg.norm(now - then) / (np.linalg.norm(then) or 1))
        # A loss that is given the wrong values explains whatever follows.
        if progress.losses and not self.runner.has_reported("wrong_loss_input"):
            self.runner.observe(progress)

    def _rerun(self, work: Callable[[BatchRerun], None], step: Step, batch: Any) -> str | None:
        """Do some work in a sandbox, and return why it could not be done, if it could not."""
        try:
            with rerunning(self.host, step, batch) as rerun:
                work(rerun)
        except CannotRerun as refusal:
            return str(refusal)
        return None

    def _trace_tokens(self, rerun: BatchRerun) -> None:
        self._flows = trace_tokens(rerun, StepLosses(self.host, None, is_early=True))

    def _find_collapse(self, rerun: BatchRerun) -> None:
        self.progress.collapse = find_collapse(rerun)

    def _swap_labels(self, rerun: BatchRerun) -> None:
        swap = LabelSwap(rerun)
        self._labels = self._labels or swap.find_labels()
        if not self._labels:
            raise CannotRerun(_NO_LABELS)
        if comparison := swap.compare(self._labels):
            self.progress.fits.setdefault(None, Fit()).append(comparison)


def _sample_weights(host: Host) -> tuple[dict[str, Tensor], PendingCopy]:
    """Choose a few weight matrices, and copy some of their elements."""
    matrices = [each for each in trainable_parameters(host.module).items() if each[1].ndim > 1]
    step = len(matrices) // _MOST_WEIGHTS + 1
    chosen = {} if host.parallelism.opaque_engine else dict(matrices[::step])
    return chosen, request_elements(host, chosen)
