"""`GuardCLI` for models that import `pytorch_lightning`, which may not be installed."""

from pytorch_lightning.cli import LightningCLI

from lightning_guard.cli.guard_cli import WithGuard


class StandaloneGuardCLI(WithGuard, LightningCLI):  # type: ignore[misc]
    """Defined at import, because `ddp_spawn` pickles the CLI along with its parser."""
