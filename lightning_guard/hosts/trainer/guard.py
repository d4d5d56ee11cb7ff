"""Every check in one callback."""

import copy
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial, wraps
from typing import Any, overload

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
from lightning_guard.hosts.base import Plan
from lightning_guard.hosts.loop.host import LoopHost
from lightning_guard.hosts.loop.parts import Models, Parts
from lightning_guard.hosts.loop.watch import Watch
from lightning_guard.hosts.precision.attach import guarded_clipping
from lightning_guard.hosts.presets import guard_section
from lightning_guard.hosts.trainer.accumulation import exact_accumulation
from lightning_guard.hosts.trainer.base_callback import Callback
from lightning_guard.hosts.trainer.callbacks import (
    PARTS,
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
from lightning_guard.hosts.transformers.host import is_transformers_trainer
from lightning_guard.hosts.transformers.watch import watching

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
TWO_GUARDS = (
    "The Trainer has two Guard callbacks; keep one. GuardCLI and the lightning-guard command add "
    "their own, so with them use `--guard.*` flags or a `guard:` section and remove Guard from "
    "`trainer.callbacks`."
)

_STORED_AS_BUILTINS = {"update": UpdateCheck, "learning": LearningCheck, "progress": ProgressCheck}
"""A `torch.load` allow-list, or a pickle, may date from before these classes existed."""
_CAUSES = sorted({cause for kind in PARTS.values() for cause in kind.causes})
_NOTIFY_LEFT_OUT = (
    "A Guard was pickled without its `notify`, which pickle cannot store. Pass a module's own "
    "function or its import path, so that spawned processes can call it."
)


class Guard(EventCallback):
    """Finds the cause of NaNs, wrong gradients, runs that do not learn and growing memory.

    Each check is True, False, a mapping of its options, or an instance of its class.

    Args:
        preset: The name of the settings to start from, such as "recover". A mapping changes only
            the options that it names, while an instance brings all of its own.
        ignore: Causes of any check that are neither reported nor acted on.
        anomaly: Locate NaN, Inf and spikes, with an `AnomalyLocator`.
        gradient: Verify that the gradient is the batch's mean, with a `GradientMeanCheck`.
        update: Find weights that silently do not learn, with an `UpdateCheck`.
        learning: Test that the model learns the right thing, with a `LearningCheck`.
        progress: Say where a run hangs, with a `ProgressCheck`.
        memory: Explain growing memory, with a `MemoryTracker`.
        clipping: Make `gradient_clip_val` work on sparse gradients and with fused optimizers,
            under whichever precision the Trainer has.
        exact_accumulation: Weight accumulated batches and ranks by their counts, as
            `ExactAccumulation` does. This changes the gradients.
        notify: A function, or its import path. It gets each warning and error as a `Finding`, on
            rank zero and before anything is raised.

    Example:
        >>> guard = Guard(preset="recover", anomaly={"max_rollbacks": 2}, memory=False)
        >>> guard.anomaly.on_finding, guard.anomaly.max_rollbacks, guard.memory
        ('rollback', 2, None)
    """

    silencing: Silencing = "code"
    """Whatever builds a Guard from flags or a file says so here, for a report's `Silence` line."""

    def __init__(
        self,
        *,
        preset: str | None = None,
        ignore: Sequence[str] | str = (),
        anomaly: bool | AnomalyLocator | Mapping[str, Any] = True,
        gradient: bool | GradientMeanCheck | Mapping[str, Any] = True,
        update: bool | UpdateCheck | Mapping[str, Any] = True,
        learning: bool | LearningCheck | Mapping[str, Any] = True,
        progress: bool | ProgressCheck | Mapping[str, Any] = True,
        memory: bool | MemoryTracker | Mapping[str, Any] = True,
        clipping: bool = True,
        exact_accumulation: bool = False,
        notify: str | Callable[[Finding], object] | None = None,
    ) -> None:
        start = {} if preset is None else guard_section(preset)
        self.anomaly = AnomalyLocator.from_choice(anomaly, start)
        self.gradient = GradientMeanCheck.from_choice(gradient, start)
        self.update = UpdateCheck.from_choice(update, start)
        self.learning = LearningCheck.from_choice(learning, start)
        self.progress = ProgressCheck.from_choice(progress, start)
        self.memory = MemoryTracker.from_choice(memory, start)
        self.clipping = options.flag("clipping", clipping)
        self.exact_accumulation = options.flag("exact_accumulation", exact_accumulation)
        options.function("notify", notify)
        self.notify = notify
        self.ignore = options.some_of("ignore", ignore, _CAUSES)
        for part in self._parts:
            own = (cause for cause in self.ignore if cause in part.causes)
            part.ignore = tuple(dict.fromkeys((*part.ignore, *own)))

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
        state = own_attributes(self, but=["notify"])
        for name, kind in _STORED_AS_BUILTINS.items():
            if type(state[name]) is kind:
                state[name] = state[name].__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"exact_accumulation": False, "notify": None, "ignore": ()} | state)
        for name, kind in _STORED_AS_BUILTINS.items():
            if isinstance(saved := state.get(name, {}), dict):
                setattr(self, name, part := kind())
                if saved:
                    part.__setstate__(saved)

    @property
    def _parts(self) -> list[CheckCallback]:
        return [part for name in PARTS if (part := getattr(self, name))]

    @property
    def findings(self) -> list[Finding]:
        """Every check's findings, oldest first."""
        found = (finding for part in self._parts for finding in part.findings)
        return sorted(found, key=lambda finding: finding.time)

    @overload
    def watch(
        self, trainer: Any, /, *, log_dir: str | os.PathLike[str] | None = None
    ) -> AbstractContextManager[None]: ...

    @overload
    def watch(
        self,
        model: Models,
        optimizer: Optimizers,
        *,
        fabric: Fabric | None = None,
        scaler: GradScaler | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        planned_steps: int | None = None,
        planned_epochs: int | None = None,
    ) -> Watch: ...

    def watch(
        self,
        model: Any,
        optimizer: Optimizers | None = None,
        *,
        fabric: Fabric | None = None,
        scaler: GradScaler | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        planned_steps: int | None = None,
        planned_epochs: int | None = None,
    ) -> Watch | AbstractContextManager[None]:
        """Return a context in which the checks watch a loop of your own, or transformers' Trainer.

        Args:
            model: As the loop calls it, wrapped or not. Several go in a list or a dict. A Trainer
                takes its place, and needs no other argument.
            optimizer: Likewise.
            fabric: The one that has set up the model. Its loggers get the scalars and the tab.
            scaler: The loop's own `GradScaler`.
            log_dir: Where findings and bundles go, and the tab's events unless Fabric has a
                `TensorBoardLogger`. The default is ".", or a Trainer's `output_dir`.
            planned_steps: How many optimizer steps the loop is to make, for the forecast of memory
                and to tell a schedule's end from a rate that has died. Nothing is stopped by it.
            planned_epochs: Likewise, in passes over `watch.loader`.
        """
        if self.exact_accumulation:
            raise ValueError(
                "`exact_accumulation` needs Lightning's Trainer; a loop divides its own loss."
            )
        folder = None if log_dir is None else os.fspath(log_dir)
        if is_transformers_trainer(model):
            others = optimizer, fabric, scaler, planned_steps, planned_epochs
            if any(each is not None for each in others):
                raise TypeError("With a Trainer, `watch` takes no other argument than `log_dir`.")
            return watching(model, self._guarding(), folder)
        parts = Parts.checked(model, optimizer, fabric, scaler)
        for name, length in ("planned_steps", planned_steps), ("planned_epochs", planned_epochs):
            if length is not None:
                options.at_least(name, length, 1, whole=True)
        plan = Plan(planned_steps, planned_epochs)
        return Watch(self._guarding(), partial(LoopHost, parts, folder or ".", plan))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._refuse_twins(trainer)
        super().setup(trainer, pl_module, stage)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with ExitStack() as ending:  # every part must end, even if another raises
            ending.callback(super().teardown, trainer, pl_module, stage)
            for part in self._parts:
                ending.callback(part.teardown, trainer, pl_module, stage)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._scope is None:
            self._record_death(trainer, exception)
        with ExitStack() as ending:
            ending.callback(super().on_exception, trainer, pl_module, exception)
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

    def _enter(self, scope: ExitStack, trainer: Trainer, stage: str) -> None:
        scope.enter_context(self._connected(trainer, self._parts))
        TrainerHost.of(trainer).run.guarding = self._guarding()
        if self.clipping and stage == "fit":
            scope.enter_context(guarded_clipping(trainer))
        if self.exact_accumulation and stage == "fit":
            scope.enter_context(exact_accumulation(trainer))
        for part in self._parts:
            part.setup(trainer, trainer.lightning_module, stage)

    def _record_death(self, trainer: Trainer, error: BaseException) -> None:
        """Record an exception from before `setup`, after `teardown`, or from a spawned rank."""
        if trainer.world_size == 1:
            # We may need the very thing that has failed, and must not hide its exception.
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
        notify = options.function("notify", self.notify)
        return Guarding(self._parts, self.silencing, notify, self.ignore)
