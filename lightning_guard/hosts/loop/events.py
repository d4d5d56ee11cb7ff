"""Turn a loop's steps, backward passes and updates into the monitors' events.

A batch begins with `watch.step`. It ends when every optimizer has stepped, or else when the loop
does something that belongs to another: only then is it known that this one was accumulating.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_guard.compat.autograd import around_backward
from lightning_guard.compat.compiled import uncompiled
from lightning_guard.compat.devices import CPU, is_capturing
from lightning_guard.compat.grad_scaler import FIRST_SCALING, is_unscaled, unscales_in_step
from lightning_guard.compat.optimizers import around_steps
from lightning_guard.compat.patching import Method, replaced, wrapped
from lightning_guard.engine.dispatcher import Dispatcher
from lightning_guard.engine.events import DropUpdate
from lightning_guard.engine.refusals import current, refuse
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.hosts.loop.gradients import Gradients
from lightning_guard.hosts.loop.host import LoopHost, Stop
from lightning_guard.hosts.loop.parts import real_optimizer
from lightning_guard.hosts.loop.passes import Passes
from lightning_guard.hosts.loop.step import LoopStep

_MOST_OBJECTIVES = 8
_NO_LOSS = (
    "The function given to `watch.step` must return the loss as one number in a tensor, a tuple "
    'in which it comes first or is the only such number, a dict that has it under "loss", or None '
    "to leave the batch out; got {}."
)
_AS_IT_IS = nullcontext()
_CAPTURED = (
    "A step was captured in a CUDA graph, and its replays are not checked.",
    "Make some steps without the graph to have them checked.",
)
_NESTED = "A function given to `watch` cannot make a watched step itself."
_NO_GRADIENTS = (
    "No update was checked, since no optimizer that `watch` was given has stepped on a gradient.",
    "Call `backward` and then `optimizer.step()` after `watch.step`, on the thread that calls it.",
)
_OTHER_SCALER = (
    "The loop scales its loss with a GradScaler whose overflows would be taken for faults. Use one "
    "for all losses, and pass it: `watch(model, optimizer, scaler=scaler)`."
)
_STEP_UPDATES = (
    "The function given to `watch.step` has stepped an optimizer. It must only return the loss: "
    "call `backward` and `optimizer.step()` after `watch.step`."
)


class LoopEvents:
    """Wraps backward and the optimizers. A loop may be compiled whole, so we are `uncompiled`.

    Args:
        cleanup: Takes our wrappers off again.
    """

    def __init__(
        self,
        host: LoopHost,
        dispatcher: Dispatcher,
        runners: Mapping[str, Runner],
        cleanup: ExitStack,
    ) -> None:
        self._runners = runners
        self._host, self._dispatcher, self._send = host, dispatcher, dispatcher.send
        self.passes = Passes(host, dispatcher.send, self._end_batch_if_complete)
        self._gradients = Gradients(host)
        self._objectives: dict[object, int] = {}
        self._batch: Any = None
        self._untested_loss: Tensor | None = None
        self._stepped: set[Optimizer] = set()
        self._is_in_batch = self.is_in_step = self._is_in_update = self._awaits_backward = False
        self._steps_in_closure: int | None = None
        self.has_run_a_step = self._has_had_gradients = False
        self._is_capturing: Callable[[], bool] = lambda: False
        if host.device != CPU:
            self._is_capturing = uncompiled(lambda: is_capturing(host.device))
        self._device_type = host.device.type
        cleanup.enter_context(around_backward(self._before_backward, self._after_backward))
        for optimizer in host.optimizers:
            cleanup.enter_context(around_steps(optimizer, partial(self._update, optimizer)))
        if host.scaler is not None:
            cleanup.enter_context(wrapped(host.scaler, "step", self._scaled_update))
        for scaler in filter(GradScaler.is_enabled, host.parts.other_scalers):
            # In `scaler.scale(watch.step(...))` the first `scale` is looked up before we are here.
            for name in ("scale", FIRST_SCALING):
                cleanup.enter_context(wrapped(scaler, name, self._scale_unannounced))

    def run(self, step: LoopStep, batch: Any) -> Any:
        """Run a real step."""
        is_watched = step.is_training or not self._is_before_backward()
        if not (is_watched and self._start_step(step, batch)):
            return step.function(batch, *step.others)
        try:
            output = step.function(batch, *step.others)
        except BaseException as error:
            self._fail_step(step, error)
            raise
        self._end_step(step, batch, output)
        return output

    def note(self, summary_and_hint: tuple[str, str], *checks: str) -> None:
        """Leave a `not_checked` note for those of the named checks that are switched on."""
        for name in checks:
            if name in self._runners:
                self._runners[name].not_checked(*summary_and_hint)

    def end(self) -> None:
        """The loop is over, without an exception."""
        self._end_batch()
        self.passes.end()
        if self._host.total_batch_idx > 0 and not self._has_had_gradients:
            self.note(_NO_GRADIENTS, "update")
        self._send("run_ended", None)

    def fail(self, error: BaseException) -> None:
        """The loop has raised, perhaps because its own test has found the latest loss to be NaN."""
        loss = self._untested_loss
        if loss is not None and isinstance(error, (Exception, SystemExit)):
            with self._host.outputs.tolerating("could not test the last loss"):
                if not is_finite(loss):
                    self._send("step_raised", self._host.step, error)
        self._send("run_ended", error)

    @uncompiled
    def _is_before_backward(self) -> bool:
        """Say whether a loss awaits backward. An evaluation now would end its batch too early."""
        loss = self._untested_loss
        return loss is not None and loss.requires_grad and is_finite(loss)

    @uncompiled
    def _start_step(self, step: LoopStep, batch: Any) -> bool:
        """Return whether the step can be watched."""
        if current.is_running:
            refuse(_NESTED)
        if self.is_in_step:
            raise RuntimeError(_NESTED)
        if self._is_capturing():
            self.note(_CAPTURED, "anomaly")
            return False
        with self._without_autocast():
            if not self._steps_in_closure:  # LBFGS runs several for one batch
                if step.is_training or self._host.evaluates_together:
                    self._end_batch()
                self._start_batch(step, batch)
            self._send("step_started", step, batch)
        if self._steps_in_closure is not None:
            self._steps_in_closure += 1
        self.is_in_step = self.has_run_a_step = True
        return True

    def _start_batch(self, step: LoopStep, batch: Any) -> None:
        host = self._host
        if not step.is_training:
            host.run.pulse()
            self._send("evaluation_batch_started", self.passes.start_evaluation_batch(batch), 0)
            return
        if host.is_stopping:
            raise Stop(host)
        is_new = self.passes.start_training_batch(batch)
        host.step, host.objective = step, self._number_of(step.code)
        self._batch, self._is_in_batch = batch, True
        # A check that counts the loader's batches must not count one twice.
        with _AS_IT_IS if is_new else replaced(host, "loaders_in_use", {"train": []}):
            self._dispatcher.start_batch(batch, host.batch_idx)
        self._dispatcher.is_in_batch = True

    @uncompiled
    def _fail_step(self, step: LoopStep, error: BaseException) -> None:
        self.is_in_step = False
        if isinstance(error, (Exception, SystemExit)):
            with self._without_autocast():
                self._send("step_raised", step, error)

    @uncompiled
    def _end_step(self, step: LoopStep, batch: Any, output: Any) -> None:
        self.is_in_step, host = False, self._host
        if not step.is_training:
            with self._without_autocast():
                self._send("step_ended", step, output)
                self._send("evaluation_batch_ended", batch, 0)
            return
        self._untested_loss = loss = _checked_loss(step, output)
        self._awaits_backward = True
        listener, host.loss_listener = host.loss_listener, None
        if listener is not None and loss is not None and loss.grad_fn is not None:
            loss.register_hook(listener)
        with self._without_autocast():
            self._send("step_ended", step, loss)

    def _end_batch_if_complete(self) -> bool:
        """Return whether no batch is open now. A loop may fetch ahead before its backward pass."""
        if not (self._awaits_backward or self.is_in_step or self._is_in_update):
            self._end_batch()
        return not self._is_in_batch

    def _end_batch(self) -> None:
        if not self._is_in_batch:
            return
        self.passes.end_evaluation()
        host, batch = self._host, self._batch
        host.is_accumulating, self._batch, self._untested_loss = not self._stepped, None, None
        self._is_in_batch = self._awaits_backward = self._dispatcher.is_in_batch = False
        self._stepped.clear()
        # An evaluation may be what ends it, and copies that we keep must stay writable.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
            self._send("batch_ended", batch)
        host.scalars.end_batch()
        host.logger_step += not host.is_accumulating
        host.is_accumulating, host.step = False, None

    @uncompiled
    def _before_backward(self, loss: Tensor) -> None:
        if not (current.is_running or self.is_in_step or self._is_capturing()):
            self._gradients.before_backward()
            self._send("before_backward", loss)

    @uncompiled
    def _after_backward(self) -> None:
        if current.is_running or self.is_in_step or self._is_capturing():
            return
        self._send("after_backward")
        if self._awaits_backward:
            self._awaits_backward, self._untested_loss = False, None
            self._gradients.after_backward()
            with self._gradients.droppable(), self._without_autocast():
                self._send("gradients_exposed")
            self._gradients.after_test()

    def _update(self, optimizer: Optimizer, update: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_update or self._is_capturing():  # `_scaled_update` sends the events itself
            return update(*args, **kwargs)
        closure = kwargs.pop("closure", None)
        if closure is None and args and callable(args[0]):
            closure, args = args[0], args[1:]
        result = None
        if closure is not None:
            result = self._update_by_closure(optimizer, update, closure, args, kwargs)
        elif self._may_update(optimizer):
            result = update(*args, **kwargs)
        self._end_update(optimizer)
        return result

    def _update_by_closure(
        self, optimizer: Optimizer, update: Method, closure: Method, args: Any, kwargs: Any
    ) -> Any:
        loss = None

        def evaluate() -> Any:
            nonlocal loss
            loss = closure()
            if not self._may_update(optimizer):
                raise DropUpdate
            return loss

        try:
            with replaced(self, "_steps_in_closure", 0), replaced(self, "_is_in_update", True):
                return update(evaluate, *args, **kwargs)
        except DropUpdate:
            return loss

    def _scaled_update(self, update: Method, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap `GradScaler.step`, which does not call the optimizer when it skips an update."""
        own, scaler = real_optimizer(optimizer), self._host.scaler
        assert scaler is not None
        if own not in self._host.optimizers or "closure" in kwargs or self._is_capturing():
            return update(optimizer, *args, **kwargs)
        if not (unscales_in_step(own) or is_unscaled(scaler, optimizer)):
            scaler.unscale_(optimizer)  # as the scaler is about to
        result = None
        if self._may_update(own):
            with replaced(self, "_is_in_update", True):
                result = update(optimizer, *args, **kwargs)
        elif not is_unscaled(scaler, optimizer):
            scaler.unscale_(optimizer)  # or its `update` would miss the checks
        self._end_update(own)
        return result

    @uncompiled
    def _may_update(self, optimizer: Optimizer) -> bool:
        if current.is_running:
            refuse("the step runs an optimizer")
        if self.is_in_step:
            raise RuntimeError(_STEP_UPDATES)
        gradients, host = self._gradients, self._host
        self.passes.end_evaluation()
        if self._awaits_backward:  # the loop has set the gradients without `backward`
            gradients.are_void = self._awaits_backward = False
            self._untested_loss = None
        with gradients.droppable(), self._without_autocast():
            self._has_had_gradients = self._has_had_gradients or gradients.exist
            is_edited = gradients.may_be_edited()
            self._send("gradients_ready", optimizer)
            self._dispatcher.start_update(optimizer, True)
            if is_edited and host.scaler is None:
                self._send("gradients_final", optimizer)
        return not gradients.are_void

    @uncompiled
    def _end_update(self, optimizer: Optimizer) -> None:
        self._host.global_step += 1
        if self._is_in_batch:
            self._stepped.add(optimizer)
            if len(self._stepped) == len(self._host.optimizers):
                with self._without_autocast():
                    self._end_batch()

    def _scale_unannounced(self, scale: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_batch and (self.is_in_step or self._awaits_backward):
            raise ValueError(_OTHER_SCALER)
        return scale(*args, **kwargs)

    def _number_of(self, key: object) -> int:
        if key not in self._objectives and len(self._objectives) < _MOST_OBJECTIVES:
            self._objectives[key] = len(self._objectives)
        return self._objectives.get(key, _MOST_OBJECTIVES)

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """Switch the loop's autocast off, since it is not meant for our own arithmetic."""
        is_on = torch.is_autocast_enabled(self._device_type)
        return torch.autocast(self._device_type, enabled=False) if is_on else _AS_IT_IS


def _checked_loss(step: LoopStep, output: Any) -> Tensor | None:
    loss = step.loss_in(output)
    if loss is not None and loss.numel() != 1:
        raise TypeError(_NO_LOSS.format(f"a tensor of shape {list(loss.shape)}"))
    if loss is None and not (output is None or isinstance(output, (int, float))):
        first = output[0] if isinstance(output, (tuple, list)) and output else output
        if first is not None and not (isinstance(output, dict) and "loss" in output):
            raise TypeError(_NO_LOSS.format(f"a {type(output).__name__} without one"))
    return loss
