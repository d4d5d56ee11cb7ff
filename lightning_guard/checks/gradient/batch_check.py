"""Check one batch from start to end: guess how to split it, probe it, and choose the verdict."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple

import torch

from lightning_guard.checks.gradient.averaging.across_ranks import shrunk_by_collectives
from lightning_guard.checks.gradient.averaging.divisors import loss_terms
from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep, doubling
from lightning_guard.checks.gradient.compare.cpu_reference import with_cpu_reference
from lightning_guard.checks.gradient.compare.real_size import LEAST_SIZE
from lightning_guard.checks.gradient.explain.diagnose import diagnose, never_finite, quick_pass
from lightning_guard.checks.gradient.explain.locate import located
from lightning_guard.checks.gradient.probe.conditions import Traits
from lightning_guard.checks.gradient.probe.prober import ProbeFailed, Prober
from lightning_guard.checks.gradient.verdict import USE_A_SPLITTER, GradientVerdict, unchecked
from lightning_guard.engine.batches.splits import (
    UNSPLIT,
    Loader,
    SplitGuess,
    Splitter,
    guess_size,
    guess_splits,
)
from lightning_guard.engine.batches.tree import clone_batch, leaves
from lightning_guard.engine.host import Host
from lightning_guard.engine.options import at_least
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun, OutOfMemory, OutOfTime
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.step import Step
from lightning_guard.findings.render import counted

IN_PROGRESS = "checking the gradient"


class Settings(NamedTuple):
    """The options that the callback and the function share."""

    batch_sizes: tuple[int, ...] | None
    split_batch: Splitter | None
    cpu_seconds: float
    max_seconds: float

    @classmethod
    def checked(
        cls,
        batch_sizes: Iterable[int] | None,
        split_batch: Splitter | None,
        cpu_seconds: float,
        max_seconds: float | None,
    ) -> "Settings":
        if split_batch is not None and not callable(split_batch):
            wanted = "a function of a batch and a list of positions"
            raise ValueError(f"`split_batch` must be {wanted}; got {split_batch!r}.")
        most = math.inf if max_seconds is None else at_least("max_seconds", max_seconds, 0)
        return cls(_sizes(batch_sizes), split_batch, at_least("cpu_seconds", cpu_seconds, 0), most)


def _sizes(batch_sizes: Iterable[int] | None) -> tuple[int, ...] | None:
    if batch_sizes is None:
        return None
    if isinstance(batch_sizes, Iterable) and not isinstance(batch_sizes, str):
        sizes = tuple(at_least("batch_sizes", size, 1, whole=True) for size in batch_sizes)
        if max(sizes, default=0) >= 2:
            return sizes
    raise ValueError(
        f"`batch_sizes` must be a list of sizes, one of them 2 or more; got {batch_sizes!r}."
    )


def _changes_a_gradient(prober: Prober, state: Snapshot, verdict: GradientVerdict) -> bool:
    """Most state, such as a running average or a counter, is not worth a second check."""
    size = verdict.size or 2
    parts = (range(size), range(size // 2), range(size // 2, size))
    with suppress(ProbeFailed):
        before = [prober.measure(part).sketch for part in parts]
        with prober.starting_from(state):
            after = [prober.measure(part).sketch for part in parts]
        rounding = prober.traits.rounding
        return max(map(rounding.difference, before, after)) > rounding.gradients
    return True


@dataclass
class BatchCheck:
    """One batch and the step that trains on it. With several ranks, all call the same methods.

    Attributes:
        compares_with_cpu: Only one rank of a machine does, since they share its cores and memory.
        is_quick: Go through the batch sizes only if the real one leaves a doubt.
        traits: What the probes have learnt about the step.
        step_error: What the step has raised on the whole batch.
    """

    step: Step
    batch: Any
    device: torch.device
    ranks: Ranks
    settings: Settings
    loader: Loader = field(default_factory=Loader)
    loss_scale: float = 1.0
    compares_with_cpu: bool = True
    is_quick: bool = False
    traits: Traits = field(default_factory=Traits)
    step_error: BaseException | None = None

    @classmethod
    def in_training(
        cls, host: Host, ranks: Ranks, settings: Settings, batch: Any, batch_idx: int
    ) -> "BatchCheck":
        step, loader = host.training_step(batch_idx), Loader.of(host.loaders("train"))
        scale = host.scaler.get_scale() if host.scaler else 1.0
        compares = host.local_rank == 0
        return cls(
            step, batch, host.device, ranks, settings, loader, scale, compares, is_quick=True
        )

    @cached_property
    def guesses(self) -> list[SplitGuess]:
        """The ways to take the batch apart, the likeliest first."""
        if split := self.settings.split_batch:
            size = guess_size(self.batch, self.loader, max(self.settings.batch_sizes or [0]))
            guesses = [SplitGuess(size, split)] if size else []
        else:
            guesses = guess_splits(self.batch, self.loader)
        has_several = bool(guesses) and guesses[0].size > 1
        return [UNSPLIT] if self._is_always_single and not has_several else guesses

    @property
    def split(self) -> SplitGuess:
        return self.guesses[0] if self.guesses else UNSPLIT

    def verdict(self, seconds_spent: float = 0) -> GradientVerdict:
        """Return this rank's verdict, within what is left of `max_seconds`."""
        most = self.settings.max_seconds
        try:
            self.ranks.on_every_rank(lambda: self.guesses)
            with self.prober(most - seconds_spent) as prober:
                verdict = self.ranks.first_given(self._obstacle(prober)) or self._try_guesses(
                    prober
                )
                return self._once_initialised(prober, verdict) or verdict
        except OutOfMemory as error:
            return unchecked(str(error), "Pass smaller `batch_sizes`, or make room.")
        except OutOfTime:
            hint = "Pass a larger `max_seconds`, or fewer `batch_sizes`."
            return unchecked(f"its probes take longer than {most:g} s", hint)
        except CannotRerun as error:
            return unchecked(str(error), may_retry=True)

    @contextmanager
    def prober(self, seconds: float) -> Iterator[Prober]:
        """Open a sandbox on every rank, or raise `CannotRerun` on every rank."""
        with ExitStack() as stack:
            inputs, deadline = [self.batch, *vars(self.step).values()], monotonic() + seconds
            sandbox = Sandbox(self.step, self.device, inputs, deadline=deadline)
            self.ranks.on_every_rank(lambda: stack.enter_context(sandbox))
            yield Prober(sandbox, self.batch, self.ranks)

    def _once_initialised(self, prober: Prober, verdict: GradientVerdict) -> GradientVerdict | None:
        """Check again after one step, since layers such as ActNorm initialise themselves in it."""
        is_open = bool(verdict.table) and not verdict.passed and verdict.cause != "not_repeatable"
        if not is_open:  # ranks that probe together have the same verdict
            return None
        with suppress(ProbeFailed):
            prober.split = self.split
            state = prober.state_after(range(prober.size))
            if prober.peers.any(bool(state)) and _changes_a_gradient(prober, state, verdict):
                with prober.starting_from(state):
                    again = self._check(prober, self.split, is_first=True)
                self.step_error = None
                return again if again.passed else None
        return None

    def _try_guesses(self, prober: Prober) -> GradientVerdict:
        """Return the first pass, or else the first alarm, or else the likeliest guess's note."""
        verdicts: list[GradientVerdict] = []
        for guess in self.guesses:
            has_alarm = any(verdict.is_alarm for verdict in verdicts)
            if has_alarm and not guess.is_rival:
                continue
            verdict = self._check(prober, guess, is_first=not verdicts)
            if verdict.passed:
                return verdict
            # Only a pass confirms a guess at another size.
            may_alarm = guess.size == self.split.size
            # A guess that ran on every size and raised no alarm was not wrong about the form.
            may_alarm &= has_alarm or not any(earlier.table for earlier in verdicts)
            if not verdicts or (verdict.is_alarm and may_alarm):
                verdicts.append(verdict)
            if prober.together or self.step_error or verdict.may_retry:
                break
        return next((verdict for verdict in verdicts if verdict.is_alarm), verdicts[0])

    @property
    def _is_always_single(self) -> bool:
        return self.loader.size == 1 and not self.settings.batch_sizes

    def _obstacle(self, prober: Prober) -> GradientVerdict | None:
        size = self.split.size
        if not any(parameter.requires_grad for parameter in self.step.module.parameters()):
            return unchecked("no parameter is trainable", "Unfreeze some.", may_retry=True)
        if not self.guesses and self.settings.split_batch:
            return unchecked("the batch's size is unknown", "Pass it as `batch_sizes`.")
        if not self.guesses:
            form = type(self.batch).__name__
            return unchecked(f"the samples in this {form} cannot be told apart", USE_A_SPLITTER)
        if max(self._sizes(size)) < 2 and not self._is_always_single:
            hint = "Pass `batch_sizes=[2, 4]` to check with copies of it, or use a larger batch."
            return unchecked("the batch has one sample", hint, may_retry=True)
        if self.settings.split_batch:
            # The whole batch is made as its parts are, so that too small a guess does no harm.
            try:
                prober.batch = self.split.select(clone_batch(self.batch), list(range(size)))
            except Exception as error:
                why = f"`split_batch` raised {error!r} for {size} samples"
                hint = "Correct it; if that is not the batch's size, pass it as `batch_sizes`."
                return unchecked(why, hint, may_retry=True)
        return None

    def _check(self, prober: Prober, guess: SplitGuess, *, is_first: bool) -> GradientVerdict:
        sizes = self._sizes(guess.size)
        try:
            if not prober.survey(guess, range(max(sizes)), self.loss_scale):
                return never_finite()
        except ProbeFailed as error:
            if max(sizes) != guess.size and error.raised:
                return unchecked(f"at batch size {max(sizes)}, {error}", "Change `batch_sizes`.")
            self.step_error = error.__cause__ if is_first else None
            return unchecked(str(error), may_retry=True)
        if prober.together and not self.ranks.are_equal(guess.size):
            why = "the step communicates, and the ranks' batches differ in size"
            return unchecked(why, may_retry=True)
        may_be_quick = self.is_quick and not self.settings.batch_sizes and guess.size >= LEAST_SIZE
        quick = quick_pass(prober) if may_be_quick and is_first else None
        try:
            sweep, verdict = quick or (whole := BatchSizeSweep(prober, sizes), diagnose(whole))
        except ProbeFailed as error:
            return self._failed_on_a_part(error)
        if verdict.passed and not is_first and not sweep.parts_differ():
            return unchecked("its samples cannot be told apart", USE_A_SPLITTER)
        is_in_doubt = verdict.passed and self.step.may_ignore_batch and guess.size > 1
        if is_in_doubt and not sweep.parts_differ():
            why = "the step gives the same gradient for different parts of its batch"
            hint = "Let the function given to `watch.step` take its samples from its argument."
            return unchecked(why, hint, may_retry=True)
        self.traits = prober.traits
        if verdict.passed:
            verdict.noise = sweep.noise()
            verdict.left_out += ["compiled kernels"] * prober.sandbox.has_met_compiled_code
            if lost := located(lambda: shrunk_by_collectives(prober)):
                return replace(lost, table=verdict.table)
        elif verdict.cause == "sum_reduction" and (doubt := self._doubt_about_sum(prober)):
            return doubt
        seconds = self.settings.cpu_seconds if self.compares_with_cpu else 0
        return with_cpu_reference(sweep, verdict, seconds)

    def _failed_on_a_part(self, error: ProbeFailed) -> GradientVerdict:
        why = f"on a part of the batch, {error}".rstrip(".")
        if not error.raised:
            return unchecked(why, may_retry=True)
        if not (self.loader.stacks and self.loader.last_size):
            return unchecked(why, USE_A_SPLITTER)
        return unchecked(
            f"{why}. The epoch's last batch has only {counted(self.loader.last_size, 'sample')}, "
            "and will probably fail in the same way",
            "Take the batch's size from its tensors, or pass `drop_last=True` to the loader.",
        )

    def _doubt_about_sum(self, prober: Prober) -> GradientVerdict | None:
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
            why = "the loss is a sum divided by one, perhaps a count with nothing to count"
            doubt = unchecked(why, may_retry=True)
        elif any(math.isclose(n * f.value, 1, rel_tol=1e-6) for n in members for f in divisors):
            why = "the loss is divided by a count in the batch, which its parts cannot share"
            doubt = None if self.settings.split_batch else unchecked(why, USE_A_SPLITTER)
        return prober.peers.first(doubt)

    def _sizes(self, batch_size: int) -> Sequence[int]:
        return self.settings.batch_sizes or [*doubling(1, batch_size), batch_size]
