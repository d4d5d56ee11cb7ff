"""`GuardCLI` and the `lightning-guard` command.

`GuardCLI` loads on first use, so that `lightning-guard report` answers without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_guard.cli.guard_cli import GuardCLI

__all__ = ["GuardCLI"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.guard_cli"), name)
