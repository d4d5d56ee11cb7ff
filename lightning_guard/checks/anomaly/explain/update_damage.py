"""Scan weights and optimizer state, and explain damage from the state that an update left."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.engine.tensors.describe import describe_tensor, spell, spell_dtype
from lightning_guard.engine.tensors.finite import is_finite, is_inexact
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.fields import Position

_STATE_SEPARATOR = " / "
_WIDER = {torch.float16: "float32", torch.float64: None}


class Suspect(NamedTuple):
    """A parameter to scan.

    Attributes:
        rows: Those that a sparse gradient touched, or `None` for all.
        settings: Its parameter group at the update, before a scheduler changed it.
    """

    parameter: Tensor
    rows: Tensor | None = None
    settings: dict[str, Any] | None = None
    with_state: bool = True


def tensors_to_scan(
    suspects: Mapping[str, Suspect], optimizers: Sequence[Optimizer]
) -> dict[str, Tensor]:
    """Return the parameters and their optimizer state, under names that `parameter_of` reads."""
    tensors = {}
    for name, (parameter, rows, _, with_state) in suspects.items():
        own = {name: parameter.detach()}
        for optimizer in optimizers if with_state else ():
            for key, value in optimizer.state.get(parameter, {}).items():
                # Step counters stay on the CPU, and reading them would cost a transfer each.
                if isinstance(value, Tensor) and (value.ndim or not parameter.ndim):
                    own[f"{name}{_STATE_SEPARATOR}{key}"] = value
        for label, tensor in own.items():
            if is_inexact(tensor):
                by_row = rows is not None and tensor.shape == parameter.shape
                tensors[label] = tensor[rows] if by_row and not tensor.is_sparse else tensor
    return tensors


def parameter_of(label: str) -> str:
    return label.partition(_STATE_SEPARATOR)[0]


def explain_damage(
    position: Position,
    name: str,
    suspect: Suspect,
    optimizers: Iterable[Optimizer],
    last_clean_step: int | None = None,
    spike: Fault | None = None,
) -> Fault:
    """Diagnose a parameter that an update left non-finite, or whose state it did.

    Args:
        spike: A spike of the same batch, whose samples are then to blame.
    """
    parameter = suspect.parameter
    groups = ((each, group) for each in optimizers for group in each.param_groups)
    owners = (pair for pair in groups if any(parameter is member for member in pair[1]["params"]))
    optimizer, group = next(owners, (None, {}))
    state = optimizer.state.get(parameter, {}) if optimizer else {}
    state = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    cause, what, hint, key = _reason(parameter, state, suspect.settings or group)
    kind = type(optimizer).__name__ if optimizer else None
    label, damaged = (key, state[key]) if key and cause == "overflow" else (name, parameter)
    who = kind or "An update"
    fault = Fault(
        cause,
        f"{who}'s update of {name} {what}.",
        hint,
        facts={"Values": f"{label}: {describe_tensor(damaged)}"},
        evidence={"parameter": name, "state_key": key, "optimizer": who},
        fields={"op": kind and f"{kind}.step", "module": name.rpartition(".")[0]},
        position=position | {"rank": spike.position["rank"]} if spike else position,
        stage="optimizer",
        place=name,
        began_at=last_clean_step,
    )
    if cause == "overflow":
        fault.evidence["wider_dtype"] = _WIDER.get(parameter.dtype, "float64")
    if last_clean_step is not None:
        fault.facts["Clean"] = f"The last full scan was at global step {last_clean_step}."
    if spike is None:
        return fault
    fault = replace(fault, samples=spike.samples, batch_size=spike.batch_size)
    return fault.with_rows(spike.rows, {}).with_fact("Before", spike.summary)


def _reason(
    parameter: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> tuple[str, str, str, str | None]:
    """Return the cause, what the update did, the fix, and the key of the state concerned."""
    for option in ("lr", "weight_decay", "momentum"):
        if not math.isfinite(value := float(group.get(option) or 0)):
            cause = "overflow" if math.isinf(value) else "bad_state"
            hint = f"Look at the scheduler or the code that sets {option}."
            return cause, f"ran with {option} = {spell(value)}", hint, None
    dtype, although = spell_dtype(parameter.dtype), "although the gradient was finite"
    if key := next((key for key, value in state.items() if not is_finite(value)), None):
        hint = (
            "Find what made the gradient so large, set gradient_clip_val, and resume from an "
            "earlier checkpoint: this state does not recover."
        )
        return "overflow", f"overflowed {dtype} in its state `{key}`, {although}", hint, key
    weights, eps = exact_values(parameter), group.get("eps")
    if isinstance(eps, (int, float)) and torch.tensor(eps, dtype=parameter.dtype) == 0:
        alike = {k: exact_values(v) for k, v in state.items() if v.shape == parameter.shape}
        bad = ~weights.isfinite()
        if zeros := [key for key, value in alike.items() if (value[bad] == 0).all()]:
            what = f"divided by zero: `{zeros[-1]}` is 0 there, and eps = {eps:g} is 0 in {dtype}"
            hint = (
                "Keep the trained weights in float32 (16-mixed, not 16-true), or raise eps (to "
                "1e-4 for float16)."
            )
            return "division_by_zero", what, hint, zeros[-1]
    if weights.isinf().any():
        hint = "Lower the learning rate or set gradient_clip_val, and keep weights in float32."
        return "overflow", f"overflowed {dtype}, {although}", hint, None
    hint = "Look for 0/0 in the optimizer's formula, and at hooks that edit gradients or weights."
    return "unknown", f"made it NaN, {although}", hint, None
