"""What a Lightning strategy does to parameters and gradients."""

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_guard.runtime.namespaces import lightning_classes

_OPAQUE = {"FSDPStrategy": "FSDP1", "DeepSpeedStrategy": "DeepSpeed", "XLAStrategy": "XLA"}
_OPAQUE |= {"XLAFSDPStrategy": "XLA", "SingleDeviceXLAStrategy": "XLA"}


def opaque_engine(trainer: Trainer) -> str | None:
    """Name the engine, if the strategy keeps gradients to itself and a step cannot be rerun."""
    names = (cls.__name__ for cls in type(trainer.strategy).__mro__)
    return next((_OPAQUE[name] for name in names if name in _OPAQUE), None)


def is_sharded(trainer: Trainer) -> bool:
    """Say whether a forward pass may gather parameters, so that no rank can run it alone."""
    return isinstance(trainer.strategy, lightning_classes("strategies.ModelParallelStrategy"))


def is_replicated(trainer: Trainer) -> bool:
    """Say whether DDP's reducer has hooks on the parameters."""
    return isinstance(trainer.strategy.model, DistributedDataParallel)
