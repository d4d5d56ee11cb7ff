"""Say when state went bad that no step has spoiled, and which hooks could have done it."""

import inspect
from dataclasses import replace

from lightning_guard.checks.anomaly.fault import Fault, Hook
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.code_owner import names_in
from lightning_guard.findings.finding import Position


def between_steps(fault: Fault, sound_at: Position, host: Host) -> Fault:
    now, hooks = fault.position, []
    has_paused = (sound_at["epoch"], sound_at["phase"]) != (now["epoch"], now["phase"])
    path = set((fault.place or "").split("."))
    for method in host.hooks_between_steps(across_epochs=has_paused):
        if code := getattr(function := inspect.unwrap(method), "__code__", None):
            names_it = not path.isdisjoint(names_in(code))
            hooks.append(
                Hook(function.__qualname__, code.co_filename, code.co_firstlineno, names_it)
            )
    position = sound_at | {"rank": now["rank"]}
    return replace(fault, position=position, sound_at=sound_at, noticed_at=now, hooks=hooks)
