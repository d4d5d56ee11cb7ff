"""Run the step on chosen samples under chosen conditions, and measure the result."""

import copy
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_guard.checks.gradient.compare.projection import WIDTH, Sketch, Sketcher
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.probe import frozen_batch_norm
from lightning_guard.checks.gradient.probe.conditions import (
    NATURAL,
    STEADY,
    Conditions,
    Context,
    Survey,
    Traits,
)
from lightning_guard.checks.gradient.probe.fixed_randomness import (
    QUANTILES,
)
from lightning_guard.checks.gradient.probe.observer import Keep, NoLoss, Outcome, nothing, run_step
from lightning_guard.engine.batches.tree import clone_batch, to_device
from lightning_guard.engine.ops.float32 import HALVES
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun, OutOfMemory, OutOfTime
from lightning_guard.engine.rerun.collectives import OutOfStep, in_lockstep
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.step import Step
from lightning_guard.findings.errors import is_ours, is_out_of_memory, who_raised

T = TypeVar("T")
Samples = Sequence[int]

_LARGEST_LOSS_SCALE = 1024.0


class ProbeFailed(Exception):
    """The step raised or gave no loss; the text says which, as a clause."""

    def __init__(self, reason: str, raised: bool = True) -> None:
        super().__init__(reason)
        self.raised = raised


class NeverFinite(Exception):
    """No batch size explains the loss."""


class Probe(NamedTuple):
    loss: float
    sketch: Sketch
    norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite(self.sketch).all())


def _more_telling(*failures: BaseException | None) -> BaseException | None:
    """A rank that is out of step has only seen the effect of another's failure."""
    return min(failures, key=lambda failure: (failure is None, isinstance(failure, OutOfStep)))


