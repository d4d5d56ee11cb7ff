"""Turn a Trainer's doings into a monitor's events.

Callback hooks do not come close enough to the step: the module's own hooks run in between, LBFGS
steps many times a batch, and an exception skips them. So the strategy's methods are wrapped too,
but only those whose events the monitor handles: each wrapper costs a small model half a percent.
"""

from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.patching import Method, kept_out_of_copies, replaced, wrapped
from lightning_guard.engine.monitor import DropUpdate, Monitor
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.hosts.trainer.private import RUNS_ALL_LOOPS, keeping_hook_name, logging_tapped
from lightning_guard.hosts.trainer.step import TrainerStep, optimizers_of

_EVALUATIONS = ("validation", "test", "predict")
_WITHOUT_ARGUMENTS = {
    "on_train_epoch_start": "epoch_started",
    "on_train_epoch_end": "epoch_ended",
    "on_train_end": "training_ended",
    **{f"on_{phase}_start": "evaluation_started" for phase in _EVALUATIONS},
    **{f"on_{phase}_end": "evaluation_ended" for phase in _EVALUATIONS},
}
_AROUND_BACKWARD = {"on_before_backward": "before_backward", "on_after_backward": "after_backward"}
HOOKS = (
    *_WITHOUT_ARGUMENTS,
    *_AROUND_BACKWARD,
    *("on_train_start", "on_before_optimizer_step"),
    *(f"on_{phase}_batch_{end}" for phase in ("train", *_EVALUATIONS) for end in ("start", "end")),
)
_STEP_EVENTS = ("step_started", "step_ended", "step_raised")


