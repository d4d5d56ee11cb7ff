"""Call a LightningModule's step as the Trainer would. Use it inside `Sandbox.attempt`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing, replaced
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.hosts.trainer.private import attached_trainer, manual_steps_rewound

_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


def draws_batches_itself(module: LightningModule, hook: str = "training_step") -> bool:
    return is_param_in_hook_signature(getattr(module, hook), "dataloader_iter", explicit=True)


def training_arguments(module: LightningModule, batch: Any, batch_idx: int) -> tuple[Any, ...]:
    """Return what the Trainer passes to `training_step`, whose `batch_idx` is optional."""
    takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
    return (batch, batch_idx) if takes_index else (batch,)


def call_step(module: LightningModule, hook: str, *args: Any) -> Any:
    """Call a step under the Trainer's precision but outside its strategy, so DDP sees nothing."""
    if draws_batches_itself(module, hook):
        raise CannotRerun("the step takes `dataloader_iter`, and a rerun would consume data")
    trainer = attached_trainer(module)
    context = getattr(trainer.precision_plugin, _CONTEXTS[hook]) if trainer else nullcontext
    with context():
        return getattr(module, hook)(*args)


def optimizers_of(module: LightningModule) -> list[Optimizer]:
    """Return the Trainer's optimizers, and those that a manually optimizing module keeps itself."""
    if module.automatic_optimization:
        return module.trainer.optimizers
    own = (getattr(v, "optimizer", v) for v in vars(module).values() if isinstance(v, Optimizer))
    return list(dict.fromkeys([*module.trainer.optimizers, *own]))


def loss_of(output: Any) -> Tensor | None:
    """Return the loss from what `training_step` returned."""
    if isinstance(output, Tensor):
        return output
    loss = output.get("loss") if isinstance(output, Mapping) else None
    return loss if isinstance(loss, Tensor) else None


@contextmanager
def manual_optimization_intercepted(
    module: LightningModule,
    *,
    on_backward: Callable[..., None],
    on_step: Callable[[Optimizer], None],
    steps_taken: int = 0,
) -> Iterator[None]:
    """Keep a manually optimizing step from updating weights and the Trainer's scaler.

    Args:
        on_backward: Replaces `self.manual_backward(loss, ...)`, and runs the backward pass.
        on_step: Replaces an optimizer's update; its closure, if any, has run.
        steps_taken: How often the real step, which is being repeated, advanced `global_step`.
    """
    trainer: Trainer = module.trainer

    def step_of(optimizer: Optimizer) -> Callable[..., Any]:
        def step(closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            with torch.enable_grad():
                result = closure() if closure else None
            on_step(optimizer)
            return result

        return step

    def strategy_step(optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(closure)

    with ExitStack() as stack:
        stack.enter_context(manual_steps_rewound(trainer, steps_taken))
        stack.enter_context(replaced(module, "manual_backward", on_backward))
        stack.enter_context(replaced(module, "clip_gradients", do_nothing))
        stack.enter_context(replaced(trainer.strategy, "optimizer_step", strategy_step))
        for optimizer in optimizers_of(module):
            stack.enter_context(replaced(optimizer, "step", step_of(optimizer)))
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            stack.enter_context(replaced(scaler, "unscale_", do_nothing))
        yield
