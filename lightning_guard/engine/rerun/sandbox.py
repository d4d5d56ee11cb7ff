"""Run a module's code any number of times, each from the same start, and leave no trace."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.autograd import without_accumulation_hooks
from lightning_guard.compat.cudnn import reseed_dropout, rnns_with_dropout
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.dispatch import Op
from lightning_guard.compat.patching import do_nothing, observed, replaced
from lightning_guard.compat.tensors import local_part
from lightning_guard.compat.torchscript import is_scripted
from lightning_guard.engine import signals
from lightning_guard.engine.batches.tree import leaves
from lightning_guard.engine.ops.code_owner import code_owner
from lightning_guard.engine.refusals import CannotRerun, current, refuse, running
from lightning_guard.engine.rerun.budget import SHARE_FOR_COPIES, Budget
from lightning_guard.engine.rerun.calls import CallWatcher
from lightning_guard.engine.rerun.collectives import NoCollectives
from lightning_guard.engine.rerun.dropped_effects import effects_dropped
from lightning_guard.engine.rerun.outside_effects import effects_refused
from lightning_guard.engine.state.mutable_state import MutableState
from lightning_guard.engine.state.parts import SMALL_BYTES
from lightning_guard.engine.state.saved import Attributes, Saved
from lightning_guard.engine.state.saved_native import Binding, Cache, Generator
from lightning_guard.engine.state.snapshot import Snapshot, plain_tensors
from lightning_guard.engine.state.stand_ins import output_muted
from lightning_guard.engine.state.undo_writes import WriteJournal, are_cheap_to_copy
from lightning_guard.engine.state.walk import Link
from lightning_guard.engine.step import Step

# A sandbox changes process-wide things for a while: the streams, the audit hook, the generators.
_ONE_AT_A_TIME = threading.RLock()
_EDITED_BY_US = ("_modules", "_parameters", "_buffers", "param_groups")
_PROFILED_STEPS = 3  # TorchScript profiles the forward pass, and then the backward pass
_TORCHS_OWN_OPS = ("aten", "prim", "prims", "profiler")


class Sandbox:
    """A context in which `attempt` may run the user's code, forward and backward.

    Whatever an attempt can reach is put back, and what it logs or prints is dropped. Signal
    handlers run between attempts.

    Args:
        inputs: What the code is handed besides the module, such as a batch or a loss function.
        start: An earlier moment that attempts begin from, instead of the present.
        strict: Refuse a step that would leave a trace. Otherwise its effects are dropped where
            they can be, which is acceptable only once the run has failed.
        is_alone: This rank is one of several, and the others do not take part.

    Raises:
        CannotRerun: On entry or from an attempt, before anything is lost.
    """

    def __init__(
        self,
        step: Step,
        device: torch.device,
        inputs: Any = (),
        *,
        start: Snapshot | None = None,
        strict: bool = True,
        is_alone: bool = False,
        deadline: float = math.inf,
    ) -> None:
        self.module, self.step, self.is_alone = step.module, step, is_alone
        self.budget = Budget(deadline)
        self.device, self._inputs, self.start, self._strict = device, inputs, start, strict
        self._was_stopping = step.is_stopping
        self._written: list[Tensor] = []
        self._custom_op: str | None = None
        self._review: Callable[[], None] | None = None
        self._copies: Snapshot | None = None
        self._copied = 0  # how many of the state's tensors are in `_copies`

    def __enter__(self) -> "Sandbox":
        tensors = (*self.module.parameters(), *self.module.buffers())
        if any(map(nn.parameter.is_lazy, tensors)):
            raise CannotRerun("the model has lazy parameters that no step has initialised yet")
        self._rnns = rnns_with_dropout(self.module)
        if self._strict and self._would_change_rnn_dropout():
            raise CannotRerun("cuDNN keeps the state of an RNN's dropout, which cannot be put back")
        is_early = self.start is None and self.step.real_steps in range(_PROFILED_STEPS)
        if self._strict and is_early and any(map(is_scripted, self.module.modules())):
            raise CannotRerun(
                "TorchScript optimises after its first runs, which changes its rounding"
            )
        with ExitStack() as stack:
            stack.enter_context(_ONE_AT_A_TIME)
            stack.enter_context(signals.held())
            stack.enter_context(output_muted())
            if not self._strict:
                stack.enter_context(effects_dropped())
            stack.enter_context(effects_refused())
            self._deliveries, current.refusal = signals.deliveries(), None
            spare_bytes = SHARE_FOR_COPIES * self.budget.room
            self._state = state = MutableState(self.module, spare_bytes, strict=self._strict)
            self._calls = CallWatcher(state, self._expose, strict=self._strict)
            state.add(map(Link, [self.module, *self.step.roots()]), _EDITED_BY_US)
            handed = (leaf for _, leaf in leaves(self._inputs) if not hasattr(leaf, "shape"))
            state.add(map(Link, handed))
            self.start_from(self.start)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        # The frames of an exception may keep this object, which must not keep the copies.
        del self._state, self._calls
        self._written, self.start, current.refusal = [], None, None
        self._exit.close()

    @property
    def generators(self) -> list[Any]:
        """The generators of random numbers that the attempts so far could reach."""
        return self._state.generators

    @property
    def unknown_kernel(self) -> str | None:
        """Names code outside torch that an attempt has handed tensors to, if there is any."""
        return self._custom_op or self._calls.native_code

    @property
    def has_met_compiled_code(self) -> bool:
        return self._calls.has_met_compiled_code

    def start_from(self, start: Snapshot | None) -> None:
        self.start = start
        if start is not None:
            self._state.add_earlier(start.parts)
            self._state.add(map(Link, start.tensors))

    @contextmanager
    def attempt(
        self, *modes: AbstractContextManager[Any] | None, compiled: bool = False
    ) -> Iterator[dict[str, nn.Parameter]]:
        """Run the body from the start, under `modes`. Yield the parameters, without gradients.

        Args:
            compiled: Let `torch.compile` run its kernels. Pass no modes then: a dispatch mode
                would leave the compiled functions eager for good. Only what earlier attempts have
                reached is put back.
        """
        current.refusal = None
        if compiled and self.is_alone:
            raise CannotRerun("compiled code could reach a collective unseen")
        if self._deliveries != signals.deliveries():
            self._deliveries = signals.deliveries()
            self._state.accept_changes()
            if self.step.is_stopping and not self._was_stopping:
                raise CannotRerun("a signal has asked the run to stop")
        try:
            with ExitStack() as stack:
                parameters = self._prepare(stack, compiled)
                for mode in filter(None, [NoCollectives() if self.is_alone else None, *modes]):
                    stack.enter_context(mode)
                if not compiled:
                    stack.enter_context(
                        self._journal if self._copies is None else self._unwatched()
                    )
                    stack.enter_context(self._calls.watching())
                with running(), signals.interruptible():
                    yield parameters
        except Exception:
            if current.refusal is None:
                raise
        refusal, current.refusal = current.refusal, None
        if refusal is not None:
            raise refusal

    def untraced(self) -> AbstractContextManager[None]:
        """Copy a small model's tensors beforehand, so that attempts need not watch each op.

        That watching takes ten times as long as a small op. An attempt must have run already: it
        shows the writes to tensors that no Python code names, and that the memory suffices.
        """
        tensors, self._copied = [*self._state.tensors, *self._written], len(self._state.tensors)
        grads = [tensor.grad for tensor in tensors if type(tensor) is Tensor and tensor.is_leaf]
        tensors += [grad for grad in grads if grad is not None]
        copies = Snapshot([], [t.data for t in tensors]) if are_cheap_to_copy(tensors) else None
        return replaced(self, "_copies", copies)

    def review_next(self, review: Callable[[], None]) -> None:
        """Call `review` when the next attempt has ended, before its changes are undone."""
        self._review = review

    def state_now(self) -> Snapshot:
        """Within `review_next`, save what the attempt has changed, apart from random streams."""
        changed = [part for _, part in self._changes()]
        parts = [type(part)(part.owner) for part in changed if type(part) is not Binding]
        moved = [part.owner for part in changed if type(part) is Binding]
        return Snapshot(parts, plain_tensors([*self._journal.written, *moved]))

    def not_rewound(self) -> list[str]:
        """Within `review_next`, name the user's state that has changed and is not in `start`."""
        start = self.start or Snapshot([])
        covered = {id(part.owner) for part in start.parts} | set(map(id, start.tensors))
        places: list[str] = []
        if start.random and start.random.python is None and self._streams.has_python_drawn():
            places.append("Python's and NumPy's random generators")
        for link, part in self._changes():
            if id(part.owner) not in covered and _is_users(link):
                names = part.changed_names() if isinstance(part, Attributes) else [None]
                places += [Link(link.value, name, part, link).place for name in names]
        return places

    def _would_change_rnn_dropout(self) -> bool:
        """cuDNN changes that state when an RNN runs in training mode, or the generator is set."""
        if any(rnn.training for rnn in self._rnns):
            return self.start is not None or bool(self.step.real_steps)
        if not self._rnns or self.module.training or self.start is None or not self.start.random:
            return False
        then, now = self.start.random.on_device, RandomState.capture(self.device).on_device
        return then is not None and now is not None and not then.equal(now)

    def _changes(self) -> Iterable[tuple[Link, Saved]]:
        return [
            (link, part)
            for link, part in self._state.changed()
            if type(part) not in (Generator, Cache)
            and (type(part) is not Binding or part.has_moved())
        ]

    def _prepare(self, stack: ExitStack, compiled: bool) -> dict[str, nn.Parameter]:
        """Set up an attempt. `stack` takes it down in reverse, and then lets handlers run."""
        module, start = self.module, self.start
        stack.enter_context(signals.blocked())
        self._streams = RandomState.capture(self.device)
        stack.callback(self._streams.restore)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        shards = [local_part(t) for t in (*module.parameters(), *module.buffers())]
        only = shards if self.step.is_sharded else None
        self._journal = journal = WriteJournal(self._before_op, self.budget.check_memory, only)
        stack.callback(self._close_journal)
        # No op shows what an extension's kernel or compiled code writes.
        small = [t for t in plain_tensors(list(module.buffers())) if t.nbytes <= SMALL_BYTES]
        rewound = start.tensors if start is not None else []
        for tensor in (*small, *rewound, *(self._written if compiled else ())):
            journal.protect(tensor)
        if self._copies is not None:
            stack.callback(self._copies.restore, self._state.threads)
        stack.callback(self._state.restore)
        if start is not None:
            start.restore(self._state.threads)
        for rnn in self._rnns:
            if rnn.training:  # or each attempt would go on from the last one's masks
                reseed_dropout(rnn)
        if self._review is not None:
            stack.callback(self._review)
            self._review = None
        stack.enter_context(self._state.protected())
        stack.enter_context(observed(lambda owner: self._state.add([Link(owner)])))
        stack.enter_context(self.step.isolated())
        parameters = dict(module.named_parameters())
        stack.enter_context(without_accumulation_hooks(parameters.values()))
        for parameter in parameters.values():
            parameter.grad = None
        # On this thread, so that it is watched, and frames and sequence numbers line up.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if not compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return parameters

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        """While no op is watched, copy each tensor that turns up beyond those in `_copies`."""
        self.budget.check_time()
        for tensor in self._state.tensors[self._copied :]:
            self._journal.protect(tensor)
        self._state.on_tensor = self._journal.protect
        try:
            yield
        finally:
            self._state.on_tensor = do_nothing

    def _close_journal(self) -> None:
        self._journal.undo()
        if self._copies is None:
            self._written = self._journal.written
        del self._journal

    def _before_op(self, op: Op) -> None:
        if current.refusal is not None:
            refuse(current.refusal)
        self.budget.check_time()
        if op.namespace not in _TORCHS_OWN_OPS and "c10d" not in op.namespace:
            self._custom_op = self._custom_op or str(op)

    def _expose(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided and not isinstance(tensor, nn.Parameter):
            self._journal.protect(tensor)


@contextmanager
def lone_sandbox(
    step: Step, device: torch.device, batch: Any, world_size: int
) -> Iterator[Sandbox]:
    """Open a sandbox on this rank alone. Whatever the step raises becomes a `CannotRerun`."""
    if step.is_sharded:
        raise CannotRerun("one rank cannot rerun a sharded model")
    with Sandbox(step, device, batch, is_alone=world_size > 1) as sandbox:
        try:
            yield sandbox
        except Exception as error:
            raise CannotRerun(f"a rerun raised {type(error).__name__}") from error


def _is_users(link: Link) -> bool:
    """Tell the user's own state from the host's and a library's."""
    root = link.root.value
    if type(root) is dict and "__name__" in root:
        return code_owner(root["__name__"]) == "user"
    return isinstance(root, nn.Module)
