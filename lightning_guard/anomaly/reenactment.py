"""Run a recorded step again, with the recorded batch or another, and see what goes bad."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from lightning.pytorch import LightningModule

from lightning_guard.anomaly.observation import (
    Observation,
    Outcome,
    Script,
    Sink,
    Weights,
    load_weights,
)
from lightning_guard.anomaly.record import StepRecord
from lightning_guard.anomaly.tracer import Tracer
from lightning_guard.runtime.ranks import Ranks
from lightning_guard.step.batch import clone_batch
from lightning_guard.step.sandbox import Attempt, Sandbox
from lightning_guard.step.tripwires import CannotRerun, NoCollectives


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

    def run(self, *arguments: Any, mode: Any = None, compiled: bool = False) -> Outcome:
        """Run the step under a dispatch `mode`. `arguments` replace the first recorded ones."""
        self.ranks.any(True)
        return self._run((*arguments, *self.record.arguments[len(arguments) :]), mode, compiled)

    def keep_company(self) -> None:
        """Run the step for as long as another rank still does."""
        while self.ranks.any(False):
            with suppress(Exception, CannotRerun):  # only the other rank's outcome counts
                self._run(self.record.arguments, None, False)

    @contextmanager
    def at_start(self, *modes: Any, compiled: bool = False) -> Iterator[Attempt]:
        """Put the module as it was before the step."""
        with self.sandbox.attempt(*modes, compiled=compiled) as attempt:
            for weights in self.script.weights[:1]:
                load_weights(weights, attempt)
            yield attempt

    def _run(self, arguments: tuple[Any, ...], mode: Any, compiled: bool) -> Outcome:
        batch = clone_batch(arguments[0])
        modes = [m for m in (mode, NoCollectives() if self._alone else None) if m is not None]
        with self.at_start(*modes, compiled=compiled) as attempt:
            run = Observation(
                self.module,
                self.record.hook,
                self.script,
                attempt,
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
    if obstacle := next(filter(None, ranks.gather(record.obstacle)), None):
        raise CannotRerun(obstacle)
    with Sandbox(module, module.device, record.snapshot) as sandbox:
        reenactment = Reenactment(sandbox, record, script, ranks, alone)
        try:
            yield reenactment
        finally:
            reenactment.keep_company()
