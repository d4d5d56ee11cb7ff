"""Run a recorded step again, with the recorded batch or another, and see what goes bad."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_guard.checks.anomaly.explain.observer import (
    Observation,
    Outcome,
    Script,
    Sink,
    Weights,
    load_weights,
)
from lightning_guard.checks.anomaly.explain.taint import Tracer
from lightning_guard.engine.batches.tree import clone_batch
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.collectives import Lockstep, NoCollectives, on_every_rank
from lightning_guard.engine.rerun.sandbox import Sandbox
from lightning_guard.engine.rerun.step_record import StepRecord


def weights_over_time(record: StepRecord, module: LightningModule) -> list[Weights]:
    """Work back from the present weights through the record's updates."""
    names = {id(p): name for name, p in module.named_parameters()}
    earlier: Weights = {}
    timeline = []
    for update in reversed(record.updates):
        weights = update.weights if update else {}
        before = {names[id(p)]: (p, value) for p, value in weights.items() if id(p) in names}
        timeline.append({name: earlier.get(name, p.data) for name, (p, _) in before.items()})
        earlier |= {name: value for name, (_, value) in before.items()}
    return [earlier, *reversed(timeline)]


class Reenactment:
    """Reruns of one step, which all ranks make together since the step may hold collectives.

    Args:
        alone: This rank is one of several but reruns by itself.

    Attributes:
        not_rewound: What the step writes and its record does not hold. The first run tells.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        record: StepRecord,
        script: Script,
        ranks: Ranks,
        alone: bool = False,
    ) -> None:
        self.sandbox = sandbox
        self.module = cast(LightningModule, sandbox.module)
        self.record = record
        self.script = script
        self.ranks = ranks
        self._alone = alone
        self.not_rewound: list[str] = []
        sandbox.review_next(lambda: self.not_rewound.extend(sandbox.not_rewound()))

    def run(self, *arguments: Any, mode: Any = None, compiled: bool = False) -> Outcome:
        """Run the step under a dispatch `mode`. `arguments` replace the first recorded ones."""
        wishes = self.ranks.gather("compiled" if compiled else "eager")
        arguments = (*arguments, *self.record.arguments[len(arguments) :])
        return self._run_together(arguments, mode, compiled, wishes)

    def keep_company(self) -> None:
        """Run the step for as long as another rank still does."""
        while any(wishes := self.ranks.gather("")):
            with suppress(Exception, CannotRerun):  # only the other rank's outcome counts
                self._run_together(self.record.arguments, None, False, wishes)

    @contextmanager
    def at_start(self, *modes: Any, compiled: bool = False) -> Iterator[Mapping[str, Tensor]]:
        """Put the module as it was before the step."""
        with self.sandbox.attempt(*modes, compiled=compiled) as parameters:
            for weights in self.script.weights[:1]:
                load_weights(weights, parameters)
            yield parameters

    def _run_together(
        self, arguments: tuple[Any, ...], mode: Any, compiled: bool, wishes: list[str]
    ) -> Outcome:
        # No dispatch mode can watch compiled code, so then no rank waits before its collectives.
        if self.ranks.world_size == 1 or "compiled" in wishes:
            below = NoCollectives() if self._alone else None
            return self._run(arguments, below, mode, compiled)
        lockstep = Lockstep(self.ranks)
        try:
            outcome = self._run(arguments, lockstep, mode, compiled)
        except (Exception, CannotRerun):
            lockstep.finish()
            raise
        lockstep.finish()
        return outcome

    def _run(self, arguments: tuple[Any, ...], below: Any, mode: Any, compiled: bool) -> Outcome:
        if compiled and self._alone:
            raise CannotRerun("compiled code could reach a collective unseen")
        batch = clone_batch(arguments[0])
        modes = [each for each in (below, mode) if each is not None]
        with self.at_start(*modes, compiled=compiled) as parameters:
            run = Observation(
                self.module,
                self.record.hook,
                self.script,
                parameters,
                mode if isinstance(mode, Tracer) else None,
            )
            run.introduce(batch)
            try:
                run.step((batch, *arguments[1:]), always_backward=self.ranks.world_size > 1)
            except Exception as error:
                if type(error) is not self.script.error:
                    raise
                taint = run.tracer.last_read if run.tracer else {}
                run.outcome.sinks.insert(0, Sink("error", f"a {type(error).__name__}", taint))
        return run.outcome


@contextmanager
def reenacting(
    module: LightningModule, record: StepRecord, script: Script, ranks: Ranks, alone: bool = False
) -> Iterator[Reenactment]:
    """Open a sandbox at the start of the recorded step, on every rank.

    Raises:
        CannotRerun: Some rank's record does not allow it.
    """
    sandbox = Sandbox(
        module, module.device, record.batch, start=record.snapshot, strict=not script.is_broken
    )
    with ExitStack() as stack:

        def open_sandbox() -> None:
            if record.obstacle:
                raise CannotRerun(record.obstacle)
            stack.enter_context(sandbox)

        on_every_rank(ranks, open_sandbox)
        reenactment = Reenactment(sandbox, record, script, ranks, alone)
        try:
            yield reenactment
        except (Exception, CannotRerun):
            reenactment.keep_company()
            raise
        reenactment.keep_company()
