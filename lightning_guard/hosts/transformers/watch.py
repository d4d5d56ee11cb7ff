"""Watch the calls of `train` on one of transformers' Trainers."""

import copy
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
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
from lightning_guard.hosts.loop.host import LoopHost, Plan
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.loop.watch import Watch
from lightning_guard.hosts.transformers.host import TransformersHost, log_dir_of
from lightning_guard.hosts.transformers.loss import BatchLoss, metrics_of_this_rank

WATCHED: "WeakSet[Any]" = WeakSet()
"""The Trainers that are inside the block of a `watch`."""

_STATE_FILE = "guard_state.json"


@contextmanager
def watching(
    trainer: Any, checks: Sequence[Check], guarding: Guarding, log_dir: str | None
) -> Iterator[None]:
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
            _load_state(checks, trainer, checkpoint)
            attempt.enter_context(TransformersWatch(trainer, checks, guarding, log_dir))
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

    _no_step = "Guard has checked no step, because the Trainer never called `compute_loss`."

    def __init__(
        self, trainer: Any, checks: Sequence[Check], guarding: Guarding, log_dir: str | None
    ) -> None:
        if trainer.is_deepspeed_enabled:
            parts = Parts.of_model(trainer.model)
        else:
            parts = Parts.checked(
                trainer.model, trainer.optimizer, None, trainer.accelerator.scaler
            )
        plan = Plan(trainer.state.max_steps or None, None)
        super().__init__(checks, guarding, parts, log_dir or log_dir_of(trainer), plan)
        self._trainer = trainer
        self._epoch: tuple[Iterator[Any], Iterator[Any]] | None = None
        self._divides_by_count: bool | None = None

    def __enter__(self) -> "TransformersWatch":
        super().__enter__()
        self._start(has_loader=True)
        trainer = self._trainer
        for owner, name, wrapper in (
            (
                (trainer, "get_batch_samples", self._draw),
                (trainer, "compute_loss", self._compute_loss),
                (trainer, "evaluation_loop", self._evaluate),
                (trainer, "prediction_step", self._predict),
                (trainer.callback_handler, "on_save", self._save_state),
            )
            if self._events
            else ()
        ):
            self._cleanup.enter_context(wrapped(owner, name, wrapper))
        self._cleanup.callback(setattr, self, "_epoch", None)
        return self

    def _new_host(self) -> LoopHost:
        return TransformersHost(self._trainer, self._parts, self._log_dir, self._plan, self._place)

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
        return draw(self._epoch[1], *args, **kwargs)

    def _compute_loss(
        self, call: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_plain_call = not args and kwargs.keys() == {"num_items_in_batch"}
        if self._is_nested or not (is_plain_call and torch.is_grad_enabled()):
            return call(model, inputs, *args, **kwargs)
        count, args = kwargs["num_items_in_batch"], self._trainer.args
        loss = BatchLoss(self._trainer, inputs, count)
        is_shared = args.gradient_accumulation_steps * max(args.world_size, args.n_gpu) > 1
        if count is not None and is_shared:
            if self._divides_by_count is None:
                self._divides_by_count = self._follows_count(call, model, inputs, count)
            if self._divides_by_count:
                loss.scale_to_mean()
        return loss.for_trainer(self.step(partial(loss, call, model), inputs))

    def _follows_count(self, call: Method, model: Any, inputs: Any, count: Tensor) -> bool:
        """Try two counts. A loss that ignores them is a mean, which nothing divides."""
        step, host, losses = self._step("training_step", partial(call, model), ()), self._host, []
        assert host is not None
        with (
            suppress(CannotRerun),
            lone_sandbox(step, host.device, inputs, host.world_size) as sandbox,
        ):
            for each in (count, 2 * count):
                with sandbox.attempt(), torch.no_grad(), metrics_of_this_rank(self._trainer):
                    losses.append(
                        float(call(model, copy.copy(inputs), num_items_in_batch=each).mean())
                    )
        return not (len(losses) == 2 and losses[0] and math.isclose(*losses, rel_tol=0.01))

    def _evaluate(self, call: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self.loader(dataloader, "validation"), *args, **kwargs)

    def _predict(self, call: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_nested:
            return call(model, inputs, *args, **kwargs)
        results = []

        def loss_of(batch: Any) -> Tensor | None:
            """Logits may hold `-inf` on purpose, so only the loss is tested."""
            alone = replaced(self._trainer.args, "average_tokens_across_devices", False)
            with (
                alone if current.is_running else nullcontext(),
                metrics_of_this_rank(self._trainer),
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