class Prober:
    """Probes one batch. Where the step communicates, all ranks probe together and see the mean.

    Attributes:
        size: The number of samples in the batch. Higher positions wrap around.
        select: Makes a batch of the given samples.
    """

    def __init__(
        self, step: Step, batch: Any, sandbox: Sandbox, device: torch.device, ranks: Ranks
    ) -> None:
        self.step, self.batch, self.device, self.ranks = step, batch, device, ranks
        self.sketcher = Sketcher(n for n, p in step.module.named_parameters() if p.requires_grad)
        self.traits = Traits()
        self.size = 1
        self.select: Callable[[Any, list[int]], Any] = lambda batch, samples: batch
        self.together = ranks.world_size > 1
        self.sandbox, self._may_give_up = sandbox, False
        self._probes: dict[tuple[tuple[int, ...], Conditions], Probe] = {}

    def survey(self, samples: Samples, loss_scale: float) -> None:
        """Run the step as it is, and learn its traits.

        Raises:
            NeverFinite: The loss is NaN or Inf, and for single samples too.
        """
        traits, survey = self.traits, Survey()
        recording = frozen_batch_norm.recording(self.step.module, self.device, traits.statistics)
        began, self._may_give_up = monotonic(), self.ranks.world_size == 1
        try:
            loss = self.measure(samples, NATURAL, recording, survey).loss
        finally:
            has_given_up, self._may_give_up = self._may_give_up, False
        if has_given_up and not math.isfinite(loss):
            self._try_single_samples(samples)
        is_late = 2 * monotonic() - began > self.sandbox.budget.deadline
        if is_late and self.ranks.world_size == 1:  # not even a repeat would fit
            raise OutOfTime("the other probes would not fit")
        traits.draws, traits.rounding = survey.draws, Rounding.of(survey.dtypes, self.device)
        traits.has_halves = not survey.dtypes.isdisjoint(HALVES)
        self.together = bool(traits.collectives)
        if torch.float16 in survey.dtypes:
            for traits.float16_scale in (min(loss_scale, _LARGEST_LOSS_SCALE), 1.0):
                self.forget()
                if self.measure(samples, NATURAL, Survey()).is_finite:
                    break
        if traits.draws or self.together:
            self._choose_quantile(samples)

    def repeat_survey(self, samples: Samples) -> None:
        # Under a mode as well: some composite ops round differently without one.
        self.measure(samples, replace(NATURAL, repeat=1), Survey())

    @contextmanager
    def quickly(self) -> Iterator[Callable[[], None]]:
        """Leave the ops unwatched. Such probes round differently, so yield a way to forget them."""
        before = dict(self._probes)
        with self.sandbox.untraced():
            yield lambda: self._keep_only(before)

    def _keep_only(self, probes: dict[Any, Probe]) -> None:
        """Keep a repeat that agreed, too: it was made before other sizes could leave their mark."""
        rounding = self.traits.rounding
        for (samples, conditions), probe in self._probes.items():
            first = probes.get((samples, replace(conditions, repeat=0)))
            is_same = (
                first and rounding.difference(first.sketch, probe.sketch) <= rounding.gradients
            )
            if first and is_same and conditions.repeat == 1:
                probes[samples, conditions] = first
        self._probes = probes

    def _try_single_samples(self, samples: Samples) -> None:
        """Spare the backward passes of a step that the anomaly check is about to explain."""
        self.forget()
        with suppress(ProbeFailed):
            losses = (self.run([n], NATURAL).loss for n in {samples[0], samples[-1]})
            if not any(math.isfinite(self.read(loss)) for loss in losses):
                raise NeverFinite
        self.measure(samples, NATURAL, Survey())

    def _choose_quantile(self, samples: Samples) -> None:
        """Find a constant noise that leaves the step something to learn from, if it needs one."""
        is_finite = self.measure(samples, NATURAL).is_finite
        for self.traits.quantile in (*QUANTILES, None) if is_finite else QUANTILES[:1]:
            self.forget(lambda conditions: conditions.quiet)
            with suppress(ProbeFailed):
                probe = self.measure(samples, STEADY, remaining := Survey())
                if not self.agreed(remaining.draws):
                    self.traits.quantile = None
                    return
                if probe.is_finite and probe.sketch.any():
                    return

    def widened(self) -> "Prober":
        """Return a prober that runs the same step in float32."""
        twin, rounding = copy.copy(self), Rounding.of((), self.device)
        twin.traits = replace(
            self.traits, rounding=rounding, has_halves=False, is_widened=True, float16_scale=None
        )
        twin.forget()
        return twin

    def forget(self, is_stale: Callable[[Conditions], bool] = lambda conditions: True) -> None:
        self._probes = {key: probe for key, probe in self._probes.items() if not is_stale(key[1])}

    def measure(self, samples: Samples, conditions: Conditions = STEADY, *also: Context) -> Probe:
        """Return the loss and the gradient, from memory if this probe has run."""
        key = tuple(samples), self.traits.effective(conditions, self.together)
        if key not in self._probes:
            # In proportion to the size, so that the same values underflow in every probe.
            scale = self.traits.float16_scale
            scale = 1.0 if scale is None else scale * len(samples) / self.size
            summary = self.sketcher.summary
            loss, rows, _ = self.run(samples, conditions, *also, scale=scale, keep=summary)
            summaries = self.sketcher.collect_summaries(rows) / scale
            sketch, norm = summaries[:, :WIDTH], math.hypot(*summaries[:, WIDTH])
            if self.traits.collectives:
                sketch = self.ranks.mean(sketch)
            if self.traits.collectives or not math.isfinite(norm):
                norm = float(np.linalg.norm(sketch))
            self._probes[key] = Probe(self.read(loss), sketch, norm)
        return self._probes[key]

    def own_sketch(self, conditions: Conditions, *also: Context) -> Sketch:
        """Return the whole batch's gradient on this rank, whatever the others have."""
        scale = self.traits.float16_scale or 1.0
        summary = self.sketcher.summary
        outcome = self.run(range(self.size), conditions, *also, scale=scale, keep=summary)
        return self.sketcher.collect_summaries(outcome.gradients)[:, :WIDTH] / scale

    def state_after(self, samples: Samples) -> Snapshot:
        """Run the step as it is, and return what it has changed."""
        states: list[Snapshot] = []
        self.sandbox.review_next(lambda: states.append(self.sandbox.state_now()))
        self.run(samples, NATURAL, scale=1.0)
        return states[0]

    @contextmanager
    def starting_from(self, start: Snapshot) -> Iterator[None]:
        self.sandbox.start_from(start)
        probes, self._probes = self._probes, {}
        try:
            yield
        finally:
            self.sandbox.start_from(None)
            self._probes = probes

    def anywhere(self, flag: bool) -> bool:
        """Say whether any rank that probes with this one has the flag."""
        return self.ranks.any(flag) if self.together else flag

    def read(self, loss: Tensor) -> float:
        return self.ranks.mean(loss.item()) if self.traits.collectives else loss.item()

    def agreed(self, value: T) -> T:
        """Return rank zero's value where the ranks must take the same next step."""
        return self.ranks.first(value) if self.together else value

    def run(
        self,
        samples: Samples,
        conditions: Conditions,
        *also: Context,
        scale: float | None = None,
        keep: Keep = nothing,
    ) -> Outcome:
        """Run the step once, inside the contexts `also`, and backward too if `scale` is given.

        Raises:
            ProbeFailed: On all ranks that probe together, as is `CannotRerun`.
        """
        self.sandbox.is_alone = self.ranks.world_size > 1 and not self.together
        if not self.together:
            return self._attempt(samples, conditions, (), also, scale, keep)
        failure: BaseException | None = None
        try:
            with in_lockstep(self.ranks) as lockstep:
                outcome = self._attempt(samples, conditions, [lockstep], also, scale, keep)
        except (ProbeFailed, CannotRerun) as error:
            failure = error
        if failure := self.ranks.reduce(failure, _more_telling):
            raise ProbeFailed(str(failure)) if isinstance(failure, OutOfStep) else failure
        self.traits.collectives = self.traits.collectives or lockstep.collectives
        return outcome

    def _attempt(
        self,
        samples: Samples,
        conditions: Conditions,
        below: Sequence[Context],
        above: Sequence[Context],
        scale: float | None,
        keep: Keep,
    ) -> Outcome:
        conditions, traits = self.traits.effective(conditions, self.together), self.traits
        try:
            batch = self.batch
            if list(samples) != list(range(self.size)):
                batch = self.select(batch, [sample % self.size for sample in samples])
            if conditions.on_cpu:
                batch = to_device(batch, torch.device("cpu"))
            batch = clone_batch(batch)
            imposed = traits.imposing(conditions, self.step, len(samples) / self.size)
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                self.sandbox.attempt(*below, imposed, *above),
            ):
                return run_step(self.step, batch, scale, keep, if_finite=self._may_give_up)
        except NoLoss as error:
            raise ProbeFailed(str(error), raised=False) from None
        except Exception as error:
            if not is_ours(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            if is_out_of_memory(error):
                raise OutOfMemory(f"a probe of {len(samples)} samples ran out of memory") from None
            text = str(error).strip().partition("\n")[0][:200]
            raise ProbeFailed(
                f"{who_raised(error)} raised {type(error).__name__}: {text}"
            ) from error
