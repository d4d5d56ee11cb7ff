"""Say when state went bad that no step has spoiled, and which hooks could have done it."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from types import FunctionType

from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.engine.host import HookTime, Host
from lightning_guard.engine.ops.code_owner import names_in
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import listed

_MOST_NAMED = 3


def dated_back(fault: Fault, last_finite: Mapping[str, Position], host: Host) -> Fault:
    """Move a fault of bad state to the last step that left that state finite, if it is known."""
    now, place = fault.position, fault.place or ""
    sound_at = last_finite.get(place) or fault.sound_at
    if fault.stage != "state" or not sound_at:
        return fault
    summary = (
        f"{place} became NaN or Inf after this batch's step, and reached "
        f"{fault.evidence['reached']} in {now['phase']} batch {now['batch_idx']} of epoch "
        f"{now['epoch']}."
    )
    fault = replace(fault, summary=summary, position=sound_at | {"rank": now["rank"]})
    has_paused = (sound_at["epoch"], sound_at["phase"]) != (now["epoch"], now["phase"])
    hooks = users_hooks(host, "between_epochs" if has_paused else "between_steps")
    naming = [hook for hook in hooks if set(place.split(".")) & set(names_in(hook.__code__))]
    if not (hooks := naming or hooks):
        return fault
    names = [hook.__qualname__ for hook in hooks]
    places = [
        f"{h.__qualname__} at {h.__code__.co_filename}:{h.__code__.co_firstlineno}" for h in hooks
    ]
    which = "mention it" if naming else "ran in between"
    fact = f"Those that {which}: {listed(places, _MOST_NAMED)}"
    suspects = listed(names, _MOST_NAMED)
    hint = f"Check what {suspects} may write to {place}, such as a mean of nothing or 0/0."
    return replace(fault, hint=hint).with_fact("Hooks", fact, hooks=names)


def users_hooks(host: Host, when: HookTime) -> list[FunctionType]:
    hooks = map(inspect.unwrap, host.users_hooks(when))
    return [each for each in hooks if hasattr(each, "__code__")]
