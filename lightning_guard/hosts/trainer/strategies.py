"""What a Lightning strategy does to parameters and gradients."""

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_guard.engine.host import Parallelism
from lightning_guard.hosts.trainer.private import averages_weights

_OPAQUE = {"FSDPStrategy": "FSDP1", "DeepSpeedStrategy": "DeepSpeed", "XLAStrategy": "XLA"}
_OPAQUE |= {"XLAFSDPStrategy": "XLA", "SingleDeviceXLAStrategy": "XLA"}


def parallelism_of(trainer: Trainer) -> Parallelism:
    strategy = trainer.strategy
    names = [kind.__name__ for kind in type(strategy).__mro__]
    sampling = (trainer.world_size > 1 and trainer.distributed_sampler_kwargs) or {}
    return Parallelism(
        is_replicated=isinstance(strategy.model, DistributedDataParallel),
        is_sharded="ModelParallelStrategy" in names,
        opaque_engine=opaque_engine_of(strategy),
        unaveraged=getattr(strategy.model, "parameters_to_ignore", ()),
        may_drift=averages_weights(trainer),
        data_rank=sampling.get("rank", trainer.global_rank),
    )


def opaque_engine_of(strategy: object) -> str | None:
    """Fabric's strategies have the same names as the Trainer's."""
    return next(filter(None, (_OPAQUE.get(kind.__name__) for kind in type(strategy).__mro__)), None)
