"""What a check may know of a Trainer."""

import math
import operator
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Literal
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.compat.patching import replaced
from lightning_guard.engine.host import Damage, HookTime
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.step import Step
from lightning_guard.findings import store
from lightning_guard.findings.errors import disown
from lightning_guard.findings.fields import Phase, Position
from lightning_guard.hosts.base import BaseHost, Plan
from lightning_guard.hosts.trainer.accumulation import EXACT
from lightning_guard.hosts.trainer.checkpoint_gate import CheckpointGate
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import (
    after_logging,
    callback_metrics,
    is_accumulating,
    log_every,
    logged_results,
    logger_step,
    running_iterators,
    skips_backward,
    warn_of_missing_names,
)
from lightning_guard.hosts.trainer.save_hooks import save_hooks_without_effects
from lightning_guard.hosts.trainer.step import TrainerStep, optimizers_of
from lightning_guard.hosts.trainer.strategies import parallelism_of

_HOSTS: "WeakKeyDictionary[Trainer, TrainerHost]" = WeakKeyDictionary()
_FIRST_PHASES: dict[str, Phase] = {"validate": "validation", "test": "test", "predict": "predict"}
_LOADERS = {
    "train": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}
_AROUND_UPDATES = (
    *("on_before_optimizer_step", "optimizer_step", "on_before_zero_grad"),
    *("on_train_batch_end", "on_train_batch_start"),
)
_AFTER_BACKWARD = ("on_after_backward", "on_before_optimizer_step")
_AROUND_EPOCHS = ("on_train_epoch_end", "on_train_epoch_start")
_AROUND_VALIDATION = (
    *("on_validation_start", "on_validation_epoch_start", "validation_step"),
    *("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
)


def _live(read: Callable[[Trainer], Any] | str) -> Any:
    """Make a property that asks the Trainer, by a function or by an attribute's path."""
    ask = operator.attrgetter(read) if isinstance(read, str) else read
    return property(lambda host: ask(host._trainer()))


def _phase_of(trainer: Trainer) -> Phase:
    if trainer.training:
        return "train"
    if trainer.validating or trainer.sanity_checking:
        return "validation"
    return "test" if trainer.testing else "predict" if trainer.predicting else "train"


def _edits_gradients(trainer: Trainer) -> bool:
    module = trainer.lightning_module
    owners = (*vars(trainer)["callbacks"], module)
    has_hooks = any(is_overridden(owner, name) for owner in owners for name in _AFTER_BACKWARD)
    steps_itself = not module.automatic_optimization or is_overridden(module, "optimizer_step")
    return has_hooks or steps_itself or clips_itself(module)


def clips_itself(module: LightningModule) -> bool:
    return any(
        is_overridden(module, name) for name in ("configure_gradient_clipping", "clip_gradients")
    )


class TrainerHost(BaseHost):
    """Each Trainer has one, which our callbacks and plugin share. It holds the Trainer weakly."""

    module = _live("lightning_module")
    device = _live("strategy.root_device")
    optimizers = _live(lambda trainer: optimizers_of(trainer.lightning_module))
    schedulers = _live(lambda trainer: [each.scheduler for each in trainer.lr_scheduler_configs])
    scaler = _live(lambda trainer: getattr(trainer.precision_plugin, "scaler", None))
    parallelism = _live(parallelism_of)
    local_rank = _live("local_rank")
    ranks_per_machine = _live("num_devices")
    accumulation = _live(lambda t: 1 if skips_backward(t) else t.accumulate_grad_batches)
    is_exact = _live(lambda trainer: trainer in EXACT)
    is_manual = _live(lambda trainer: not trainer.lightning_module.automatic_optimization)
    edits_gradients = _live(_edits_gradients)
    first_phase = _live(lambda trainer: _FIRST_PHASES.get(trainer.state.fn or "", "train"))
    phase = _live(_phase_of)
    epoch = _live("current_epoch")
    global_step = _live("fit_loop.epoch_loop.global_step")
    # The hooks' own `batch_idx` lags by one when the step takes `dataloader_iter`.
    batch_idx = _live("fit_loop.epoch_loop.batch_idx")
    total_batch_idx = _live("fit_loop.epoch_loop.total_batch_idx")
    is_accumulating = _live(is_accumulating)
    is_last_batch = _live("is_last_batch")
    is_rehearsing = _live(lambda trainer: trainer.sanity_checking)
    is_trial = _live(lambda trainer: bool(vars(trainer)["fast_dev_run"]))
    may_validate = _live("enable_validation")
    overfits_on_purpose = _live(lambda trainer: bool(vars(trainer)["overfit_batches"]))
    is_resumed = _live(lambda trainer: trainer.ckpt_path is not None)
    plan = _live(lambda t: Plan(max(t.max_steps, 0), max(t.max_epochs or 0, 0)))
    saves_checkpoints = _live(lambda trainer: bool(trainer.checkpoint_callbacks))
    loggers = _live(lambda trainer: trainer.loggers if trainer.is_global_zero else [])
    has_loggers = _live(lambda trainer: bool(trainer.loggers))
    logger_step = _live(logger_step)
    log_every = _live(log_every)

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self._logging_users, self._logging_hooks = 0, ExitStack()
        self._is_automatic = False
        self.rank, self.world_size = trainer.global_rank, trainer.world_size
        super().__init__(trainer.strategy.broadcast(uuid.uuid4().hex[:12]))
        warn_of_missing_names(trainer)

    @classmethod
    def join(cls, trainer: Trainer) -> "TrainerHost":
        """Return the Trainer's host. This is a collective: call it from `setup` on every rank."""
        if trainer not in _HOSTS:
            _HOSTS[trainer] = cls(trainer)
        host = _HOSTS[trainer]
        host._is_automatic = getattr(trainer.lightning_module, "automatic_optimization", False)
        host.outputs.log_dir = host._find_log_dir()
        host.run.announce()
        return host

    @classmethod
    def of(cls, trainer: Trainer) -> "TrainerHost":
        """Return the host that `join` made, from any hook and on any single rank."""
        return _HOSTS[trainer]

    @property
    def planned_epochs(self) -> float | None:  # type: ignore[override]
        (steps, epochs), length = self.plan, self.epoch_length("train")
        ends = [epochs, steps * self.accumulation / length if steps and length else None]
        return min(filter(None, ends), default=None)

    @contextmanager
    def sending_scalars(self) -> Iterator[None]:
        """Send our scalars when the Trainer sends the user's, while anyone is in this context."""
        scalars, hooks = self.scalars, self._logging_hooks
        if not self._logging_users and self.loggers:
            scalars.is_urgent = True
            hooks.callback(scalars.send)
            hooks.enter_context(after_logging(self._trainer(), scalars.end_batch, scalars.send))
        self._logging_users += 1
        try:
            yield
        finally:
            self._logging_users -= 1
            if not self._logging_users:
                hooks.close()

    def log_files(self) -> list[str]:
        for logger in self.loggers:
            if isinstance(logger, lightning_classes("loggers.CSVLogger")):
                logger.save()  # type: ignore[attr-defined]  # as Lightning is about to
        return super().log_files()

    def logged_metrics(self) -> Mapping[str, Any]:
        return callback_metrics(self._trainer())

    def position(self, batch_idx: int | None = None) -> Position:
        position = super().position(batch_idx)
        begun = self._trainer().fit_loop.epoch_progress.current.ready
        if self.phase == "train" and 0 < begun <= self.epoch:  # the last epoch is over
            position["epoch"] = begun - 1
        return position

    def training_position(self) -> Position:
        # From the counters, since the Trainer's properties would take a dozen calls.
        loop = (fit_loop := self._trainer().fit_loop).epoch_loop
        updates = loop.automatic_optimization.optim_progress.optimizer.step.total.completed
        return {
            "phase": "train",
            "epoch": fit_loop.epoch_progress.current.processed,
            "batch_idx": loop.batch_progress.current.ready - 1,
            "total_batch_idx": loop.batch_progress.total.ready - 1,
            "global_step": updates if self._is_automatic else loop.global_step,
            "rank": self.rank,
        }

    def training_step(self, batch_idx: int) -> Step:
        return TrainerStep.of_training(self.module, batch_idx)

    def loaders(self, phase: Phase) -> Any:
        return getattr(self._trainer(), _LOADERS[phase])

    def epoch_length(self, phase: Phase) -> int | None:
        name = {"train": "training", "validation": "val"}.get(phase, phase)
        batches = getattr(self._trainer(), f"num_{name}_batches")
        total = sum(batches) if isinstance(batches, list) else batches
        return int(total) if math.isfinite(total) and total else None

    def expects_an_end(self, phase: Phase) -> bool:
        trainer = self._trainer()
        return phase != "train" or (trainer.max_steps == -1 and (trainer.max_epochs or 0) > 1)

    def seconds_left(self, per_step: float, epoch_length: int | None) -> float | None:
        if self.first_phase != "train":
            return None
        kinds: Any = lightning_classes("callbacks.Timer")
        ends = [c.time_remaining() for c in self._trainer().callbacks if isinstance(c, kinds)]
        ends.append(super().seconds_left(per_step, epoch_length))
        return min((max(end, 0.0) for end in ends if end is not None), default=None)

    def users_objects(self) -> Iterator[tuple[str, Any]]:
        trainer, seen = self._trainer(), Counter[str]()
        yield "module", trainer.lightning_module
        yield "datamodule", getattr(trainer, "datamodule", None)
        for callback in trainer.callbacks:
            twins = seen[name := type(callback).__name__]
            yield f"callbacks.{name}{f'[{twins}]' if twins else ''}", callback
            seen[name] += 1

    def users_hooks(self, when: HookTime) -> Iterator[Callable[..., Any]]:
        trainer, across_epochs = self._trainer(), when == "between_epochs"
        may_validate = across_epochs or trainer.val_check_batch < trainer.num_training_batches
        names: tuple[str, ...] = (
            _AROUND_UPDATES + _AROUND_EPOCHS * across_epochs + _AROUND_VALIDATION * may_validate
        )
        owners = (*trainer.callbacks, trainer.lightning_module)
        if when == "after_backward":  # a rerun runs the module's
            names, owners = _AFTER_BACKWARD, owners[:-1]
        for owner in owners:
            own = (name for name in names if hasattr(owner, name) and is_overridden(owner, name))
            yield from (getattr(owner, name) for name in own)

    def own_objects(self) -> Iterator[tuple[str, Any]]:
        for index, iterator in enumerate(running_iterators(self._trainer())):
            yield f"{self.phase}_iterators[{index}]", iterator
        yield "trainer", self._trainer()

    def remember_metrics(self) -> Callable[[], None]:
        results = logged_results(self._trainer())
        # The entries rebind their tensors, so no copy is needed.
        saved = {key: dict(vars(entry)) for key, entry in results.items()}

        def restore() -> None:
            for key in list(results):
                if key in saved:
                    vars(results[key]).update(saved[key])
                else:
                    del results[key]

        return restore

    @contextmanager
    def stopping(self) -> Iterator[None]:
        self._trainer().should_stop, loop = True, self._trainer().fit_loop
        # These would overrule `should_stop`.
        with replaced(loop, "min_epochs", 0), replaced(loop.epoch_loop, "min_steps", None):
            yield

    def end_evaluation(self) -> None:
        # `should_stop` does not reach these loops, but this ends them.
        raise disown(StopIteration())

    def save_checkpoint(self, path: str, ranks: Ranks) -> None:
        try:
            with save_hooks_without_effects(self._trainer(), ranks):
                self._trainer().save_checkpoint(path)
        except Exception:
            self._trainer().strategy.barrier()  # the others wait at the one that saving ends with
            raise

    def checkpoints_guarded(self, damage: Damage) -> AbstractContextManager[None]:
        return CheckpointGate(self._trainer(), damage)

    def without_averaging(self, over: Literal["batches", "ranks"]) -> AbstractContextManager[None]:
        if over == "batches":
            return replaced(self._trainer(), "accumulate_grad_batches", 1)
        return replaced(self._trainer().strategy.cluster_environment, "world_size", lambda: 1)

    def _find_log_dir(self) -> str:
        trainer = self._trainer()
        folder = str(trainer.log_dir or trainer.default_root_dir)
        with_own_folder = map(lightning_classes, ("loggers.TensorBoardLogger", "loggers.CSVLogger"))
        if not trainer.loggers or isinstance(trainer.logger, tuple(with_own_folder)):
            return folder
        if trainer.is_global_zero:  # the others may not know the run's name
            with self.outputs.tolerating("could not ask the logger for its run"):
                if isinstance(name := trainer.logger.version, str) and name:
                    folder = store.own_log_dir(folder, name)
        return trainer.strategy.broadcast(folder)
