"""Keep a rerun from the Trainer's loggers, checkpoints and DDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_guard.compat.autograd import copy_gradient_hooks
from lightning_guard.compat.patching import replaced
from lightning_guard.compat.tensors import memory_of, parameter_registry
from lightning_guard.engine.refusals import CannotRerun, refuse
from lightning_guard.engine.state.stand_ins import muted, muted_logger
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import attached_trainer
from lightning_guard.hosts.trainer.strategies import parallelism_of


@contextmanager
def isolated(root: nn.Module) -> Iterator[None]:
    trainer = attached_trainer(root)
    with ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, lightning_classes("LightningModule")):
                for name in ("log", "log_dict", "print"):
                    stack.enter_context(replaced(module, name, muted(getattr(module, name))))
        if trainer is not None:
            parallelism = parallelism_of(trainer)
            if parallelism.opaque_engine:
                raise CannotRerun(f"a step cannot be rerun under {parallelism.opaque_engine}")
            experiment, save = DummyLogger().experiment, muted(trainer.save_checkpoint)
            stack.enter_context(replaced(trainer, "save_checkpoint", save))
            stack.callback(setattr, trainer, "loggers", trainer.loggers)
            trainer.loggers = [muted_logger(logger, experiment) for logger in trainer.loggers]
            if parallelism.is_replicated:
                stack.enter_context(_twin_parameters(root, trainer.optimizers))
        yield


@contextmanager
def _twin_parameters(module: nn.Module, optimizers: list[Optimizer]) -> Iterator[None]:
    """Swap in parameters that share the real ones' memory but not DDP's hooks.

    The reducer counts every backward that reaches its hooks, even outside `DDP.forward`.
    """
    twins = {p: nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    with ExitStack() as stack:
        for parameter, twin in twins.items():
            vars(twin).update(vars(parameter))
            if parameter.requires_grad:
                copy_gradient_hooks(parameter, twin)
                stack.callback(_refusing_gradients(parameter).remove)
        for group in groups:
            stack.callback(group.update, params=group["params"])
            group["params"] = [twins.get(p, p) for p in group["params"]]
        for registry in map(parameter_registry, module.modules()):
            stack.callback(registry.update, registry.copy())
            registry.update({name: twins[p] for name, p in registry.items() if p is not None})
        yield
        for parameter, twin in twins.items():  # so that the sandbox sees `weight.data = ...`
            if memory_of(twin) != memory_of(parameter):
                parameter.data = twin.data


def _refusing_gradients(parameter: nn.Parameter) -> RemovableHandle:
    """A step can hold a real parameter in a list of its own, where no twin takes its place."""
    reason = "the step uses a parameter through a reference of its own, which DDP would count"
    return parameter.register_hook(lambda gradient: refuse(reason))
