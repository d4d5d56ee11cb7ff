"""What a Lightning strategy does to parameters and gradients."""

from functools import cache

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_guard.hosts.trainer.namespaces import lightning_classes

_OPAQUE = {"FSDPStrategy": "FSDP1", "DeepSpeedStrategy": "DeepSpeed", "XLAStrategy": "XLA"}
_OPAQUE |= {"XLAFSDPStrategy": "XLA", "SingleDeviceXLAStrategy": "XLA"}


def opaque_engine(trainer: Trainer) -> str | None:
    """Name the engine, if the strategy keeps gradients to itself and a step cannot be rerun."""
    return _engine_of(type(trainer.strategy))


@cache
def _engine_of(strategy: type) -> str | None:
    return next(
        (_OPAQUE[cls.__name__] for cls in strategy.__mro__ if cls.__name__ in _OPAQUE), None
    )


def is_sharded(trainer: Trainer) -> bool:
    """Say whether a forward pass may gather parameters, so that no rank can run it alone."""
    return isinstance(trainer.strategy, lightning_classes("strategies.ModelParallelStrategy"))


def is_replicated(trainer: Trainer) -> bool:
    """Say whether DDP's reducer has hooks on the parameters."""
    return isinstance(trainer.strategy.model, DistributedDataParallel)
