"""Run a recorded step again, with the recorded batch or another."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.collectives import in_lockstep
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.step import Step

T = TypeVar("T")
Weights = dict[str, Tensor]


@dataclass
class RerunOptions:
    """How to repeat a step, beyond its record.

    Attributes:
        results: Names of the buffers, or of an evaluation step's outputs, that went bad.
        loss_factor: What the loss was multiplied by: the scaler's scale, over the accumulation.
        weights: Those that differ from the module's at the start, and after each manual update.
        factors: By which some weights are multiplied first.
        error: The type of the exception that the step raised.
        stand_in: The loss that the step returned in place of a real one; NaN for none at all.
        is_broken: The run has gone NaN, so a rerun may do what it may not to a healthy one.
    """

    results: Sequence[str] = ()
    loss_factor: float = 1.0
    weights: list[Weights] = field(default_factory=list)
    factors: dict[str, float] = field(default_factory=dict)
    error: type[BaseException] | None = None
    stand_in: float | None = None
    is_broken: bool = False

    @property
    def has_decided(self) -> bool:
        """Whether the step raised or gave up, which it may have done over a value."""
        return self.error is not None or self.stand_in is not None


class Attempt(NamedTuple):
    """What one rerun works with."""

    step: Step
    batch: Any
    parameters: Mapping[str, Tensor]
    mode: Any
    options: RerunOptions
    has_company: bool


class Rerun(Generic[T]):
    """Reruns of one step, which all ranks make together since the step may hold collectives.

    Args:
        work: Runs the step, and returns what it saw.
        alone: This rank is one of several but reruns by itself.

    Attributes:
        not_rewound: What the step writes and its record does not hold. The first run tells.
    """

    def __init__(
        self,
        record: StepRecord,
        options: RerunOptions,
        ranks: Ranks,
        work: Callable[[Attempt], T],
        *,
        alone: bool = False,
    ) -> None:
        self.record, self.options, self.module = record, options, record.step.module
        self.not_rewound: list[str] = []
        self._ranks, self._work, self._alone = ranks, work, alone

    @contextmanager
    def opened(self) -> Iterator["Rerun[T]"]:
        """Open a sandbox at the start of the step on every rank, or raise `CannotRerun` on all."""
        record, strict = self.record, not self.options.is_broken
        step, start = record.step, record.snapshot
        self._sandbox = sandbox = Sandbox(
            step, record.device, record.batch, start=start, strict=strict, is_alone=self._alone
        )
        with ExitStack() as stack:

            def open_sandbox() -> None:
                if record.obstacle:
                    raise CannotRerun(record.obstacle)
                stack.enter_context(sandbox)

            self._ranks.on_every_rank(open_sandbox)
            if record.snapshot:
                sandbox.review_next(lambda: self.not_rewound.extend(sandbox.not_rewound()))
            try:
                yield self
            except (Exception, CannotRerun):
                self._keep_company()
                raise
            self._keep_company()

    def run(
        self, batch: Any = None, step: Step | None = None, mode: Any = None, compiled: bool = False
    ) -> T:
        """Run the step under a dispatch `mode`. `batch` and `step` replace the recorded ones."""
        wishes = self._ranks.reduce({"compiled" if compiled else "eager"}, operator.or_)
        batch, step = self.record.batch if batch is None else batch, step or self.record.step
        return self._run(step, batch, mode, compiled, wishes)

    def run_earlier(self, earlier: EarlierStep, mode: Any = None) -> T:
        """Run an earlier batch from this step's start."""
        return self.run(earlier.batch, replace(self.record.step, others=earlier.step.others), mode)

    @property
    def unknown_kernel(self) -> str | None:
        return self._sandbox.unknown_kernel

    @contextmanager
    def at_start(self, *modes: Any, compiled: bool = False) -> Iterator[Mapping[str, Tensor]]:
        """Put the module as it was before the step."""
        with self._sandbox.attempt(*modes, compiled=compiled) as parameters:
            for weights in self.options.weights[:1]:
                load_weights(weights, parameters)
            for name in self.options.factors.keys() & parameters.keys():
                parameters[name].data.mul_(self.options.factors[name])
            yield parameters

    def _keep_company(self) -> None:
        """Run the step for as long as another rank still does."""
        while wishes := self._ranks.reduce(set[str](), operator.or_):
            with suppress(Exception, CannotRerun):  # only the other rank's outcome counts
                self._run(self.record.step, self.record.batch, None, False, wishes)

    def _run(self, step: Step, batch: Any, mode: Any, compiled: bool, wishes: set[str]) -> T:
        has_company = self._ranks.world_size > 1
        with ExitStack() as stack:
            below = None
            # No dispatch mode can watch compiled code, so then no rank waits for the others.
            if has_company and "compiled" not in wishes:
                below = stack.enter_context(in_lockstep(self._ranks))
            batch = clone_batch(batch)
            parameters = stack.enter_context(self.at_start(below, mode, compiled=compiled))
            return self._work(Attempt(step, batch, parameters, mode, self.options, has_company))


def load_weights(weights: Weights, parameters: Mapping[str, Tensor]) -> None:
    # The sandbox puts `.data` back; the copy keeps a step's own edits out of the record.
    for name, value in weights.items():
        parameters[name].data = value.clone()


def weights_over_time(record: StepRecord) -> list[Weights]:
    """Work back from the present weights through the record's updates."""
    names = {id(p): name for name, p in record.step.module.named_parameters()}
    earlier: Weights = {}
    timeline = []
    for update in reversed(record.updates):
        weights = update.weights if update else {}
        before = {names[id(p)]: (p, value) for p, value in weights.items() if id(p) in names}
        timeline.append({name: earlier.get(name, p.data) for name, (p, _) in before.items()})
        earlier |= {name: value for name, (_, value) in before.items()}
    return [earlier, *reversed(timeline)]
