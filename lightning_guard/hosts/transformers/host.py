"""What a check may know of transformers' Trainer, beyond what it knows of any loop."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning_guard.hosts.base import Plan
from lightning_guard.hosts.imports import is_instance
from lightning_guard.hosts.loop.host import LoopHost
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.loop.spread import Place


class TransformersHost(LoopHost):
    """Is made when training begins, after a checkpoint has been loaded."""

    only_clips = True

    def __init__(self, trainer: Any, log_dir: str | None, place: Place) -> None:
        model, args = trainer.model, trainer.args
        if trainer.is_deepspeed_enabled:
            parts = replace(Parts.of_model(model), has_deepspeed=True)
        else:
            parts = Parts.checked(model, trainer.optimizer, None, trainer.accelerator.scaler)
        # Bundles hold training data, and a push to the Hub leaves out what begins with `_`.
        default = os.path.join(args.output_dir, "_guard") if args.push_to_hub else args.output_dir
        super().__init__(parts, log_dir or default, Plan(trainer.state.max_steps, None), place)
        self._trainer, state = trainer, trainer.state
        self.first_step = self.global_step = self.logger_step = state.global_step
        self.epoch, self.is_resumed = int(state.epoch or 0), state.global_step > 0
        self.evaluates_together, self.may_validate = True, trainer.eval_dataset is not None
        self.hints = _hints(trainer)

    def users_objects(self) -> Iterator[tuple[str, Any]]:
        yield from super().users_objects()
        yield "trainer", self._trainer

    @contextmanager
    def stopping(self) -> Iterator[None]:
        self._trainer.control.should_training_stop = True
        yield

    def end_evaluation(self) -> None:
        """The Trainer cannot leave one early, and stops when it has ended."""


def is_transformers_trainer(value: object) -> bool:
    return is_instance(value, "transformers.trainer", "Trainer")


def _hints(trainer: Any) -> dict[str, str]:
    divide = "add up the losses and divide the sum by `num_items_in_batch`."
    hints = {
        "wrong_scale": (
            "Set `trainer.model_accepts_loss_kwargs = False`, so that the Trainer divides a mean "
            f"loss by the number of batches. Or {divide}"
        ),
        "uneven_weighting": f"Give the Trainer a `compute_loss_func`, and there {divide}",
        "missing_state": "Resume from a checkpoint that was saved with `save_only_model=False`.",
    }
    if trainer.compute_loss_func is not None:
        hints["wrong_scale"] = hints["uneven_weighting"] = f"In `compute_loss_func`, {divide}"
    if trainer.args.world_size > 1 and not trainer.args.average_tokens_across_devices:
        hints["uneven_weighting"] += " Set `average_tokens_across_devices=True`."
    return hints