class TrainerEvents:
    """Serves one monitor during one `fit`, `validate`, `test` or `predict`.

    Attributes:
        handlers: By name, the callback hooks that have work to do.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, monitor: Monitor) -> None:
        self._trainer, self._module, self._monitor = trainer, module, monitor
        self._pulse = monitor.host.run.pulse
        self._is_in_batch = self._is_in_lightnings_update = False
        # These hooks of the module come after all callbacks', and may make or mend a NaN.
        self._late_hooks = {
            hook: event
            for hook, event in (
                ("on_before_optimizer_step", "before_update"),
                ("configure_gradient_clipping", "after_clipping"),
            )
            if monitor.handles(event)
            and module.automatic_optimization
            and is_overridden(module, hook)
        }
        events = ["gradients_ready"]
        events += ["before_update"] * ("on_before_optimizer_step" not in self._late_hooks)
        self._update_events = [getattr(monitor, name) for name in events if monitor.handles(name)]
        self.handlers = self._handlers()
        strategy = trainer.strategy
        self._wrap(strategy, "process_dataloader", self._open_loader, "loader_opened")
        monitor.reporter.cleanup.enter_context(wrapped(trainer, RUNS_ALL_LOOPS, self._run_loops))
        # Its loaders start before any hook announces it.
        self._wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate, "phase_changed")
        if strategy.root_device.type != "cpu":
            self._wrap(strategy, "batch_to_device", self._move_batch, "batch_moving")
        for name in (f"{phase}_step" for phase in _EVALUATIONS):
            self._wrap(strategy, name, partial(self._evaluation_step, name), *_STEP_EVENTS)

    def _handlers(self) -> dict[str, Method]:
        monitor = self._monitor
        handlers: dict[str, Method] = {"on_train_start": self._start_training}
        for hook, event in _WITHOUT_ARGUMENTS.items():
            if monitor.handles(event):
                handlers[hook] = _without_arguments(getattr(monitor, event))
        for hook, event in _AROUND_BACKWARD.items():
            if monitor.handles(event):
                handlers[hook] = _unless_resting(monitor, getattr(monitor, event))
        if monitor.handles("batch_started", *_STEP_EVENTS):
            handlers["on_train_batch_start"] = self._start_batch
        if monitor.handles("batch_ended", *_STEP_EVENTS):
            handlers["on_train_batch_end"] = self._end_batch
        if self._update_events:
            handlers["on_before_optimizer_step"] = self._before_optimizer_step
        for phase in _EVALUATIONS:
            handlers[f"on_{phase}_batch_start"] = self._start_evaluation_batch
            handlers[f"on_{phase}_batch_end"] = self._end_evaluation_batch
        return handlers

    def _wrap(self, owner: object, name: str, wrapper: Method, *events: str) -> None:
        if self._monitor.handles(*events):
            self._monitor.reporter.cleanup.enter_context(wrapped(owner, name, wrapper))

    def _start_training(self, trainer: Trainer, module: LightningModule) -> None:
        self._monitor.reporter.safely(self._follow_training)
        self._monitor.training_started()

    def _follow_training(self) -> None:
        trainer, module, monitor = self._trainer, self._module, self._monitor
        cleanup, is_manual = monitor.reporter.cleanup, not module.automatic_optimization
        self._wrap(trainer.strategy, "training_step", self._training_step, *_STEP_EVENTS)
        if monitor.drops_updates or is_manual:
            self._wrap(trainer.precision_plugin, "optimizer_step", self._update, "before_update")
        if self._late_hooks:
            cleanup.enter_context(kept_out_of_copies(module))
        for hook, event in self._late_hooks.items():
            self._wrap(module, hook, partial(_send_after, getattr(monitor, event)), event)
        if is_manual:
            self._wrap(trainer.strategy, "backward", self._own_backward, "own_backward_started")
        elif monitor.host.edits_gradients:
            self._wrap(trainer.precision_plugin, "backward", self._backward, "own_backward_ended")
        if is_manual and monitor.handles("before_update"):
            for optimizer in optimizers_of(module):
                cleanup.callback(optimizer.register_step_pre_hook(self._before_any_update).remove)

    def _start_batch(self, trainer: Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        self._is_in_batch = True
        self._pulse()
        if not self._monitor.is_resting:
            self._monitor.batch_started(batch, batch_idx)

    def _end_batch(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, _: int) -> None:
        if not self._is_in_batch and trainer.world_size > 1:
            # Lightning skips a batch that is `None`, on this rank alone. The others wait for it.
            self._start_batch(trainer, module, None, self._monitor.host.batch_idx)
        self._is_in_batch = False
        self._monitor.batch_ended(batch)

    def _before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        for send in self._update_events:
            send(optimizer)

    def _start_evaluation_batch(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._pulse()
        self._monitor.evaluation_batch_started(batch_idx, dataloader_idx)

    def _end_evaluation_batch(
        self,
        trainer: Trainer,
        module: Any,
        outputs: Any,
        batch: Any,
        _: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._monitor.evaluation_batch_ended(batch, dataloader_idx)

    def _open_loader(self, process: Method, loader: Any) -> Any:
        self._monitor.loader_opened(loader := process(loader))
        return loader

    def _run_loops(self, run: Method) -> Any:
        try:
            return run()
        except BaseException as error:  # in a spawned rank it reaches no hook
            self._monitor.run_raised(error)
            self._monitor.host.run.note_error(error)
            raise

    def _validate(self, run: Method) -> Any:
        self._monitor.phase_changed("validation")
        results = run()
        self._monitor.phase_changed("train")
        return results

    def _move_batch(self, move: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._monitor.batch_moving(batch)
        return move(batch, *args, **kwargs)

    def _training_step(self, call: Method, *args: Any) -> Any:
        # Outside a batch, the Tuner is stepping, with the callbacks taken out.
        if self._monitor.is_resting or not self._is_in_batch:
            return call(*args)
        return self._step("training_step", call, args)

    def _evaluation_step(self, name: str, call: Method, *args: Any) -> Any:
        with logging_tapped(self._trainer, self._monitor.value_logged):
            return self._step(name, call, args)

    def _step(self, name: str, call: Method, args: tuple[Any, ...]) -> Any:
        monitor, step = self._monitor, TrainerStep(self._module, name, args[1:], "after_backward")
        monitor.step_started(step, args[0])
        try:
            output = call(*args)
        except (Exception, SystemExit) as error:
            monitor.step_raised(step, error)
            raise
        monitor.step_ended(step, output)
        return output

    def _own_backward(self, backward: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._monitor.own_backward_started(loss)
        result = backward(loss, *args, **kwargs)
        self._monitor.own_backward_ended()
        return result

    def _backward(self, backward: Method, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        self._monitor.own_backward_ended()

    def _update(self, update: Method, *args: Any, **kwargs: Any) -> Any:
        """Leave the precision plugin's step on a `DropUpdate`, before it changes anything.

        Clearing the gradients would not do: Lightning's clipping fails on an empty list, a fused
        optimizer's GradScaler fails without checks, and some optimizers count the step regardless.
        """
        try:
            with replaced(self, "_is_in_lightnings_update", True), keeping_hook_name(self._module):
                return update(*args, **kwargs)
        except DropUpdate:
            if scaler := self._monitor.host.scaler:
                scaler.update(scaler.get_scale())  # ends the scaler's step and keeps its scale
            return None

    def _before_any_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Announce an update that bypasses Lightning. Without gradients it does nothing."""
        has_closure = kwargs.get("closure") or any(map(callable, args))
        if not (self._is_in_lightnings_update or has_closure):
            try:
                self._monitor.before_update(optimizer)
            except DropUpdate:
                optimizer.zero_grad(set_to_none=True)


def _without_arguments(send: Method) -> Method:
    return lambda *args: send()


def _unless_resting(monitor: Monitor, send: Method) -> Method:
    return lambda trainer, module, *args: monitor.is_resting or send(*args)


def _send_after(send: Method, hook: Method, *args: Any, **kwargs: Any) -> None:
    hook(*args, **kwargs)
    send(args[0] if args else kwargs["optimizer"])
