"""Keep a rerun from a LightningModule's logging and from DDP, under any host."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_guard.compat.autograd import copy_gradient_hooks
from lightning_guard.compat.patching import replaced
from lightning_guard.compat.tensors import memory_of, parameter_registry
from lightning_guard.engine.refusals import refuse
from lightning_guard.engine.state.stand_ins import muted
from lightning_guard.hosts.trainer.namespaces import lightning_classes


@contextmanager
def logging_muted(root: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            if isinstance(module, lightning_classes("LightningModule")):
                for name in ("log", "log_dict", "print"):
                    stack.enter_context(replaced(module, name, muted(getattr(module, name))))
        yield


@contextmanager
def twin_parameters(module: nn.Module, optimizers: list[Optimizer]) -> Iterator[None]:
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
    """Refuse a rerun that reaches the real parameter, as through a list that the step keeps."""
    reason = "the step uses a parameter through a reference of its own, which DDP would count"
    return parameter.register_hook(lambda gradient: refuse(reason))
