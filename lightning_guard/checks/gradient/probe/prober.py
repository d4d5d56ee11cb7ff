"""Run the step on chosen samples under chosen conditions, and measure the result."""

import copy
import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch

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
from lightning_guard.checks.gradient.probe.fixed_randomness import QUANTILES
from lightning_guard.checks.gradient.probe.observer import Keep, Outcome, run_step
from lightning_guard.compat.devices import CPU
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.splits import UNSPLIT, SplitGuess
from lightning_guard.engine.batches.tree import clone_batch, to_device
from lightning_guard.engine.ops.float32 import HALVES
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun, OutOfMemory, OutOfTime
from lightning_guard.engine.rerun.collectives import OutOfStep, in_lockstep
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.findings.errors import is_ours, is_out_of_memory, who_raised

Samples = Sequence[int]

_LARGEST_LOSS_SCALE = 1024.0


class ProbeFailed(Exception):
    """The step raised or gave no loss; the text says which, as a clause."""

    def __init__(self, reason: str, raised: bool = True) -> None:
        super().__init__(reason)
        self.raised = raised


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
    """Probes one batch, and remembers the results.

    Attributes:
        split: How the batch is taken apart. Positions beyond its size wrap around.
        peers: The ranks that probe together and see the mean of their results. Once the survey has
            shown that the step does not communicate, each rank is on its own.
    """

    def __init__(self, sandbox: Sandbox, batch: Any, ranks: Ranks) -> None:
        self.sandbox, self.step, self.device = sandbox, sandbox.step, sandbox.device
        self.batch, self.split, self.ranks, self.peers = batch, UNSPLIT, ranks, ranks
        self.traits = Traits()
        parameters = self.step.module.named_parameters()
        self.sketcher = Sketcher(name for name, p in parameters if p.requires_grad)
        self._probes: dict[tuple[tuple[int, ...], Conditions, int], Probe] = {}

    @property
    def size(self) -> int:
        return self.split.size

    @property
    def together(self) -> bool:
        return self.peers.world_size > 1

    def survey(self, split: SplitGuess, samples: Samples, loss_scale: float) -> bool:
        """Start afresh, run the step as it is, and learn its traits.

        Returns:
            False if the loss is NaN or Inf for single samples too, which no batch size explains.
        """
        self.split, self.traits, self._probes = split, Traits(), {}
        traits, survey, began = self.traits, Survey(), monotonic()
        recording = frozen_batch_norm.recording(self.step.module, self.device, traits.statistics)
        loss = self.measure(samples, NATURAL, recording, survey).loss
        traits.draws, traits.rounding = survey.draws, Rounding.of(survey.dtypes, self.device)
        traits.has_halves = not survey.dtypes.isdisjoint(HALVES)
        self.peers = self.ranks if traits.communicates else Ranks()
        with suppress(ProbeFailed):
            singles = (self.loss([sample], NATURAL) for sample in (samples[0], samples[-1]))
            if not (math.isfinite(loss) or any(map(math.isfinite, singles))):
                return False
        is_late = 2 * monotonic() - began > self.sandbox.budget.deadline
        if is_late and self.ranks.world_size == 1:  # not even a repeat would fit
            raise OutOfTime("the other probes would not fit")
        if torch.float16 in survey.dtypes:
            for traits.float16_scale in (min(loss_scale, _LARGEST_LOSS_SCALE), 1.0):
                self._probes = {}
                if self.measure(samples, NATURAL, Survey()).is_finite:
                    break
        if traits.draws or self.together:
            self._choose_quantile(samples)
        return True

    def _choose_quantile(self, samples: Samples) -> None:
        """Find a constant noise that leaves the step something to learn from, if it needs one."""
        is_finite = self.measure(samples, NATURAL).is_finite
        for self.traits.quantile in (*QUANTILES, None) if is_finite else QUANTILES[:1]:
            self._probes.pop(self._key(samples, STEADY), None)
            with suppress(ProbeFailed):
                probe = self.measure(samples, STEADY, remaining := Survey())
                if not self.peers.first(remaining.draws):
                    self.traits.quantile = None
                    return
                if probe.is_finite and probe.sketch.any():
                    return

    def branch(self) -> "Prober":
        """Return a prober that knows the results so far, and keeps its own to itself."""
        twin = copy.copy(self)
        twin._probes = dict(self._probes)
        return twin

    def widened(self) -> "Prober":
        """Return a prober that runs the same step in float32."""
        twin, rounding = copy.copy(self), Rounding.of((), self.device)
        twin.traits = replace(
            self.traits, rounding=rounding, has_halves=False, is_widened=True, float16_scale=None
        )
        twin._probes = {}
        return twin

    def note_repeatable(self, samples: Samples) -> None:
        """Record that a second run of the step as it is has given the same result."""
        self._probes[self._key(samples, NATURAL, 1)] = self.measure(samples, NATURAL)

    def measure(
        self, samples: Samples, conditions: Conditions = STEADY, *also: Context, repeat: int = 0
    ) -> Probe:
        """Return the loss and the gradient, from memory unless `repeat` numbers a new run."""
        if (key := self._key(samples, conditions, repeat)) not in self._probes:
            probe = self.measure_locally(samples, conditions, *also)
            if self.traits.communicates:
                sketch = self.ranks.mean(probe.sketch)
                probe = Probe(self.ranks.mean(probe.loss), sketch, float(np.linalg.norm(sketch)))
            self._probes[key] = probe
        return self._probes[key]

    def measure_locally(self, samples: Samples, conditions: Conditions, *also: Context) -> Probe:
        """Return this rank's loss and gradient, whatever the other ranks have."""
        # In proportion to the size, so that the same values underflow in every probe.
        scale = self.traits.float16_scale
        scale = 1.0 if scale is None else scale * len(samples) / self.size
        outcome = self.run(samples, conditions, *also, scale=scale, keep=self.sketcher.summary)
        summaries = self.sketcher.collect_summaries(outcome.gradients) / scale
        sketch, norm = summaries[:, :WIDTH], math.hypot(*summaries[:, WIDTH])
        if not math.isfinite(norm):  # a norm in float32 overflows long before the gradient does
            norm = float(np.linalg.norm(sketch))
        return Probe(outcome.loss.item(), sketch, norm)

    def loss(self, samples: Samples, conditions: Conditions, *also: Context) -> float:
        """Run only the forward pass, and return the mean of the peers' losses."""
        return self.peers.mean(self.run(samples, conditions, *also).loss.item())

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

    def run(
        self,
        samples: Samples,
        conditions: Conditions,
        *also: Context,
        scale: float | None = None,
        keep: Keep = do_nothing,
    ) -> Outcome:
        """Run the step once, inside the contexts `also`, and backward too if `scale` is given.

        Raises:
            ProbeFailed: On all ranks that probe together, as is `CannotRerun`.
        """
        self.sandbox.is_alone = self.ranks.world_size > 1 and not self.together
        arguments = samples, self._effective(conditions), also, scale, keep
        if not self.together:
            return self._attempt(None, *arguments)
        failure: BaseException | None = None
        try:
            with in_lockstep(self.ranks) as lockstep:
                outcome = self._attempt(lockstep, *arguments)
        except (ProbeFailed, CannotRerun) as error:
            failure = error
        if failure := self.ranks.reduce(failure, _more_telling):
            raise ProbeFailed(str(failure)) if isinstance(failure, OutOfStep) else failure
        self.traits.communicates |= lockstep.has_communicated
        return outcome

    def _attempt(
        self,
        lockstep: Context | None,
        samples: Samples,
        conditions: Conditions,
        also: Sequence[Context],
        scale: float | None,
        keep: Keep,
    ) -> Outcome:
        imposed = self.traits.imposing(conditions, self.step, len(samples) / self.size)
        try:
            batch = self.batch
            if list(samples) != list(range(self.size)):
                batch = self.split.select(batch, [sample % self.size for sample in samples])
            batch = clone_batch(to_device(batch, CPU) if conditions.on_cpu else batch)
            attempt = self.sandbox.attempt(lockstep, imposed, *also)
            with torch.inference_mode(False), torch.enable_grad(), attempt:
                outcome = run_step(self.step, batch, scale, keep)
        except Exception as error:
            if not is_ours(error):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            if is_out_of_memory(error):
                raise OutOfMemory(f"a probe of {len(samples)} samples ran out of memory") from None
            text = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:200]
            raise ProbeFailed(f"{who_raised(error)} raised {text}") from error
        if outcome is None:
            is_manual = self.step.updates_itself
            missing = "did not call `manual_backward`" if is_manual else "returned no loss"
            raise ProbeFailed(f"the step {missing}", raised=False)
        return outcome

    def _effective(self, conditions: Conditions) -> Conditions:
        """Drop the conditions that change nothing for this step, so that more probes are shared.

        Ranks that probe together must share the same ones, even if only some of them draw noise.
        """
        quiet = conditions.quiet and (self.traits.draws > 0 or self.together)
        frozen = conditions.frozen and bool(self.traits.statistics)
        return replace(conditions, quiet=quiet, frozen=frozen)

    def _key(self, samples: Samples, conditions: Conditions, repeat: int = 0) -> Any:
        return tuple(samples), self._effective(conditions), repeat
