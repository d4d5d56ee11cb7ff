"""Scan weights and optimizer state, and explain damage from the state that an update left."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.explain.classify import describe, spell, spell_dtype
from lightning_guard.checks.anomaly.messages import anomaly
from lightning_guard.compat.tensors import stored_indices
from lightning_guard.engine.tensors.finite import exact_values, is_finite, is_inexact
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position

_STATE_SEPARATOR = " / "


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

    @classmethod
    def about_to_change(
        cls, parameter: Tensor, settings: dict[str, Any], with_state: bool
    ) -> "Suspect":
        gradient = parameter.grad
        rows = (
            stored_indices(gradient)[0].clone()
            if gradient is not None and gradient.is_sparse
            else None
        )
        return cls(parameter, rows, settings, with_state)


def tensors_to_scan(
    suspects: Mapping[str, Suspect], optimizers: Sequence[Optimizer]
) -> dict[str, Tensor]:
    """Return the parameters and their optimizer state, under names that `parameter_of` reads."""
    tensors = {}
    for name, (parameter, rows, _, with_state) in suspects.items():
        own = {name: parameter.detach()}
        for optimizer in optimizers if with_state else ():
            for key, value in optimizer.state.get(parameter, {}).items():
                # Step counters stay on the host, and reading them would cost a transfer each.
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
    position: Position, name: str, suspect: Suspect, optimizers: Iterable[Optimizer]
) -> Finding:
    """Describe a parameter that an update left non-finite, or whose state it did."""
    parameter = suspect.parameter
    owners = (
        (optimizer, group)
        for optimizer in optimizers
        for group in optimizer.param_groups
        if any(parameter is member for member in group["params"])
    )
    optimizer, group = next(owners, (None, {}))
    state = optimizer.state.get(parameter, {}) if optimizer else {}
    state = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    who = type(optimizer).__name__ if optimizer else "An update"
    cause, key, what, hint = _reason(parameter, state, suspect.settings or group)
    shown = state.get(key, parameter) if cause != "division_by_zero" else parameter
    facts = {"Values": f"{name if shown is parameter else key}: {describe(shown)}"}
    evidence = {
        "parameter": name,
        "state_key": key,
        "optimizer": who,
        "place": name,
        "facts": facts,
    }
    if cause == "overflow":
        wider = "float32" if parameter.dtype == torch.float16 else "float64"
        evidence["wider_dtype"] = wider if parameter.dtype != torch.float64 else None
    return anomaly(
        position,
        cause,
        f"{who}'s update of {name} {what}.",
        stage="optimizer",
        module=name.rpartition(".")[0],
        op=f"{who}.step" if optimizer else None,
        hint=hint,
        evidence=evidence,
    )


def _reason(
    parameter: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> tuple[str, str | None, str, str]:
    dtype = spell_dtype(parameter.dtype)
    for option in ("lr", "weight_decay", "momentum"):
        if not math.isfinite(value := float(group.get(option) or 0)):
            hint = f"Look at the scheduler or the code that sets {option}."
            cause = "overflow" if math.isinf(value) else "bad_state"
            return cause, None, f"ran with {option} = {spell(value)}", hint
    if key := next((key for key, value in state.items() if not is_finite(value)), None):
        what = f"overflowed {dtype} in its state `{key}`, although the gradient was finite"
        hint = "Find what made the gradient so large, set gradient_clip_val, and resume from an "
        return "overflow", key, what, hint + "earlier checkpoint: this state does not recover."
    weights = exact_values(parameter)
    bad = ~weights.isfinite()
    eps = group.get("eps")
    if isinstance(eps, (int, float)) and torch.tensor(eps, dtype=parameter.dtype) == 0:
        alike = {k: exact_values(v) for k, v in state.items() if v.shape == parameter.shape}
        zeros = [key for key, value in alike.items() if (value[bad] == 0).all()]
        if zeros:
            what = f"divided by zero: `{zeros[-1]}` is 0 there, and eps = {eps:g} is 0 in {dtype}"
            hint = "Keep the trained weights in float32 (16-mixed, not 16-true), or raise eps"
            return "division_by_zero", zeros[-1], what, f"{hint} (to 1e-4 for float16)."
    if weights.isinf().any():
        hint = "Lower the learning rate or set gradient_clip_val, and keep weights in float32."
        return "overflow", None, f"overflowed {dtype}, although the gradient was finite", hint
    hint = "Look for 0/0 in the optimizer's formula, and at hooks that edit gradients or weights."
    return "unknown", None, "made it NaN, although the gradient was finite", hint
