"""Every check in one callback."""

import copy
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, TypeVar

from lightning.fabric import Fabric
from lightning.pytorch import LightningModule, Trainer
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_guard.engine import options
from lightning_guard.engine.check import Check
from lightning_guard.engine.run import Guarding
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import Silencing
from lightning_guard.hosts.loop.host import Plan
from lightning_guard.hosts.loop.parts import Models, Parts
from lightning_guard.hosts.loop.watch import Watch
from lightning_guard.hosts.precision.attach import guarded_clipping
from lightning_guard.hosts.trainer.accumulation import exact_accumulation
from lightning_guard.hosts.trainer.callbacks import (
    AnomalyLocator,
    CheckCallback,
    GradientMeanCheck,
    LearningCheck,
    MemoryTracker,
    ProgressCheck,
    UpdateCheck,
)
from lightning_guard.hosts.trainer.hooks import EventCallback, own_attributes
from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.namespaces import Callback
from lightning_guard.registry import CHECKS

Part = TypeVar("Part", bound=CheckCallback)

TWO_GUARDS = (
    "The Trainer has two Guard callbacks; keep one. GuardCLI and the lightning-guard command add "
    "their own, so with them use `--guard.*` flags or a `guard:` section and remove Guard from "
    "`trainer.callbacks`."
)

_STORED_AS_BUILTINS = {"update": UpdateCheck, "learning": LearningCheck, "progress": ProgressCheck}
"""A program's allow-list for `torch.load` may be older than these classes, as a pickle may be."""
_NOTIFY_LEFT_OUT = (
    "A Guard was pickled without its `notify`, which pickle cannot store. Pass a module's own "
    "function or its import path, so that spawned processes can call it."
)


