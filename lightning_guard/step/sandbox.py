"""Run a module's code any number of times, each from the same start, and leave no trace."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn

from lightning_guard.runtime.gradient_hooks import copy_gradient_hooks, without_accumulation_hooks
from lightning_guard.runtime.lightning_private import attached_trainer
from lightning_guard.runtime.namespaces import lightning_classes
from lightning_guard.runtime.overrides import do_nothing, replaced
from lightning_guard.runtime.strategies import is_replicated, is_sharded, opaque_engine
from lightning_guard.runtime.torch_private import (
    local_part,
    parameter_registry,
)
from lightning_guard.step.inventory import Inventory
from lightning_guard.step.journal import WriteJournal
from lightning_guard.step.snapshot import Snapshot, tensors_at
from lightning_guard.step.tripwires import CannotRerun, iterators_wired, refuse_step


class Attempt:
    """One run inside a sandbox.

    Attributes:
        parameters: By name, the tensors whose `.grad` the run fills. They start without one.
        gradients: By name, the gradients that were there when the run ended.
    """

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self.parameters = parameters
        self.gradients: dict[str, Tensor] = {}


class Sandbox:
    """A context in which `attempt` may run the user's code, forward and backward.

    Undone after each attempt: attributes, containers, buffers, weights, gradients, hooks, metrics
    and random streams. Muted during it: `self.log`, loggers, callbacks and warnings. Effects
    outside the process, such as files, are repeated.

    Args:
        start: An earlier moment that attempts begin from, instead of the present.

    Raises:
        CannotRerun: On entry or from an attempt, before anything is lost.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, start: Snapshot | None = None
    ) -> None:
        self.module = module
        self.trainer = attached_trainer(module)
        self._device = device
        self._start = start
        self._edits_weights: bool | None = None

    def __enter__(self) -> "Sandbox":
        if self.trainer is not None and (engine := opaque_engine(self.trainer)):
            raise CannotRerun(f"a step cannot be rerun under {engine}")
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise CannotRerun("the model has lazy parameters that no step has initialised yet")
        roots = [self.module, getattr(self.trainer, "datamodule", None)]
        self._inventory = Inventory(roots, thorough=True)
        self._present = Snapshot(self._inventory, self._device)
        # Globals are put back only at the end. They are not ours to rewind between attempts:
        # what they do to a repeat is part of what a check measures.
        self._shared = self._inventory.named_by_methods()
        self._shared_present = Snapshot(self._shared, None)
        if self._start is not None:
            for tensor in self._start.rewound_large():
                self._present.include(tensor, tensor.detach().clone())
        return self

    def __exit__(self, *exception: object) -> None:
        self._shared_present.restore()

    @contextmanager
    def attempt(
        self, *modes: AbstractContextManager[Any], compiled: bool = False
    ) -> Iterator[Attempt]:
        """Run the body from the start, with dispatch `modes` active.

        Args:
            compiled: Let `torch.compile` run its kernels. Pass no modes then: a dispatch mode
                would leave the compiled functions eager for good.
        """
        with ExitStack() as stack:
            stack.callback(self._present.restore)
            if self._start is not None:
                self._start.restore()
            stack.enter_context(self._muted())
            shared_iterators = self._shared.iterators if self._start is None else []
            stack.enter_context(iterators_wired(self._inventory.iterators + shared_iterators))
            attempt = Attempt(stack.enter_context(self._fresh_gradients()))
            # On this thread, so that stack frames and autograd's sequence numbers line up.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            journal = None
            if compiled and self._edits_weights is not False:
                raise CannotRerun("the step may edit its weights, which compiled code would hide")
            if not compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                if self._edits_weights is not False:  # a dispatch mode is slow: learn it once
                    journal = WriteJournal(self._protected_tensors())
                    stack.callback(journal.undo)
            for mode in (*modes, journal) if journal else modes:
                stack.enter_context(mode)
            yield attempt
            if journal:
                self._edits_weights = bool(journal.written)
            attempt.gradients = {
                name: p.grad for name, p in attempt.parameters.items() if p.grad is not None
            }

    def _protected_tensors(self) -> list[Tensor]:
        weights = [local_part(p) for p in self.module.parameters()]
        return [w for w in weights if w.layout == torch.strided] + self._present.large

    @contextmanager
    def _muted(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            for module in self.module.modules():
                if isinstance(module, lightning_classes("LightningModule")):
                    for name in ("log", "log_dict", "print"):
                        stack.enter_context(replaced(module, name, do_nothing))
            for optimizer in self._inventory.optimizers:
                stack.enter_context(replaced(optimizer, "step", refuse_step))
            if self.trainer is not None:
                stack.enter_context(_trainer_muted(self.trainer))
            yield

    @contextmanager
    def _fresh_gradients(self) -> Iterator[dict[str, nn.Parameter]]:
        parameters = dict(self.module.named_parameters())
        others = [t for t in tensors_at(self._inventory.tensors) if t.requires_grad]
        leaves = list({id(t): t for t in (*parameters.values(), *others)}.values())
        saved = [(leaf, leaf.data, leaf.grad, leaf.requires_grad) for leaf in leaves]
        # FSDP2 owns its parameters' memory and moves it about.
        owns_data = self.trainer is None or not is_sharded(self.trainer)
        for leaf in leaves:
            leaf.grad = None
        try:
            with without_accumulation_hooks(leaves):
                if self.trainer is not None and is_replicated(self.trainer):
                    with _stand_ins(self.module, self.trainer) as stand_ins:
                        yield stand_ins
                else:
                    yield parameters
        finally:
            for leaf, data, gradient, requires_grad in saved:
                if owns_data:
                    leaf.data = data  # undoes `weight.data = ...`, which no dispatch mode sees
                leaf.grad, leaf.requires_grad = gradient, requires_grad


@contextmanager
def _trainer_muted(trainer: Trainer) -> Iterator[None]:
    loggers, should_stop = trainer.loggers, trainer.should_stop
    trainer.loggers = [DummyLogger() for _ in loggers]
    # A rich progress bar redraws on a thread of its own, and looks itself up among the callbacks.
    bars = [bar] if (bar := trainer.progress_bar_callback) else []
    try:
        with replaced(trainer, "callbacks", bars), replaced(trainer, "save_checkpoint", do_nothing):
            yield
    finally:
        trainer.loggers, trainer.should_stop = loggers, should_stop


@contextmanager
def _stand_ins(module: nn.Module, trainer: Trainer) -> Iterator[dict[str, nn.Parameter]]:
    """Swap in parameters that share the real ones' memory but not DDP's hooks.

    The reducer counts every backward that reaches its hooks, even outside `DDP.forward`.
    """
    twins = {p: nn.Parameter(p.data, p.requires_grad) for p in module.parameters()}
    for parameter, twin in twins.items():
        vars(twin).update(vars(parameter))
        if parameter.requires_grad:
            copy_gradient_hooks(parameter, twin)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    saved = [group["params"] for group in groups]
    for group in groups:
        group["params"] = [twins.get(p, p) for p in group["params"]]
    # The sandbox's snapshot puts the modules' own registries back.
    for registry in map(parameter_registry, module.modules()):
        registry.update({name: twins[p] for name, p in registry.items() if p is not None})
    try:
        yield dict(module.named_parameters())
    finally:
        for group, parameters in zip(groups, saved, strict=True):
            group["params"] = parameters
