"""Finds the cause of NaNs, wrong gradients and growing RAM in PyTorch Lightning runs.

The names here are the public interface; nothing below this module is. They load on first use,
because TensorBoard imports this package for its tab and must not load torch.
"""

from typing import TYPE_CHECKING, Any

from lightning_guard.hosts.imports import import_undisturbed
from lightning_guard.registry import CHECKS

if TYPE_CHECKING:
    from lightning_guard.cli.guard_cli import GuardCLI as GuardCLI
    from lightning_guard.findings.errors import GuardError as GuardError
    from lightning_guard.findings.errors import GuardWarning as GuardWarning
    from lightning_guard.findings.finding import Finding as Finding
    from lightning_guard.findings.store import read_findings as read_findings
    from lightning_guard.hosts.precision.plugin import GuardPrecision as GuardPrecision
    from lightning_guard.hosts.replay import replay as replay
    from lightning_guard.hosts.trainer.accumulation import ExactAccumulation as ExactAccumulation
    from lightning_guard.hosts.trainer.callbacks import AnomalyLocator as AnomalyLocator
    from lightning_guard.hosts.trainer.callbacks import GradientMeanCheck as GradientMeanCheck
    from lightning_guard.hosts.trainer.callbacks import LearningCheck as LearningCheck
    from lightning_guard.hosts.trainer.callbacks import MemoryTracker as MemoryTracker
    from lightning_guard.hosts.trainer.callbacks import ProgressCheck as ProgressCheck
    from lightning_guard.hosts.trainer.callbacks import UpdateCheck as UpdateCheck
    from lightning_guard.hosts.trainer.guard import Guard as Guard
    from lightning_guard.hosts.verify import verify_gradients as verify_gradients
    from lightning_guard.remedies.clipping.functional import clip_grad_norm_ as clip_grad_norm_
    from lightning_guard.remedies.clipping.functional import clip_grad_value_ as clip_grad_value_

_HOMES = {
    **{entry.callback: "hosts.trainer.callbacks" for entry in CHECKS.values()},
    "ExactAccumulation": "hosts.trainer.accumulation",
    "Finding": "findings.finding",
    "Guard": "hosts.trainer.guard",
    "GuardCLI": "cli.guard_cli",
    "GuardError": "findings.errors",
    "GuardPrecision": "hosts.precision.plugin",
    "GuardWarning": "findings.errors",
    "clip_grad_norm_": "remedies.clipping.functional",
    "clip_grad_value_": "remedies.clipping.functional",
    "read_findings": "findings.store",
    "replay": "hosts.replay",
    "verify_gradients": "hosts.verify",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_undisturbed(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
