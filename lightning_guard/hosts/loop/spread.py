"""How a loop's model is spread over the ranks."""

import uuid
from collections import Counter
from itertools import count
from typing import NamedTuple

import torch.distributed as dist

from lightning_guard.compat.tensors import local_part
from lightning_guard.engine.host import Parallelism
from lightning_guard.engine.ranks import Ranks
from lightning_guard.findings.run_status import this_machine
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.trainer.strategies import opaque_engine_of

_RUNS = count()
"""All ranks enter their blocks in the same order."""


class Place(NamedTuple):
    """Where this process stands in a run."""

    run_id: str
    rank: int
    world_size: int
    local_rank: int
    ranks_per_machine: int


def meet() -> Place:
    """Agree on the run's id, and count the ranks of each machine. All ranks must call this."""
    if not (dist.is_available() and dist.is_initialized()):
        return _places([this_machine()])[0]
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), f"loop/{next(_RUNS)}")
    return ranks.consult(this_machine(), _places)


def parallelism_of(parts: Parts, place: Place) -> Parallelism:
    """Describe a loop. A parameter counts as replicated only if DDP averages it over all ranks."""
    named = dict(parts.module.named_parameters())
    averaged = {
        parameter
        for wrapper in parts.replicas
        if wrapper.process_group.size() == place.world_size
        for name, parameter in wrapper.module.named_parameters()
        if name not in wrapper.parameters_to_ignore
    }
    unaveraged = {name for name, parameter in named.items() if parameter not in averaged}
    is_replicated = len(unaveraged) < len(named)
    is_fsdp1 = parts.has_module("FullyShardedDataParallel")
    sampling = getattr(parts.strategy, "distributed_sampler_kwargs", None) or {}
    return Parallelism(
        is_replicated=is_replicated,
        is_sharded=any(local_part(each) is not each for each in named.values()),
        opaque_engine="FSDP1" if is_fsdp1 else opaque_engine_of(parts.strategy),
        unaveraged=unaveraged,
        may_drift=any(hasattr(each, "averager") for each in parts.optimizers),
        # Without DDP or Fabric to tell, the ranks may well be meant to get the same batch.
        data_rank=sampling.get("rank", place.rank if is_replicated else 0),
    )


def _places(machines: list[str]) -> list[Place]:
    run_id, sizes, seen = uuid.uuid4().hex[:12], Counter(machines), Counter[str]()
    places = []
    for rank, machine in enumerate(machines):
        places.append(Place(run_id, rank, len(machines), seen[machine], sizes[machine]))
        seen[machine] += 1
    return places
