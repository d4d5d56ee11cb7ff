"""Watch the calls of `train` on one of transformers' Trainers."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from inspect import getgeneratorlocals, isgenerator
from operator import length_hint
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lightning_guard.compat.patching import Method, replaced, wrapped
from lightning_guard.engine.check import Check
from lightning_guard.engine.refusals import CannotRerun, current
from lightning_guard.engine.rerun.sandbox import lone_sandbox
from lightning_guard.engine.run import Guarding
from lightning_guard.hosts.loop.parts import real_optimizer
from lightning_guard.hosts.loop.watch import Watch
from lightning_guard.hosts.transformers.host import TransformersHost
from lightning_guard.hosts.transformers.loss import (
    COUNT,
    BatchLoss,
    alone,
    devices_counted,
    unlogged,
)
from lightning_guard.hosts.transformers.scale import examine_scale

WATCHED: "WeakSet[Any]" = WeakSet()
"""The Trainers that are inside the block of a `watch`."""

_STATE_FILE = "guard_state.json"
_NO_LOSS = (
    "A training step was not checked, because it did not call `compute_loss`.",
    "Compute the loss in `compute_loss`.",
)
_NEW_OPTIMIZER = (
    "The Trainer's optimizer has been replaced, and the new one's updates are not checked.",
    "Call `train` again after replacing it.",
)


@contextmanager
def watching(trainer: Any, guarding: Guarding, log_dir: str | None) -> Iterator[None]:
    """Check each call of `trainer.train` that the block makes."""
    if trainer in WATCHED:
        raise RuntimeError("This Trainer is being watched already. Give it one Guard.")
    WATCHED.add(trainer)

    def train(call: Method, *args: Any, **kwargs: Any) -> Any:
        checkpoint = kwargs.get("resume_from_checkpoint", args[0] if args else None)

        # The Trainer has prepared its model and its optimizer only by then.
        def begin(announce: Method, *args: Any, **kwargs: Any) -> Any:
            control = announce(*args, **kwargs)
            attempt.close()  # `auto_find_batch_size` begins again
            _load_state(guarding.checks, trainer, checkpoint)
            attempt.enter_context(watch := TransformersWatch(trainer, guarding, log_dir))
            watch.attach()
            return control

        with wrapped(trainer.callback_handler, "on_train_begin", begin), ExitStack() as attempt:
            return call(*args, **kwargs)

    try:
        with wrapped(trainer, "train", train):
            yield
    finally:
        WATCHED.discard(trainer)


class TransformersWatch(Watch):
    """Makes the calls that a user's own loop would make, from within the Trainer's methods."""

    _expects_steps = False  # a run that is resumed at its end makes none

    def __init__(self, trainer: Any, guarding: Guarding, log_dir: str | None) -> None:
        super().__init__(guarding, partial(TransformersHost, trainer, log_dir))
        self._trainer = trainer
        self._epoch: tuple[Iterator[Any], Iterator[Any]] | None = None
        self._window: list[int] = []
        self._divides_by_count: bool | None = None

    def attach(self) -> None:
        """Start the checks, and wrap the Trainer's methods until the block ends."""
        self._start(has_loader=True)
        trainer = self._trainer
        if self._events is not None:
            self._events.passes.open(trainer.callback_handler.train_dataloader, "train")
            for owner, name, wrapper in (
                (trainer, "get_batch_samples", self._draw),
                (trainer, "training_step", self._training_step),
                (trainer, "compute_loss", self._compute_loss),
                (trainer, "evaluation_loop", self._evaluate),
                (trainer, "prediction_step", self._predict),
                (trainer.callback_handler, "on_save", self._save_state),
            ):
                self._cleanup.enter_context(wrapped(owner, name, wrapper))

    @property
    def _is_nested(self) -> bool:
        return current.is_running or self._events is None or self._events.is_in_step

    def _draw(self, draw: Method, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        assert self._events is not None
        if self._epoch is None or self._epoch[0] is not batches:
            # After a resume, the rest of the epoch comes from a loader that only this knows.
            whole = self._trainer.callback_handler.train_dataloader
            rest = getgeneratorlocals(batches).get("self", whole) if isgenerator(batches) else whole
            skipped = max(length_hint(whole) - length_hint(rest), 0)
            self._epoch = batches, self._events.passes.follow(rest, "train", batches, skipped)
        window, count = draw(self._epoch[1], *args, **kwargs)
        self._window = list(map(id, window))
        return window, count

    def _training_step(
        self, call: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A subclass may compute several losses for one batch, or leave a batch out."""
        host, events, later = self._host, self._events, self._window[::-1]
        assert host is not None
        assert events is not None
        if real_optimizer(self._trainer.optimizer) not in host.optimizers:
            events.note(_NEW_OPTIMIZER, "anomaly", "update")
        ahead = later.index(id(inputs)) if id(inputs) in later else None
        with replaced(host, "batches_ahead", ahead):
            loss = call(model, inputs, *args, **kwargs)
        if host.total_batch_idx < 0 and any(p.grad is not None for p in host.module.parameters()):
            events.note(_NO_LOSS, "anomaly", "update")
        return loss

    def _compute_loss(
        self, call: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_nested or not torch.is_grad_enabled():
            return call(model, inputs, *args, **kwargs)
        trainer = self._trainer
        options = dict(zip(("return_outputs", COUNT), args, strict=False)) | kwargs
        loss = BatchLoss(trainer, inputs, options)
        is_shared = trainer.args.gradient_accumulation_steps * devices_counted(trainer) > 1
        if is_shared and options.get(COUNT) is not None:
            if self._divides_by_count is None:
                self._divides_by_count = self._examine_scale(
                    partial(call, model), inputs, options[COUNT]
                )
            if self._divides_by_count:
                loss.scale_to_mean()
        return loss.for_trainer(self.step(partial(loss, call, model), inputs))

    def _examine_scale(self, compute_loss: Method, batch: Any, count: Tensor) -> bool:
        if (runner := self._runners.get("gradient")) is None:  # the user may want no reruns
            return True
        step, host = self._step("training_step", compute_loss, ()), self._host
        assert host is not None
        divides, fault = True, None  # as the Trainer assumes
        with (
            suppress(CannotRerun),
            lone_sandbox(step, host.device, batch, host.world_size) as sandbox,
        ):
            divides, fault = examine_scale(self._trainer, sandbox, compute_loss, batch, count)
        if fault:
            runner.react(runner.report(replace(fault, position=host.position())))
        return divides

    def _evaluate(self, call: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self.loader(dataloader, "validation"), *args, **kwargs)

    def _predict(self, call: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_nested:
            return call(model, inputs, *args, **kwargs)
        results = []

        def loss_of(batch: Any) -> Tensor | None:
            """Logits may hold `-inf` on purpose, so only the loss is tested."""
            with (
                alone(self._trainer) if current.is_running else nullcontext(),
                unlogged(self._trainer),
            ):
                results.append(call(model, copy.copy(batch), *args, **kwargs))
            return results[-1][0] if not current.is_running else results.pop()[0]

        with torch.no_grad():
            self.evaluate(loss_of, inputs)
        return results.pop()

    def _save_state(self, announce: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, host = self._trainer, self._host
        assert host is not None
        if host.rank == 0 and (folder := _checkpoint_folder(trainer)).is_dir():
            with host.outputs.tolerating(f"could not write {_STATE_FILE}"):
                state = {check.check: check.state_dict() for check in self._checks}
                (folder / _STATE_FILE).write_text(json.dumps(state))
        return announce(*args, **kwargs)


def _checkpoint_folder(trainer: Any) -> Path:
    return Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")


def _load_state(checks: Sequence[Check], trainer: Any, checkpoint: Any) -> None:
    folder = _checkpoint_folder(trainer) if checkpoint is True else checkpoint
    if folder and (file := Path(folder, _STATE_FILE)).is_file():
        state = json.loads(file.read_text())
        for check in checks:
            if check.check in state:
                check.load_state_dict(state[check.check])
