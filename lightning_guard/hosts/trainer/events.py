"""Turn what a Trainer does into the dispatcher's events.

Callback hooks do not come close enough to the step: the module's own hooks run in between, LBFGS
steps many times a batch, and an exception skips them. They also cost a small model 2%. So a healthy
step passes through two wrappers, and a hook is switched on only while some check wants it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.compiled import uncompiled
from lightning_guard.compat.devices import is_capturing
from lightning_guard.compat.patching import Method, kept_out_of_copies, wrapped
from lightning_guard.engine.dispatcher import Dispatcher
from lightning_guard.engine.events import DropUpdate
from lightning_guard.hosts.trainer.host import TrainerHost, clips_itself
from lightning_guard.hosts.trainer.private import RUNS_ALL_LOOPS, keeping_hook_name, logging_tapped
from lightning_guard.hosts.trainer.step import TrainerStep, optimizers_of

_EVALUATIONS = ("validation", "test", "predict")
_PLAIN_EVENTS = {
    "on_train_epoch_start": "epoch_started",
    "on_train_epoch_end": "epoch_ended",
    "on_train_end": "training_ended",
    **{f"on_{phase}_start": "evaluation_started" for phase in _EVALUATIONS},
    **{f"on_{phase}_end": "evaluation_ended" for phase in _EVALUATIONS},
}

_CALLS: "WeakKeyDictionary[Trainer, TrainerEvents]" = WeakKeyDictionary()


class TrainerEvents:
    """Sends the events for all checks during one `fit`, `validate`, `test` or `predict`.

    Attributes:
        carrier: The one callback of ours whose hooks send the events.
        hooks: By name, what those hooks do. One that no check wants at present is `None`.
    """

    def __init__(self, trainer: Trainer, carrier: Any) -> None:
        self._trainer, self._module, self.carrier = trainer, trainer.lightning_module, carrier
        self._host = TrainerHost.of(trainer)
        self.dispatcher = Dispatcher(self._host.run)
        self._handlers, self._send = self.dispatcher.handlers, self.dispatcher.send
        self._start_update = self.dispatcher.start_update
        self._cleanup, self._users = ExitStack(), 0
        self._progress, self._latest_batch = trainer.fit_loop.epoch_loop.batch_progress, -1
        self._is_manual = self._is_in_lightnings_update = self._wraps_backward = False
        self._is_distributed = self._clips_itself = False
        self.hooks: dict[str, Method | None] = {
            "on_train_start": self._start_training,
            **{hook: partial(self._send_plain, e) for hook, e in _PLAIN_EVENTS.items()},
            **{f"on_{phase}_batch_start": self._start_evaluation_batch for phase in _EVALUATIONS},
            **{f"on_{phase}_batch_end": self._end_evaluation_batch for phase in _EVALUATIONS},
        }

    @classmethod
    @contextmanager
    def joined(cls, trainer: Trainer, callback: Any) -> Iterator["TrainerEvents"]:
        """Share the running call, which ends when the last callback has left this context.

        All ranks must enter it, from `setup`.
        """
        TrainerHost.join(trainer)
        events = _CALLS[trainer] = _CALLS.get(trainer) or cls(trainer, callback)
        events._users += 1
        try:
            if events._users == 1:
                events._connect()
            yield events
        except BaseException as error:
            events._host.run.note_error(error)
            raise
        finally:
            events._users -= 1
            if not events._users:
                del _CALLS[trainer]
                events._cleanup.close()

    def _connect(self) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._cleanup.enter_context(self._host.run.call())
        self._cleanup.enter_context(self._host.sending_scalars())
        self._wrap(strategy, "process_dataloader", self._open_loader)
        self._wrap(trainer, RUNS_ALL_LOOPS, self._run_loops)
        # The validation loaders start their workers before any hook is called.
        self._wrap(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate)
        if strategy.root_device.type != "cpu":
            self._wrap(strategy, "batch_to_device", self._move_batch)
        for name in (f"{phase}_step" for phase in _EVALUATIONS):
            self._wrap(strategy, name, partial(self._evaluation_step, name))

    def _wrap(self, owner: object, name: str, wrapper: Method) -> None:
        self._cleanup.enter_context(wrapped(owner, name, wrapper))

    def _start_training(self, trainer: Trainer, module: LightningModule) -> None:
        plugin, cleanup = trainer.precision_plugin, self._cleanup
        self._is_manual = is_manual = not module.automatic_optimization
        self._is_distributed, self._clips_itself = trainer.world_size > 1, clips_itself(module)
        self._wraps_backward = self._host.edits_gradients
        self._wrap(trainer.strategy, "training_step", self._training_step)
        if is_manual or self.dispatcher.drops_updates:
            self._wrap(plugin, "optimizer_step", self._update)
        if self._wraps_backward:  # `on_after_backward` may come after another callback's
            self._wrap(plugin, "backward", self._backward)
            cleanup.enter_context(kept_out_of_copies(module))
        if is_manual:
            self._follow_manual_updates()
        elif self._wraps_backward:  # the user's hooks may call `clip_gradients` themselves
            self._wrap(module, "configure_gradient_clipping", self._configure_clipping)
        else:
            self._wrap(plugin, "clip_gradients", self._clip)
        self.dispatcher.on_change = self._switch_hooks
        self._switch_hooks()
        self._send("training_started")

    def _follow_manual_updates(self) -> None:
        module = self._module
        self._send = self._within_step(self._send)
        self._start_update = self._within_step(self._start_update)
        self._wrap(self._trainer.strategy, "backward", self._own_backward)
        # The module's hook comes after those of the callbacks.
        self._wrap(module, "on_before_optimizer_step", self._after_modules_hook)
        for optimizer in optimizers_of(module):
            self._cleanup.callback(optimizer.register_step_pre_hook(self._before_any_update).remove)

    def _within_step(self, send: Method) -> Method:
        """A manual step sends events itself, and may be compiled or captured in a CUDA graph."""
        return uncompiled(lambda *args: is_capturing(self._host.device) or send(*args))

    def _switch_hooks(self) -> None:
        handlers, hooks = self._handlers, self.hooks
        wants_loss = handlers["before_backward"] and not self._is_manual
        wants_gradients = handlers["after_backward"] and not self._wraps_backward
        wants_update = handlers["gradients_ready"]
        wants_end = handlers["batch_ended"] or self._is_distributed
        hooks["on_before_backward"] = self._before_backward if wants_loss else None
        hooks["on_after_backward"] = self._after_backward if wants_gradients else None
        hooks["on_before_optimizer_step"] = self._gradients_ready if wants_update else None
        hooks["on_train_batch_end"] = self._end_batch if wants_end else None
        self.carrier._switch_hooks()

    def _training_step(self, call: Method, *args: Any) -> Any:
        if self.carrier not in self._trainer.callbacks:  # type: ignore[attr-defined]
            return call(*args)  # the Tuner is stepping, with the callbacks taken out
        if self._latest_batch != self._progress.total.ready:  # LBFGS runs several steps for a batch
            self._latest_batch = self._progress.total.ready
            self.dispatcher.start_batch(args[0], self._progress.current.ready - 1)
        return self._step("training_step", call, args)

    def _evaluation_step(self, name: str, call: Method, *args: Any) -> Any:
        with logging_tapped(self._trainer, partial(self.dispatcher.send, "value_logged")):
            return self._step(name, call, args)

    def _step(self, name: str, call: Method, args: tuple[Any, ...]) -> Any:
        step, handlers = TrainerStep(self._module, name, args[1:], "after_backward"), self._handlers
        for handler in handlers["step_started"]:
            handler(step, args[0])
        try:
            output = call(*args)
        except (Exception, SystemExit) as error:
            self._send("step_raised", step, error)
            raise
        for handler in handlers["step_ended"]:
            handler(step, output)
        return output

    def _clip(self, clip: Method, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        self.dispatcher.start_update(optimizer, True)
        return clip(optimizer, *args, **kwargs)

    def _configure_clipping(
        self, clip: Method, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        self.dispatcher.start_update(optimizer, not self._clips_itself)
        clip(optimizer, *args, **kwargs)
        if self._clips_itself:
            self._send("gradients_final", optimizer)

    def _before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        self._send("before_backward", loss)

    def _own_backward(self, backward: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._send("before_backward", loss)
        return backward(loss, *args, **kwargs)

    def _backward(self, backward: Method, *args: Any, **kwargs: Any) -> None:
        backward(*args, **kwargs)
        self._send("after_backward")

    def _after_backward(self, trainer: Trainer, module: Any) -> None:
        self._send("after_backward")

    def _gradients_ready(self, trainer: Trainer, module: Any, optimizer: Optimizer) -> None:
        self._send("gradients_ready", optimizer)

    def _after_modules_hook(self, hook: Method, optimizer: Optimizer) -> None:
        hook(optimizer)
        self._start_update(optimizer, True)

    def _update(self, update: Method, *args: Any, **kwargs: Any) -> Any:
        """Leave the precision plugin's step on a `DropUpdate`, before it changes anything.

        Clearing the gradients would not do: Lightning's clipping fails on an empty list, a fused
        optimizer's GradScaler fails without checks, and some optimizers count the step regardless.
        """
        self._is_in_lightnings_update, restore_hook_name = True, keeping_hook_name(self._module)
        try:
            return update(*args, **kwargs)
        except DropUpdate:
            restore_hook_name()
            if scaler := self._host.scaler:
                scaler.update(scaler.get_scale())  # ends the scaler's step and keeps its scale
            return None
        finally:
            self._is_in_lightnings_update = False

    def _before_any_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Announce an update that bypasses Lightning. To drop it, clear its gradients."""
        has_closure = kwargs.get("closure") or any(map(callable, args))
        if not (self._is_in_lightnings_update or has_closure):
            try:
                self._start_update(optimizer, True)
            except DropUpdate:
                optimizer.zero_grad(set_to_none=True)

    def _end_batch(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, _: int) -> None:
        if self._latest_batch != self._progress.total.ready:
            # Lightning skips a batch that is `None`, on this rank alone. The others wait for it.
            if not self._is_distributed:
                return
            self._latest_batch = self._progress.total.ready
            self.dispatcher.start_batch(None, self._host.batch_idx)
        for handler in self._handlers["batch_ended"]:
            handler(batch)

    def _send_plain(self, event: str, *args: Any) -> None:
        self.dispatcher.send(event)

    def _start_evaluation_batch(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._host.run.pulse()
        self.dispatcher.send("evaluation_batch_started", batch_idx, dataloader_idx)

    def _end_evaluation_batch(
        self,
        trainer: Trainer,
        module: Any,
        outputs: Any,
        batch: Any,
        _: int,
        dataloader_idx: int = 0,
    ) -> None:
        self.dispatcher.send("evaluation_batch_ended", batch, dataloader_idx)

    def _open_loader(self, process: Method, loader: Any) -> Any:
        self.dispatcher.send("loader_opened", loader := process(loader))
        return loader

    def _run_loops(self, run: Method) -> Any:
        try:
            return run()
        except BaseException as error:  # in a spawned rank it reaches no hook
            self.dispatcher.send("run_ended", error)
            self._host.run.note_error(error)
            raise

    def _validate(self, run: Method) -> Any:
        self.dispatcher.send("phase_changed", "validation")
        results = run()
        self.dispatcher.send("phase_changed", "train")
        return results

    def _move_batch(self, move: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self.dispatcher.send("batch_moving", batch)
        return move(batch, *args, **kwargs)
