"""What the ranks exchange: the right answers, in messages that do not grow with their number."""

import json
import math
import operator
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import pytest
import torch
import torch._dynamo  # or each forked rank imports it
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, Guard, read_findings
from lightning_guard.checks.memory.limits.forecast import (
    RankReport,
    neighbours,
    reports_for_each_rank,
)
from lightning_guard.engine import exchange, signals
from lightning_guard.engine.ranks import OtherRankFailed, Ranks
from tests.support import quiet_trainer


class Metered:
    """A store that counts the bytes of the values that one rank sends and reads."""

    def __init__(self, store, traffic):
        self.store, self.traffic = store, traffic

    def set(self, key, value):
        self.traffic["sent"] += len(value)
        self.store.set(key, value)

    def get(self, key):
        value = self.store.get(key)
        self.traffic["read"] += len(value)
        return value

    def __getattr__(self, name):
        assert name in ("timeout", "add", "check", "compare_set", "delete_key"), (
            "it would go uncounted"
        )
        return getattr(self.store, name)


@pytest.fixture
def on_threads(monkeypatch):
    """Call a function with each rank's `Ranks`, which share a real store. Return the results."""
    monkeypatch.setattr(dist, "is_initialized", lambda: True)

    def run(world_size, function):
        run.store, run.traffic = dist.HashStore(), [Counter() for _ in range(world_size)]

        def main(rank):
            ranks = Ranks(rank, world_size)
            ranks._exchange._store = Metered(run.store, run.traffic[rank])
            return function(ranks)

        with ThreadPoolExecutor(world_size) as pool:
            return list(pool.map(main, range(world_size)))

    return run


