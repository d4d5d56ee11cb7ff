"""Keep a rerun from the Trainer's loggers, checkpoints and DDP."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_guard.compat.autograd import copy_gradient_hooks
from lightning_guard.compat.patching import replaced
from lightning_guard.compat.tensors import memory_of, parameter_registry
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.refusals import CannotRerun, refuse
from lightning_guard.engine.state.stand_ins import muted, muted_logger
from lightning_guard.engine.state.walk import Link
from lightning_guard.hosts.trainer.host import is_replicated, is_sharded, opaque_engine
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import attached_trainer


class Isolation:
    """What a sandbox has to know about the Trainer, if its module has one."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._trainer = module, attached_trainer(module)
        self.is_sharded = self._trainer is not None and is_sharded(self._trainer)
        self._was_stopping = self._is_stopping()

    def roots(self) -> list[Link]:
        trainer = self._trainer
        return [] if trainer is None else [Link(each) for each in (trainer, *trainer.optimizers)]

    def is_users(self, link: Link) -> bool:
        """Tell the user's own state from the Trainer's and a library's."""
        root = link.root.value
        if type(root) is dict and "__name__" in root:
            return code_owner(root["__name__"]) == "user"
        return isinstance(root, nn.Module) and not link.place.startswith("_trainer")

    def check(self, *, has_run: bool, strict: bool) -> None:
        """Raise `CannotRerun` if no rerun may begin. `has_run`: the real step came first."""
        module, trainer = self._module, self._trainer
        if trainer is not None and (engine := opaque_engine(trainer)):
            raise CannotRerun(f"a step cannot be rerun under {engine}")
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise CannotRerun("the model has lazy parameters that no step has initialised yet")
        has_run = has_run or (trainer is not None and trainer.fit_loop.total_batch_idx > 0)
        if strict and has_run and any(map(_keeps_dropout_state, module.modules())):
            raise CannotRerun("cuDNN keeps the state of an RNN's dropout, which cannot be put back")

    def check_not_stopping(self) -> None:
        if self._is_stopping() and not self._was_stopping:
            raise CannotRerun("a signal has asked the run to stop")

    @contextmanager
    def applied(self) -> Iterator[None]:
        trainer = self._trainer
        with ExitStack() as stack:
            for module in self._module.modules():
                if isinstance(module, lightning_classes("LightningModule")):
                    for name in ("log", "log_dict", "print"):
                        stack.enter_context(replaced(module, name, muted(getattr(module, name))))
            if trainer is not None:
                experiment = DummyLogger().experiment
                loggers = [muted_logger(logger, experiment) for logger in trainer.loggers]
                save = muted(trainer.save_checkpoint)
                stack.enter_context(replaced(trainer, "save_checkpoint", save))
                stack.callback(setattr, trainer, "loggers", trainer.loggers)
                trainer.loggers = loggers
                if is_replicated(trainer):
                    stack.enter_context(_twin_parameters(self._module, trainer))
            yield

    def _is_stopping(self) -> bool:
        trainer = self._trainer
        return trainer is not None and (trainer.should_stop or trainer.received_sigterm)


def _keeps_dropout_state(layer: nn.Module) -> bool:
    if not (isinstance(layer, nn.RNNBase) and layer.training and layer.num_layers > 1):
        return False
    return bool(layer.dropout) and any(weight.is_cuda for weight in layer.parameters())


@contextmanager
def _twin_parameters(module: nn.Module, trainer: Trainer) -> Iterator[None]:
    """Swap in parameters that share the real ones' memory but not DDP's hooks.

    The reducer counts every backward that reaches its hooks, even outside `DDP.forward`.
    """
    twins = {p: nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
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
