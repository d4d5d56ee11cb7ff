"""Finds the cause of NaNs, wrong gradients and growing RAM in PyTorch Lightning runs.

The names here are the public interface; nothing below this module is. They load on first use,
because TensorBoard imports this package for its tab and must not load torch.
"""

from typing import TYPE_CHECKING, Any

from lightning_guard.runtime.imports import import_undisturbed

if TYPE_CHECKING:
    from lightning_guard.anomaly.locator import AnomalyLocator as AnomalyLocator
    from lightning_guard.anomaly.replay import replay as replay
    from lightning_guard.cli import GuardCLI as GuardCLI
    from lightning_guard.clipping.functional import clip_grad_norm_ as clip_grad_norm_
    from lightning_guard.clipping.functional import clip_grad_value_ as clip_grad_value_
    from lightning_guard.clipping.plugin import GuardPrecision as GuardPrecision
    from lightning_guard.findings.errors import GuardError as GuardError
    from lightning_guard.findings.errors import GuardWarning as GuardWarning
    from lightning_guard.findings.finding import Finding as Finding
    from lightning_guard.findings.store import read_findings as read_findings
    from lightning_guard.gradient.check import GradientMeanCheck as GradientMeanCheck
    from lightning_guard.gradient.verify import verify_gradients as verify_gradients
    from lightning_guard.guard import Guard as Guard
    from lightning_guard.memory.tracker import MemoryTracker as MemoryTracker

_HOMES = {
    "AnomalyLocator": "anomaly.locator",
    "Finding": "findings.finding",
    "GradientMeanCheck": "gradient.check",
    "Guard": "guard",
    "GuardCLI": "cli",
    "GuardError": "findings.errors",
    "GuardPrecision": "clipping.plugin",
    "GuardWarning": "findings.errors",
    "MemoryTracker": "memory.tracker",
    "clip_grad_norm_": "clipping.functional",
    "clip_grad_value_": "clipping.functional",
    "read_findings": "findings.store",
    "replay": "anomaly.replay",
    "verify_gradients": "gradient.verify",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_undisturbed(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
