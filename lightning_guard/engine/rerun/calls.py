"""See each function of a rerun just before it runs."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_guard.compat.dispatch import enters_compiled_code, has_own_dispatch, without_modes
from lightning_guard.engine.batches.tree import leaves
from lightning_guard.engine.ops.code_owner import code_owner, is_compiler
from lightning_guard.engine.refusals import CannotRerun, current, refuse
from lightning_guard.engine.rerun.dropped_effects import divert_arguments
from lightning_guard.engine.rerun.outside_effects import (
    UNAUDITED_BUILTINS,
    UNAUDITED_FUNCTIONS,
    is_in_scratch,
    refuse_effect,
)
from lightning_guard.engine.state.mutable_state import MutableState
from lightning_guard.engine.state.parts import ATOMS, is_rewound
from lightning_guard.engine.state.saved import Saved, attributes_of
from lightning_guard.engine.state.walk import Link

Action = Callable[[FrameType], None]

_COMPUTING_NAMES = frozenset({"getattr", "vars", "__dict__", "attrgetter", "globals"})
_WATCHED_BUILTINS = {"numpy", "data_ptr", *(each.__name__ for each in UNAUDITED_BUILTINS)}
_UNAUDITED_MODULES = {module for module, _ in UNAUDITED_FUNCTIONS}


class CallWatcher:
    """A profile function, which tells `state` what the rerun's code can reach.

    Args:
        before_exposing: Is called with a tensor whose memory is handed to NumPy or a raw kernel.

    Attributes:
        native_code: Names the first extension or compiled kernel that ran, if one did.
        has_met_compiled_code: Which then ran eagerly.
    """

    def __init__(
        self, state: MutableState, before_exposing: Callable[[Tensor], None], *, strict: bool
    ) -> None:
        self.native_code: str | None = None
        self.has_met_compiled_code = False
        self._state, self._before_exposing, self._strict = state, before_exposing, strict
        # By `id`, since hashing a code object reads all of it.
        self._known: dict[int, tuple[CodeType, Action | None]] = {}
        self._native_modules: set[str | None] = set()
        self._global_hooks = ExitStack()
        self._awaited: dict[FrameType, Callable[[Any], None]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        if previous is None or callable(previous):
            resume = lambda: sys.setprofile(previous)  # noqa: E731
        elif hasattr(previous, "enable"):  # cProfile, which hooks in from C
            resume = previous.enable
        elif self._strict:
            raise CannotRerun("a profiler is running that could not be put back")
        else:
            yield
            return
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._awaited.clear()
            self._global_hooks.close()
            resume()

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            if current.is_running:
                code = frame.f_code
                action = (self._known.get(id(code)) or self._meet(frame, code))[1]
                if action is not None:
                    action(frame)
        elif event == "c_call":
            name = argument.__name__
            if name in _WATCHED_BUILTINS:
                self._before_builtin(frame, argument)
            elif (home := argument.__module__) not in self._native_modules:
                self._native_modules.add(home)
                if home and current.is_running and code_owner(home) in ("user", "library"):
                    self.native_code = self.native_code or f"{home}.{name}"
        elif self._awaited and event == "return" and frame in self._awaited:
            self._awaited.pop(frame)(argument)

    def _meet(self, frame: FrameType, code: CodeType) -> tuple[CodeType, Action | None]:
        module, action = frame.f_globals.get("__name__"), None
        self.has_met_compiled_code |= enters_compiled_code(module, code.co_name)
        if code.co_name == "_find_and_load":
            action = self._import
        elif module == nn.Module.__module__ and code.co_name.startswith("register_module_"):
            action = self._register_for_all_modules
        elif code is logging.Logger.addHandler.__code__ and self._strict:
            action = partial(refuse_effect, "adds a handler to `logging`")
        elif code is torch.cuda.CUDAGraph.replay.__code__:  # its buffers may be the real gradients
            action = partial(refuse_effect, "replays a CUDA graph")
        elif code.co_name == "__new__" and is_rewound(module):
            self._state.before_running(code, frame.f_globals)
            action = self._make_instance
        elif is_compiler(module):
            self.native_code = self.native_code or str(module).partition(".")[0]
        elif code_owner(module) != "ours":
            is_own = is_rewound(module)
            self._state.before_running(code, frame.f_globals if is_own else None)
            if is_own:  # a function may import what it uses
                found = (name for name in code.co_names if name in sys.modules)
                self._state.add(Link(sys.modules[name], name) for name in found)
            if code in self._state.filled_caches and self._strict:
                action = self._fill_cache
            elif is_own and not _COMPUTING_NAMES.isdisjoint(code.co_names):
                action = self._open_arguments
            elif code.co_name == "__init__" and module in _UNAUDITED_MODULES:
                action = self._construct
            elif not self._strict and code_owner(module) != "user":
                action = divert_arguments
        self._known[id(code)] = code, action
        return code, action

    def _before_builtin(self, frame: FrameType, function: Any) -> None:
        if not current.is_running or code_owner(frame.f_globals.get("__name__")) == "ours":
            return
        if issubclass(type(function.__self__), Tensor):
            self._before_exposing(function.__self__)
            if function.__name__ == "data_ptr":
                self.native_code = self.native_code or "a kernel that takes `data_ptr()`"
        elif self._strict and (effect := UNAUDITED_BUILTINS.get(function)):
            refuse_effect(effect, frame)

    def _open_arguments(self, frame: FrameType) -> None:
        namespaces = [frame.f_globals] if "globals" in frame.f_code.co_names else []
        self._state.open([*frame.f_locals.values(), *namespaces])
        if not self._strict and code_owner(frame.f_globals.get("__name__")) != "user":
            divert_arguments(frame)

    def _construct(self, frame: FrameType) -> None:
        known = (*frame.f_locals.values(), *attributes_of(frame.f_locals.get("self")).values())
        if any(type(each) is str and is_in_scratch(each) for each in known):
            return
        for kind in type(frame.f_locals.get("self")).__mro__:
            if effect := UNAUDITED_FUNCTIONS.get((kind.__module__, kind.__name__)):
                refuse_effect(effect, frame)

    def _make_instance(self, frame: FrameType) -> None:
        """`Tensor.__new__(cls, tensor)` raises under a dispatch mode, so the modes step aside."""
        kind = frame.f_locals.get(frame.f_code.co_varnames[0])
        if isinstance(kind, type) and issubclass(kind, Tensor) and not has_own_dispatch(kind):
            (stack := ExitStack()).enter_context(without_modes())
            self._awaited[frame] = lambda result: stack.close()

    def _fill_cache(self, frame: FrameType) -> None:
        """Let an entry into a cache only if it cannot depend on the rerun's noise or precision."""
        name = frame.f_code.co_name
        is_users = code_owner(frame.f_globals.get("__name__")) == "user"

        def judge(result: Any) -> None:
            values = [leaf for _, leaf in leaves(result)]
            is_computed = any(isinstance(v, (Tensor, np.ndarray, float, nn.Module)) for v in values)
            # A function that returns nothing is cached so that its effect happens once.
            is_plain = result is not None and ATOMS.issuperset(map(type, values))
            if is_computed or (is_users and not is_plain):
                refuse(f"the step adds to the cache of `{name}`, which cannot be taken back")

        self._awaited[frame] = judge

    def _register_for_all_modules(self, frame: FrameType) -> None:
        """Such a hook lies in torch's globals, which are not rewound."""
        self._awaited[frame] = lambda handle: handle and self._global_hooks.push(handle)

    def _import(self, frame: FrameType) -> None:
        """An import happens once in a process, so it is real: what it registers must stay."""
        already: list[Saved] = [part for _, part in self._state.changed()]

        def resume(result: Any) -> None:
            current.is_running = True
            self._state.accept_changes(but=already)

        current.is_running = False
        self._awaited[frame] = resume
