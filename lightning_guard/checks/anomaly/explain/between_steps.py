"""Say when state went bad that no step has spoiled, and which hooks could have done it."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lightning_guard.checks.anomaly.fault import Fault, Hook
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import names_in
from lightning_guard.findings.finding import Position


def between_steps(fault: Fault, sound_at: Position, host: Host) -> Fault:
    now = fault.position
    has_paused = (sound_at["epoch"], sound_at["phase"]) != (now["epoch"], now["phase"])
    hooks = described(
        host.users_hooks("between_epochs" if has_paused else "between_steps"), fault.place or ""
    )
    position = sound_at | {"rank": now["rank"]}
    return replace(fault, position=position, sound_at=sound_at, noticed_at=now, hooks=hooks)


def described(methods: Iterable[Callable[..., Any]], place: str = "") -> list[Hook]:
    hooks = []
    for function in map(inspect.unwrap, methods):
        if code := getattr(function, "__code__", None):
            names_it = not set(place.split(".")).isdisjoint(names_in(code))
            hooks.append(
                Hook(function.__qualname__, code.co_filename, code.co_firstlineno, names_it)
            )
    return hooks
