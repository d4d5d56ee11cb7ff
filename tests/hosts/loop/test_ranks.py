"""Loops under DDP on gloo: torch's own, and Fabric's."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_guard import AnomalyLocator, Guard, GuardError, read_findings
from lightning_guard.registry import CHECKS
from tests.hosts.loop.adapter import HOSTS, fabric_of
from tests.hosts.loop.programs import (
    BATCH,
    LOG_LINE,
    causes,
    dataset,
    loader,
    network,
    quiet,
    regression,
    train,
    watching,
)
from tests.hosts.loop.ranks import on_two_ranks
from tests.support import alarms

pytestmark = quiet


def weights_of(model):
    return [each.tolist() for each in model.parameters()]


def accumulate_and_evaluate(rank, host, guard, bad_rows=()):
    bare, data = network(nn.BatchNorm1d(8)), dataset(12, bad_rows)
    optimizer, fabric = torch.optim.Adam(bare.parameters()), None
    if host == "fabric":
        fabric = fabric_of(2)
        model, optimizer = fabric.setup(bare, optimizer)
        batches = fabric.setup_dataloaders(DataLoader(data, BATCH))
    else:
        model = DistributedDataParallel(bare, gradient_as_bucket_view=True)
        batches = DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False))

    def evaluate_on_rank_zero(watch):
        if rank == 0:
            with torch.no_grad():
                for rows in watch.loader([data[:BATCH]], "validation"):
                    watch.evaluate(regression(bare.eval()), rows)
            bare.train()
        dist.barrier()

    with watching(guard, model, optimizer, fabric=fabric) as watch:
        evaluate_on_rank_zero(watch)
        for index, batch in enumerate(watch.loader(batches), 1):
            unsynced = fabric.no_backward_sync(model) if fabric else model.no_sync()
            with unsynced if index % 3 else nullcontext():
                (watch.step(regression(model), batch) / 3).backward()
            if index % 3 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            evaluate_on_rank_zero(watch)
    return weights_of(bare)


def watched_and_not(rank, host):
    guard = Guard(anomaly=AnomalyLocator(on_finding="rollback"))
    weights = [accumulate_and_evaluate(rank, host, each) for each in (guard, None)]
    return weights, guard.findings


@pytest.mark.parametrize("host", HOSTS)
def test_a_healthy_loop_that_evaluates_on_one_rank_is_bit_identical(host):
    for (watched, unwatched), findings in on_two_ranks(watched_and_not, host):
        assert watched == unwatched
        [finding] = findings
        assert finding.cause == "batch_coupled"
        assert "that the ranks apply the same gradient" in finding.summary.partition("Left out")[0]


def with_a_bad_row(rank, host, on_finding):
    guard = Guard(anomaly=AnomalyLocator(on_finding=on_finding), gradient=False)
    try:
        return accumulate_and_evaluate(rank, host, guard, [27])
    except GuardError as error:
        return error.finding.rank


@pytest.mark.parametrize(
    ("host", "on_finding"), [("plain", "skip"), ("fabric", "stop"), ("plain", "raise")]
)
def test_all_ranks_act_on_a_nan_of_one(host, on_finding):
    first, second = on_two_ranks(with_a_bad_row, host, on_finding)
    assert first == second  # which no NaN is
    assert (first == 1) is (on_finding == "raise")
    [finding] = alarms(read_findings(Path.cwd()))
    assert (finding.rank, finding.line) == (1, LOG_LINE)
    assert finding.evidence["dataset_indices"] == [27]


def without_a_sampler(rank):
    guard, model = Guard(memory=False), DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model.module, optimizer) as watch:
        train(watch, regression(model), optimizer, watch.loader(loader(8)))
    return causes(guard)


def test_ranks_that_read_the_same_rows_are_found_although_the_wrapper_is_not_handed_over():
    assert on_two_ranks(without_a_sampler) == [["duplicate_samples"]] * 2


def with_uneven_inputs(rank):
    guard, model = Guard(), DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch, model.join():
        train(watch, regression(model), optimizer, loader(2 + rank))
    return weights_of(model), [each.cause for each in guard.findings]


def test_a_loop_under_join_is_left_alone_and_says_so():
    first, second = on_two_ranks(with_uneven_inputs)
    assert first == second
    assert first[1] == ["not_checked"] * len(CHECKS)
