"""Keep a rerun from the Trainer's loggers, checkpoints and DDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn

from lightning_guard.compat.patching import replaced
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.state.stand_ins import muted, muted_logger
from lightning_guard.hosts.isolation import logging_muted, twin_parameters
from lightning_guard.hosts.trainer.private import attached_trainer
from lightning_guard.hosts.trainer.strategies import parallelism_of


@contextmanager
def isolated(root: nn.Module) -> Iterator[None]:
    trainer = attached_trainer(root)
    with ExitStack() as stack:
        stack.enter_context(logging_muted(root))
        if trainer is not None:
            parallelism = parallelism_of(trainer)
            if parallelism.opaque_engine:
                raise CannotRerun(f"a step cannot be rerun under {parallelism.opaque_engine}")
            experiment, save = DummyLogger().experiment, muted(trainer.save_checkpoint)
            stack.enter_context(replaced(trainer, "save_checkpoint", save))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [muted_logger(logger, experiment) for logger in trainer.loggers]
            if parallelism.is_replicated:
                stack.enter_context(twin_parameters(root, trainer.optimizers))
        yield