class Guard(EventCallback):
    """Finds the cause of NaNs, wrong gradients, runs that do not learn and growing memory.

    Args:
        anomaly: Locate NaN, Inf and spikes: True, False or a configured `AnomalyLocator`.
        gradient: Verify that the gradient is the batch's mean: True, False or a configured
            `GradientMeanCheck`.
        update: Find weights that silently do not learn: True, False or a configured `UpdateCheck`.
        learning: Test that the model learns the right thing: True, False or a configured
            `LearningCheck`.
        progress: Say where a run hangs: True, False or a configured `ProgressCheck`.
        memory: Explain growing memory: True, False or a configured `MemoryTracker`.
        clipping: Make `gradient_clip_val` work on sparse gradients and with fused optimizers,
            under whichever precision the Trainer has.
        exact_accumulation: Weight accumulated batches and ranks by their counts, as
            `ExactAccumulation` does. This changes the gradients.
        notify: A function, or its import path. It gets each warning and error as a `Finding`, on
            rank zero and before anything is raised.

    Example:
        >>> guard = Guard(anomaly=AnomalyLocator(on_finding="skip"), memory=False)
        >>> guard.anomaly.on_finding, guard.memory
        ('skip', None)
    """

    silencing: Silencing = "code"
    """Whatever builds a Guard from flags or a file says so here, for a report's `Silence` line."""

    def __init__(
        self,
        *,
        anomaly: bool | AnomalyLocator = True,
        gradient: bool | GradientMeanCheck = True,
        update: bool | UpdateCheck = True,
        learning: bool | LearningCheck = True,
        progress: bool | ProgressCheck = True,
        memory: bool | MemoryTracker = True,
        clipping: bool = True,
        exact_accumulation: bool = False,
        notify: str | Callable[[Finding], object] | None = None,
    ) -> None:
        self.anomaly = _part("anomaly", anomaly, AnomalyLocator)
        self.gradient = _part("gradient", gradient, GradientMeanCheck)
        self.update = _part("update", update, UpdateCheck)
        self.learning = _part("learning", learning, LearningCheck)
        self.progress = _part("progress", progress, ProgressCheck)
        self.memory = _part("memory", memory, MemoryTracker)
        self.clipping = options.flag("clipping", clipping)
        self.exact_accumulation = options.flag("exact_accumulation", exact_accumulation)
        options.function("notify", notify)
        self.notify = notify
        self._reset()

    def __copy__(self) -> "Guard":
        twin = object.__new__(type(self))
        twin.__setstate__(self._state() | {"notify": self.notify})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guard":
        """A copy notifies the same function, and not a copy of the object that it belongs to."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self._state(), memo) | {"notify": self.notify})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps(self.notify)
        except Exception:
            warn(_NOTIFY_LEFT_OUT, GuardWarning)  # a checkpoint may be what is being saved
            return self._state()
        return self._state() | {"notify": self.notify}

    def _state(self) -> dict[str, Any]:
        state = own_attributes(self, but=("_parts", "_cleanup", "notify"))
        for name, kind in _STORED_AS_BUILTINS.items():
            if type(state[name]) is kind:
                state[name] = state[name].__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"exact_accumulation": False, "notify": None} | state)
        for name, kind in _STORED_AS_BUILTINS.items():
            if isinstance(saved := state.get(name, {}), dict):
                setattr(self, name, part := kind())
                if saved:
                    part.__setstate__(saved)
        self._reset()

    def _reset(self) -> None:
        self._parts: list[CheckCallback] = [p for name in CHECKS if (p := getattr(self, name))]
        self._listeners = {}
        self._cleanup: ExitStack | None = None

    @property
    def findings(self) -> list[Finding]:
        """Every check's findings, oldest first."""
        found = (finding for part in self._parts for finding in part.findings)
        return sorted(found, key=lambda finding: finding.time)

    def watch(
        self,
        model: Models,
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer],
        *,
        fabric: Fabric | None = None,
        scaler: GradScaler | None = None,
        log_dir: str | os.PathLike[str] = ".",
        planned_steps: int | None = None,
        planned_epochs: int | None = None,
    ) -> Watch:
        """Return a context in which the checks watch a loop of your own, with or without Fabric.

        Args:
            model: As the loop calls it, wrapped or not. Several go in a list or a dict.
            optimizer: Likewise.
            fabric: The one that has set up the model. Its loggers get the scalars and the tab.
            scaler: The loop's own `GradScaler`.
            log_dir: Where findings and bundles go, and the tab's events unless Fabric has a
                `TensorBoardLogger`.
            planned_steps: How many optimizer steps the loop is to make, for the forecast of memory
                and to tell a schedule's end from a rate that has died. Nothing is stopped by it.
            planned_epochs: Likewise, in passes over `watch.loader`.
        """
        if self.exact_accumulation:
            raise ValueError("`exact_accumulation` needs a Trainer; a loop divides its own loss.")
        parts = Parts.checked(model, optimizer, fabric, scaler)
        plan = Plan.checked(planned_steps, planned_epochs)
        return Watch(self._parts, self._guarding(), parts, log_dir, plan)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._refuse_twins(trainer)
        if self._cleanup is not None:  # another callback's `on_exception` has raised before ours
            self.teardown(trainer, pl_module, stage)
        run = TrainerHost.join(trainer).run
        self._cleanup = cleanup = ExitStack()
        cleanup.enter_context(run.call(self._guarding()))
        if self.clipping and stage == "fit":
            cleanup.enter_context(guarded_clipping(trainer))
        if self.exact_accumulation and stage == "fit":
            cleanup.enter_context(exact_accumulation(trainer))
        cleanup.enter_context(self._connected(trainer, self._parts))
        for part in self._parts:
            part.setup(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with self._ending() as ending:
            for part in self._parts:
                ending.callback(part.teardown, trainer, pl_module, stage)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._cleanup is None:
            self._record_death(trainer, exception)
        else:
            TrainerHost.of(trainer).run.note_error(exception)
        with self._ending() as ending:
            for part in self._parts:
                ending.callback(part.on_exception, trainer, pl_module, exception)

    # Lightning looks through `wraps` and so leaves two Guards to `_refuse_twins`. Its own error
    # would advise giving each a `state_key`.
    @wraps(Callback.state_dict)
    def state_dict(self) -> dict[str, Any]:
        return {part.check: part.state_dict() for part in self._parts}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part in self._parts:
            if part.check in state_dict:
                part.load_state_dict(state_dict[part.check])

    def _ending(self) -> ExitStack:
        cleanup, self._cleanup = self._cleanup, None
        return cleanup or ExitStack()

    def _record_death(self, trainer: Trainer, error: BaseException) -> None:
        """An exception came before our `setup`, after our `teardown`, or from a spawned rank."""
        if trainer.world_size == 1:
            # Whatever has failed may be what we need to begin, and has its own exception.
            with suppress(Exception), (run := TrainerHost.join(trainer).run).call(self._guarding()):
                run.note_error(error)
        elif trainer.is_global_zero:  # the other ranks would not join us
            terminal.say(f"the run has ended on {type(error).__name__}.")

    def _refuse_twins(self, trainer: Trainer) -> None:
        staying = (c for c in vars(trainer)["callbacks"] if not getattr(c, "makes_way", False))
        others = [callback for callback in staying if callback is not self]
        if any(isinstance(other, Guard) for other in others):
            raise ValueError(TWO_GUARDS)
        for part in self._parts:
            if any(isinstance(other, Check) and other.check == part.check for other in others):
                name = type(part).__name__
                raise ValueError(
                    f"Guard has its own {name}, and the Trainer has another. "
                    f"Pass yours to it instead: Guard({part.check}={name}(...))."
                )

    def _guarding(self) -> Guarding:
        checks = [part.check for part in self._parts]
        return Guarding(checks, self.silencing, options.function("notify", self.notify))


def _part(name: str, choice: bool | Part, kind: type[Part]) -> Part | None:
    if isinstance(choice, kind):
        return choice
    if not isinstance(choice, bool):
        raise TypeError(
            f"`{name}` must be True, False or an instance of {kind.__name__}; got {choice!r}."
        )
    return kind() if choice else None  # type: ignore[call-arg]
