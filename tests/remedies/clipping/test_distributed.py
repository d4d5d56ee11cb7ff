"""Two real ranks on gloo."""

import os

import pytest
import torch
import torch.multiprocessing as mp
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_guard import GuardPrecision
from tests.remedies.clipping.models import Attach, Model, Recorder, fit, loader, weights
from tests.remedies.clipping.test_plugin import algorithms, clipping
from tests.support import needs_fsdp2_on_cpu, quiet_trainer


class Ordered:
    """Deal out the samples in order, where Lightning's sampler would shuffle them."""

    def train_dataloader(self):
        dataset = loader().dataset
        return DataLoader(dataset, 4, sampler=range(self.global_rank, len(dataset), 2))

    def on_fit_end(self):
        state = {k: getattr(v, "full_tensor", v.clone)() for k, v in self.state_dict().items()}
        torch.save((state, self.logger.steps), f"rank{self.global_rank}.pt")


class Replicated(Ordered, Model):
    pass


class Sharded(Ordered, Model):
    def configure_model(self):
        for layer in (self.first, self.second, self.head):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def on_two_ranks(*callbacks, **options):
    defaults = {"devices": 2, "use_distributed_sampler": False, "log_every_n_steps": 1}
    return quiet_trainer(*callbacks, logger=Recorder(), **defaults, **options)


def compare_with_one_process(options):
    """Check both ranks' weights; return what rank zero logged, and what one process logs."""
    log = Recorder()
    fit(Model(sparse=False), Attach(), logger=log, log_every_n_steps=1, **options)
    expected = weights(fit(Model(sparse=False), **options))
    (first, steps), (second, no_steps) = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert_close(first, expected)
    assert_close(second, expected)
    assert not no_steps
    return steps[0], log.steps[0]


@pytest.mark.parametrize(
    ("strategy", "algorithm", "attached"),
    [("ddp_spawn", "value", False), ("ddp_fork", "norm", False), ("ddp_fork", "value", True)],
)
def test_ddp_with_sparse_gradients(strategy, algorithm, attached):
    callbacks, plugins = ([Attach()], []) if attached else ([], [GuardPrecision()])
    options = clipping(algorithm) | {"accumulate_grad_batches": 2}
    on_two_ranks(*callbacks, plugins=plugins, strategy=strategy, **options).fit(Replicated())
    logged, expected = compare_with_one_process(options)
    for tag in ("norm_before", "norm_after"):
        assert logged[tag] == pytest.approx(expected[tag], rel=1e-5)


def sharded_rank(rank, port, algorithm, attached):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    callbacks, plugins = ([Attach()], []) if attached else ([], [GuardPrecision()])
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    plugins.append(LightningEnvironment())
    trainer = on_two_ranks(*callbacks, plugins=plugins, strategy=strategy, **clipping(algorithm))
    trainer.fit(Sharded(sparse=False))


@needs_fsdp2_on_cpu
@algorithms
def test_fsdp2(algorithm):
    arguments = (find_free_network_port(), algorithm, algorithm == "norm")
    mp.start_processes(sharded_rank, arguments, nprocs=2, start_method="fork")
    logged, expected = compare_with_one_process(clipping(algorithm))
    if "norm_before" in logged:  # clipping has worked it out, if torch is recent enough
        assert algorithm == "norm"
        assert logged == pytest.approx(expected, rel=1e-5)
        return
    # Rank zero has the whole head and the first half of each table: all rows that are used.
    assert logged.keys() == {f"shard_{tag}" for tag in expected}
    assert logged["shard_norm_before"] == pytest.approx(expected["norm_before"], rel=1e-5)