@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 12])
def test_all_ranks_get_the_answer_and_the_store_is_left_empty(on_threads, size):
    def ask(ranks):
        rank, last = ranks.rank, size - 1
        time.sleep(random.Random(rank).random() / 100)
        assert ranks.gather(rank) == list(range(size))
        assert ranks.mean(rank) == last / 2
        assert (ranks.first(rank), ranks.first(rank or None)) == (0, None)
        assert (ranks.any(rank == last), ranks.any(False)) == (True, False)
        assert ranks.first_given(rank if rank >= size // 2 else None) == size // 2
        assert (ranks.are_equal(None), ranks.are_equal(rank == last)) == (True, size == 1)
        assert (ranks.meet(None), ranks.meet(rank == last)) == (True, size == 1)
        assert ranks.consult(rank, lambda values: values[::-1]) == last - rank

    on_threads(size, ask)
    assert on_threads.store.num_keys() == 0


@pytest.mark.parametrize("size", [8, 64])
def test_a_rank_sends_one_message_and_reads_three_at_most(on_threads, size):
    on_threads(size, lambda ranks: ranks.reduce(bytes(100_000), max))
    assert {traffic["sent"] // 100_000 for traffic in on_threads.traffic} == {1}
    assert max(traffic["read"] // 100_000 for traffic in on_threads.traffic) == 3


@pytest.mark.parametrize("failing", range(5))
@pytest.mark.parametrize(
    "ask",
    [
        lambda ranks: ranks.first(1),
        lambda ranks: ranks.meet(1),
        lambda ranks: ranks.consult(1, list),
    ],
)
def test_all_ranks_hear_of_a_failure_in_the_same_round(on_threads, failing, ask):
    def run(ranks):
        assert ask(ranks) == 1
        if ranks.rank == failing:
            return ranks.fail("it broke")
        with pytest.raises(OtherRankFailed, match=f"on rank {failing}, it broke"):
            ask(ranks)
        return "heard"

    assert on_threads(5, run).count("heard") == 4


@pytest.mark.parametrize("signalled", range(5))
def test_any_rank_can_call_a_meeting_off_before_the_others_have_come(on_threads, signalled):
    def run(ranks):
        if ranks.rank == signalled:
            signals._hold.pending[signal.SIGTERM] = -math.inf  # on this thread alone
        elif ranks.rank % 2:
            time.sleep(0.05)
        with signals.blocked():
            has_met = ranks.meet("here")
            signals._hold.pending.clear()
        return has_met, ranks.meet("here"), ranks.mean(ranks.rank)

    assert on_threads(5, run) == [(False, True, 2)] * 5


def test_values_that_do_not_combine_raise_on_every_rank(on_threads):
    def run(ranks):
        with pytest.raises(TypeError):
            ranks.reduce("text" if ranks.rank == 3 else 1, operator.add)
        with pytest.raises(ZeroDivisionError):
            ranks.consult(0, lambda values: [1 / each for each in values])
        return ranks.mean(1)

    assert on_threads(7, run) == [1] * 7


@pytest.mark.parametrize("undecided", [None, 0, 9, 511])
def test_a_rank_hears_the_memory_readings_of_its_own_machine_only(undecided):
    shares = [
        RankReport(f"node {n // 8}", rate=n, patience=600 - n, has_judged=n != undecided)
        for n in range(512)
    ]
    for rank, (heard, own) in enumerate(reports_for_each_rank(shares)):
        assert (len(heard), heard[own]) == (9, shares[rank])
        assert neighbours(heard, own) == neighbours(shares, rank)
        assert min(share.patience for share in heard) == 600 - 511
        others = heard[:own] + heard[own + 1 :]
        assert all(share.has_judged for share in others) == (undecided in (None, rank))


class Tagger(L.LightningModule):
    """Its loss is a mean over as many targets as the batch has."""

    def __init__(self, communicates=False, drifting=None):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(6, 6) for _ in range(10)))
        self.communicates, self.drifting = communicates, drifting

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())
        if self.communicates:
            dist.all_reduce(loss.detach().clone())
        return loss

    def on_after_backward(self):
        if self.global_rank == self.drifting:
            self.net[9].bias.grad.mul_(1.01)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_on_gloo(size, module, callback, ignored=lambda rank: 0):
    """Return the findings, and each rank's traffic."""
    folder = Path(f"on_{size}").resolve()
    folder.mkdir()

    def main(rank):
        os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
        traffic, own_store = Counter(), exchange.own_store
        exchange.own_store = lambda prefix: Metered(own_store(prefix), traffic)
        torch.manual_seed(rank)
        targets = torch.randint(6, (24, 4))
        targets[:, : ignored(rank)] = -100
        loader = DataLoader(TensorDataset(torch.randn(24, 4, 6), targets), 2)
        options = {"strategy": "ddp", "use_distributed_sampler": False, "default_root_dir": folder}
        quiet_trainer(callback, devices=size, **options).fit(module, loader)
        (folder / f"{rank}.json").write_text(json.dumps(traffic))
        dist.barrier()

    torch.multiprocessing.start_processes(main, nprocs=size, start_method="fork")
    traffic = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return read_findings(folder), traffic


@pytest.mark.parametrize("communicates", [False, True])
def test_four_real_ranks_exchange_no_more_than_two(communicates, monkeypatch):
    """Of two ranks, the first reads one value and the answer. Of more, two and the answer."""
    monkeypatch.delattr(Ranks, "gather")
    most = {}
    for size in (2, 4):
        findings, traffic = fit_on_gloo(size, Tagger(communicates), Guard())
        assert [finding.cause for finding in findings] == ["verified"]
        most[size] = {way: max(each[way] for each in traffic) for way in ("sent", "read")}
    print(most)
    assert most[2]["sent"] > 50_000
    assert most[4]["sent"] < 1.1 * most[2]["sent"]
    assert most[4]["read"] < 1.1 * 3 / 2 * most[2]["read"]


def test_the_last_of_four_real_ranks_has_other_counts_and_another_gradient():
    module, check = Tagger(drifting=3), GradientMeanCheck(on_finding="warn")
    findings, _ = fit_on_gloo(4, module, check, ignored=lambda rank: 3 * (rank == 3))
    uneven, differing = findings
    assert (uneven.cause, uneven.severity) == ("uneven_weighting", "warning")
    assert uneven.evidence["facts"]["Counts"].startswith("8, 8, 8, 2 in the batches")
    assert (differing.cause, differing.rank) == ("rank_mismatch", 3)
    assert differing.evidence["facts"]["Differs"].startswith("net.9.bias, by up to")
