"""Check one batch from start to end: read its form, probe it, and agree with the other ranks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

import torch

from lightning_guard.checks.gradient.averaging.across_ranks import (
    divided_by_all_ranks,
    lost_in_gather,
)
from lightning_guard.checks.gradient.averaging.divisors import loss_terms
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder, doubling
from lightning_guard.checks.gradient.compare.cpu_reference import with_cpu_reference
from lightning_guard.checks.gradient.explain.classify import located
from lightning_guard.checks.gradient.explain.properties import diagnose
from lightning_guard.checks.gradient.probe.conditions import Traits
from lightning_guard.checks.gradient.probe.observer import Step
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.settings import Settings
from lightning_guard.checks.gradient.verdict import (
    CALL_VERIFY,
    PASS_A_SPLITTER,
    Verdict,
    not_checked,
)
from lightning_guard.engine.batches.layout import Layout, layouts
from lightning_guard.engine.batches.ragged import bag_splitter, flattened_splitters, has_owners
from lightning_guard.engine.batches.tree import clone_batch, leaves
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun, OutOfMemory, OutOfTime
from lightning_guard.engine.rerun.collectives import on_every_rank
from lightning_guard.engine.rerun.sandbox import Sandbox

_MOST_READINGS = 6


class Loader(NamedTuple):
    """What the data loader says about its batches. `stacks`: the samples are along axis 0."""

    size: int | None = None
    stacks: bool = False


class Reading(NamedTuple):
    """A guess at where the samples are.

    Attributes:
        is_rival: It may overrule an earlier guess's alarm.
        may_alarm: If not, only a pass confirms it.
    """

    size: int
    select: Callable[[Any, list[int]], Any]
    is_rival: bool = False
    may_alarm: bool = True


@dataclass
class Examination:
    """One batch and the step that trains on it. With several ranks, all call the same methods.

    Attributes:
        compares_with_cpu: Only one rank of a machine does, since they share its cores and memory.
    """

    step: Step
    batch: Any
    device: torch.device
    ranks: Ranks
    settings: Settings
    loader: Loader = field(default_factory=Loader)
    loss_scale: float = 1.0
    compares_with_cpu: bool = True

    def __post_init__(self) -> None:
        self.traits = Traits()
        self.step_error: BaseException | None = None

    def verdict(self, seconds: float | None = None) -> Verdict:
        """Return this rank's verdict, within what is left of `max_seconds`."""
        most = self.settings.max_seconds
        try:
            readings = on_every_rank(self.ranks, self._readings)
            with self.prober(most if seconds is None else seconds) as prober:
                verdict = self._first_sound_reading(prober, readings)
                return self._once_initialised(prober, readings, verdict) or verdict
        except OutOfMemory as error:
            return not_checked(str(error), "Pass smaller `batch_sizes`, or make room.")
        except OutOfTime:
            hint = "Pass a larger `max_seconds`, or fewer `batch_sizes`."
            return not_checked(f"its probes take longer than {most:g} s", hint)
        except CannotRerun as error:
            return not_checked(str(error), CALL_VERIFY, may_retry=True)

    def size(self) -> int:
        """Return the likeliest number of samples."""
        return next((reading.size for reading in self._readings()), 1)

    @contextmanager
    def prober(self, seconds: float) -> Iterator[Prober]:
        """Open a sandbox on every rank, or raise `CannotRerun` on every rank."""
        with ExitStack() as stack:
            inputs, deadline = [self.batch, *vars(self.step).values()], monotonic() + seconds
            sandbox = Sandbox(self.step.module, self.device, inputs, deadline=deadline)
            on_every_rank(self.ranks, lambda: stack.enter_context(sandbox))
            yield Prober(self.step, self.batch, sandbox, self.device, self.ranks)

    def _once_initialised(
        self, prober: Prober, readings: list[Reading], verdict: Verdict
    ) -> Verdict | None:
        """Return a pass that holds once the step has seen one batch, as ActNorm needs."""
        is_open = bool(verdict.table) and not verdict.passed and verdict.cause != "not_repeatable"
        if not is_open:  # ranks that probe together have the same verdict
            return None
        with suppress(ProbeFailed):
            prober.size, prober.select = readings[0].size, readings[0].select
            state = prober.state_after(range(prober.size))
            if prober.anywhere(bool(state)):
                with prober.starting_from(state):
                    again = self._examine(prober, readings[0], is_first=True)
                self.step_error = None
                return again if again.passed else None
        return None

    def _first_sound_reading(self, prober: Prober, readings: list[Reading]) -> Verdict:
        obstacle = self._obstacle(readings) or self._rebuild_with_splitter(prober, readings[0])
        if obstacle := next(filter(None, self.ranks.gather(obstacle)), None):
            return obstacle
        verdicts: list[Verdict] = []
        for reading in readings:
            has_alarm = any(verdict.is_alarm for verdict in verdicts)
            if has_alarm and not reading.is_rival:
                continue
            verdict = self._examine(prober, reading, is_first=not verdicts)
            if verdict.passed:
                return verdict
            # Only a pass confirms a guess at another size.
            may_alarm = reading.may_alarm and reading.size == readings[0].size
            if not verdicts or (verdict.is_alarm and may_alarm):
                verdicts.append(verdict)
            if prober.together or self.step_error or verdict.may_retry:
                break
        return next((verdict for verdict in verdicts if verdict.is_alarm), verdicts[0])

    def _obstacle(self, readings: list[Reading]) -> Verdict | None:
        if not any(parameter.requires_grad for parameter in self.step.module.parameters()):
            return not_checked("no parameter is trainable", "Unfreeze some.", may_retry=True)
        if not readings and self.settings.split_batch:
            return not_checked("the batch's size is unknown", "Pass it as `batch_sizes`.")
        if not readings:
            form = type(self.batch).__name__
            return not_checked(f"the samples in this {form} cannot be told apart", PASS_A_SPLITTER)
        if max(self._sizes(readings[0].size)) < 2:
            hint = "Pass `batch_sizes=[2, 4]` to check with copies of it, or use a larger batch."
            return not_checked("the batch has one sample", hint, may_retry=self.loader.size != 1)
        return None

    def _rebuild_with_splitter(self, prober: Prober, reading: Reading) -> Verdict | None:
        """Make the whole batch as its parts are made, so that too small a guess does no harm."""
        if self.settings.split_batch:
            try:
                prober.batch = reading.select(clone_batch(self.batch), list(range(reading.size)))
            except Exception as error:
                reason = f"`split_batch` raised {error!r} for {reading.size} samples"
                hint = "Correct it; if that is not the batch's size, pass it as `batch_sizes`."
                return not_checked(reason, hint, may_retry=True)
        return None

    def _examine(self, prober: Prober, reading: Reading, *, is_first: bool) -> Verdict:
        sizes = self._sizes(reading.size)
        prober.forget()
        prober.size, prober.select, prober.traits = reading.size, reading.select, Traits()
        try:
            prober.survey(range(max(sizes)), self.loss_scale)
        except ProbeFailed as error:
            if max(sizes) != reading.size and error.raised:
                return not_checked(f"at batch size {max(sizes)}, {error}", "Change `batch_sizes`.")
            self.step_error = error.__cause__ if is_first else None
            return not_checked(str(error), CALL_VERIFY, may_retry=True)
        if prober.together and len(set(self.ranks.gather(reading.size))) > 1:
            reason = "the step communicates, and the ranks' batches differ in size"
            return not_checked(reason, CALL_VERIFY, may_retry=True)
        ladder = Ladder(prober, sizes)
        try:
            verdict = diagnose(ladder)
        except ProbeFailed as error:
            hint = PASS_A_SPLITTER if error.raised else CALL_VERIFY
            return not_checked(f"on a part of the batch, {error}", hint, may_retry=not error.raised)
        if verdict.passed and not is_first and not ladder.parts_differ():
            return not_checked("its samples cannot be told apart", PASS_A_SPLITTER)
        self.traits = prober.traits
        if verdict.passed:
            verdict.noise = ladder.noise()
            if lost := located(lambda: lost_in_gather(prober) or divided_by_all_ranks(prober)):
                lost.table = verdict.table
                return lost
        elif verdict.cause == "sum_reduction" and (doubt := self._doubt_about_sum(prober)):
            return doubt
        seconds = self.settings.cpu_seconds if self.compares_with_cpu else 0
        return with_cpu_reference(ladder, verdict, seconds)

    def _doubt_about_sum(self, prober: Prober) -> Verdict | None:
        """Look for a divisor that is a count, although it stayed the same in every probe."""
        terms = located(lambda: loss_terms(prober)) or []
        divisors = [factor for term in terms for factor in term if factor.site.op == "div"]
        members = [
            float(leaf)
            for _, leaf in leaves(self.batch)
            if isinstance(leaf, (int, float)) or (isinstance(leaf, torch.Tensor) and not leaf.ndim)
        ]
        doubt = None
        if any(factor.is_tensor and factor.value == 1 for factor in divisors):
            reason = "the loss is a sum divided by one, perhaps a count with nothing to count"
            doubt = not_checked(reason, CALL_VERIFY, may_retry=True)
        elif any(math.isclose(n * f.value, 1, rel_tol=1e-6) for n in members for f in divisors):
            reason = "the loss is divided by a count in the batch, which its parts cannot share"
            doubt = None if self.settings.split_batch else not_checked(reason, PASS_A_SPLITTER)
        return prober.agreed(doubt)

    def _sizes(self, batch_size: int) -> Sequence[int]:
        return self.settings.batch_sizes or [*doubling(1, batch_size), batch_size]

    def _readings(self) -> list[Reading]:
        batch, loader = self.batch, self.loader
        if split := self.settings.split_batch:
            has_length = isinstance(batch, Sized) and not isinstance(batch, (Mapping, list, tuple))
            stated = max(self.settings.batch_sizes or [0])
            guessed = next((layout.size for layout in layouts(batch)), 0)
            size = loader.size or (len(batch) if has_length else stated or guessed)
            return [Reading(size, split)] if size else []
        found = layouts(batch, loader.size)
        if not found:
            return []
        best, *others = found
        if best.has_cross_references(batch):
            split = bag_splitter(batch, best)
            return [Reading(best.size, split)] if split else []
        if best.size != loader.size and has_owners(batch):
            return []  # the likeliest reading would take points or nodes for samples
        readings = [Reading(best.size, best.select)]
        if best.is_ambiguous(batch):
            crosswise = Layout(best.size, 1 - best.axis)
            readings.append(Reading(best.size, crosswise.select, is_rival=not loader.stacks))
        if best.size != loader.size:
            others = [o for o in others if o.size not in (1, best.size)]
            safe = (layout for layout in others if not layout.has_cross_references(batch))
            most = best.count_batched(batch)
            readings += [Reading(o.size, o.select, o.count_batched(batch) >= most) for o in safe][
                :2
            ]
        for layout in [best] if best.size == loader.size else found[:3]:
            splitters = flattened_splitters(batch, layout)
            readings += [Reading(layout.size, each, may_alarm=False) for each in splitters]
        readings += [Reading(best.size, other.select) for other in best.with_one_shared(batch)]
        return readings[:_MOST_READINGS]
