"""Call a LightningModule's step as the Trainer would, but outside its strategy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing, replaced
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.state.stand_ins import muted, muted_logger
from lightning_guard.engine.step import Observer, Step, loss_of
from lightning_guard.hosts.isolation import logging_muted, twin_parameters
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import (
    attached_trainer,
    last_drawn_batch,
    manual_steps_rewound,
)
from lightning_guard.hosts.trainer.strategies import parallelism_of

_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}
_TRAINER_OPTIONS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val")


@dataclass
class TrainerStep(Step):
    """The module need not have a Trainer, unless it optimizes manually."""

    module: LightningModule

    @classmethod
    def of_training(cls, module: LightningModule, batch_idx: int) -> "TrainerStep":
        takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        return cls(module, others=(batch_idx,) * takes_index)

    @property
    def updates_itself(self) -> bool:
        return self.is_training and not self.module.automatic_optimization

    @property
    def draws_batches(self) -> bool:
        method = getattr(self.module, self.name)
        return is_param_in_hook_signature(method, "dataloader_iter", explicit=True)

    @property
    def is_sharded(self) -> bool:
        return bool(trainer := self._trainer) and parallelism_of(trainer).is_sharded

    @property
    def real_steps(self) -> int | None:
        return max(trainer.fit_loop.total_batch_idx, 0) if (trainer := self._trainer) else None

    @property
    def is_stopping(self) -> bool:
        return bool(trainer := self._trainer) and (trainer.should_stop or trainer.received_sigterm)

    @property
    def _trainer(self) -> Any:
        return attached_trainer(self.module)

    def run(self, batch: Any, observer: Observer) -> None:
        if self.draws_batches:
            raise CannotRerun("the step takes `dataloader_iter`, and a rerun would consume data")
        if self.is_training and not self.updates_itself:
            return self._train(self._call(batch), observer)
        with self._updates_intercepted(observer) if self.is_training else self._logs_seen(observer):
            output = self._call(batch)
        return observer.on_output(output)

    def last_drawn_batch(self) -> Any:
        return last_drawn_batch(self._trainer) if self.is_training else None

    def roots(self) -> list[Any]:
        return [trainer, *trainer.optimizers] if (trainer := self._trainer) else []

    @contextmanager
    def isolated(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(logging_muted(self.module))
            if trainer := self._trainer:
                parallelism = parallelism_of(trainer)
                if parallelism.opaque_engine:
                    raise CannotRerun(f"a step cannot be rerun under {parallelism.opaque_engine}")
                experiment, save = DummyLogger().experiment, muted(trainer.save_checkpoint)
                stack.enter_context(replaced(trainer, "save_checkpoint", save))
                stack.callback(setattr, trainer, "loggers", trainer.loggers)
                trainer.loggers = [muted_logger(logger, experiment) for logger in trainer.loggers]
                if parallelism.is_replicated:
                    stack.enter_context(twin_parameters(self.module, trainer.optimizers))
            yield

    def without_autocast(self) -> AbstractContextManager[None]:
        plugin = getattr(self._trainer, "precision_plugin", None)
        is_mixed = isinstance(plugin, lightning_classes("plugins.MixedPrecision"))
        return replaced(plugin, "train_step_context", nullcontext) if is_mixed else nullcontext()

    def setting(self) -> dict[str, Any]:
        return {
            "precision": str(self._trainer.precision),
            "trainer": {name: getattr(self._trainer, name) for name in _TRAINER_OPTIONS},
            "versions": {"lightning": lightning.__version__},
        }

    def _call(self, batch: Any) -> Any:
        trainer = self._trainer
        context = (
            getattr(trainer.precision_plugin, _CONTEXTS[self.name]) if trainer else nullcontext
        )
        with context():
            return getattr(self.module, self.name)(batch, *self.others)

    def _backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.module.backward(loss, *args, **kwargs)

    def _train(self, output: Any, observer: Observer) -> None:
        loss = loss_of(output)
        factor = None if loss is None else observer.on_loss(loss)
        observer.on_output(output)
        if loss is not None and factor is not None:
            self._backward(_scaled(loss, factor))
            if self.hooks != "none":
                self.module.on_after_backward()
            if self.hooks == "before_update":
                self._run_update_hooks()
            observer.on_gradients()
            observer.on_update(None)

    def _run_update_hooks(self) -> None:
        # Through the class, because the instance's hooks send events.
        module, hooks, trainer = self.module, type(self.module), self._trainer
        with replaced(module, "clip_gradients", do_nothing):
            for optimizer in trainer.optimizers:
                hooks.on_before_optimizer_step(module, optimizer)
                limit, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
                hooks.configure_gradient_clipping(module, optimizer, limit, algorithm)

    @contextmanager
    def _logs_seen(self, observer: Observer) -> Iterator[None]:
        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            observer.on_logged(name, value)

        def log_dict(dictionary: Any, *args: Any, **kwargs: Any) -> None:
            for name, value in dictionary.items():
                log(name, value)

        with replaced(self.module, "log", log), replaced(self.module, "log_dict", log_dict):
            yield

    @contextmanager
    def _updates_intercepted(self, observer: Observer) -> Iterator[None]:
        """Keep a manually optimizing step from updating the weights and the Trainer's scaler."""
        module, trainer = self.module, self._trainer
        if trainer is None:
            raise CannotRerun("manual optimization needs a Trainer")

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            self._backward(_scaled(loss, observer.on_loss(loss) or 1), *args, **kwargs)
            observer.on_gradients()

        def update(optimizer: Optimizer, closure: Any = None, **kwargs: Any) -> Any:
            with torch.enable_grad():
                result = closure() if closure else None
            observer.on_update(optimizer)
            return result

        def strategy_step(optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any) -> Any:
            return optimizer.step(closure)

        with ExitStack() as stack:
            stack.enter_context(manual_steps_rewound(trainer, self.updates_made))
            stack.enter_context(replaced(module, "manual_backward", backward))
            stack.enter_context(replaced(module, "clip_gradients", do_nothing))
            stack.enter_context(replaced(trainer.strategy, "optimizer_step", strategy_step))
            for optimizer in optimizers_of(module):
                stack.enter_context(replaced(optimizer, "step", partial(update, optimizer)))
            if scaler := getattr(trainer.precision_plugin, "scaler", None):
                stack.enter_context(replaced(scaler, "unscale_", do_nothing))
            yield


def optimizers_of(module: LightningModule) -> list[Optimizer]:
    """Return the Trainer's optimizers, and those that a manually optimizing module keeps itself."""
    if module.automatic_optimization:
        return module.trainer.optimizers
    own = (getattr(v, "optimizer", v) for v in vars(module).values() if isinstance(v, Optimizer))
    return list(dict.fromkeys([*module.trainer.optimizers, *own]))


def _scaled(loss: Tensor, factor: float) -> Tensor:
    return loss if factor == 1 else loss * factor
