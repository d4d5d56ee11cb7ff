"""Limits that are written in the user's code, and code that only resembles one."""

import heapq

import pytest
import torch
from lightning.pytorch.utilities import AttributeDict

from lightning_guard.checks.memory.holders.census import Tier, take_census
from lightning_guard.checks.memory.holders.emptying import emptied_between_epochs

LIMIT = 80


def block():
    return torch.zeros(10_000)


def pops(self):
    if len(self.kept) > 80:
        self.kept.pop(0)


def evicts_in_a_loop(self):
    while self.kept and len(self.kept) >= LIMIT:
        del self.kept[0]


def fills_a_pool(self):
    if self.count < self.hparams.window:
        self.kept.append(block())


def keeps_a_heap(self):
    if 2 * self.hparams["window"] - 80 <= len(self.kept):
        heapq.heappop(self.kept)


def keeps_the_tail(self):
    self.kept = [*self.kept, block()][-self.hparams.window :]


def deletes_the_tail(self):
    del self.kept[LIMIT:]


def only_reads(self):
    if len(self.kept) > 80:
        self.recent = self.kept[-80:]


def counts_something_else(self):
    if self.epoch < 80:
        self.kept.append(block())


def starts_from_a_slice(self):
    self.kept = self.source[:80]


def pops_fewer_than_it_adds(self):
    if len(self.kept) > 5:
        self.kept.pop()


def doubles_when_long(self):
    if len(self.kept) > 80:
        self.kept = self.kept + self.kept


def copies_when_long(self):
    if len(self.kept) > 80:
        self.kept = self.kept[:]


def adds_either_way(self):
    if len(self.kept) < 80:
        self.kept.append(block())
    else:
        self.kept.append(None)


def pops_on_another_condition(self):
    if len(self.kept) > 80 and self.epoch < 0:
        self.kept.pop(0)


def adds_on_another_condition(self):
    if len(self.kept) < 80 or self.epoch > 0:
        self.kept.append(block())


def drops_the_oldest(self):
    if len(self.kept) > 80:
        self.kept = self.kept[1:]


def holding_of(method, **attributes):
    owner = type("Owner", (), {"step": method})()
    vars(owner).update(kept=[block() for _ in range(20)], count=20, epoch=3)
    vars(owner).update(_hparams=AttributeDict(window=80), **attributes)
    return take_census([("owner", owner, Tier.DATA)])["owner.kept"]


@pytest.mark.parametrize(
    "method",
    [
        pops,
        evicts_in_a_loop,
        fills_a_pool,
        keeps_a_heap,
        keeps_the_tail,
        deletes_the_tail,
        drops_the_oldest,
    ],
)
def test_a_cap_by_hand_is_read(method):
    assert holding_of(method).filled == 0.25


@pytest.mark.parametrize(
    "method",
    [
        only_reads,
        counts_something_else,
        starts_from_a_slice,
        pops_fewer_than_it_adds,
        doubles_when_long,
        copies_when_long,
        adds_either_way,
        pops_on_another_condition,
        adds_on_another_condition,
    ],
)
def test_a_look_alike_is_no_cap(method):
    assert holding_of(method).filled is None


def test_only_a_new_value_or_clearing_counts_as_emptying():
    class Owner:
        def on_train_epoch_end(self):
            self.cleared.clear()
            self.rebound = []
            self.first, self.second = [], {}
            self.made = torch.empty(0)
            self.by_phase["train"] = []
            del self.cut[:]

            self.bank = self.bank + [1]  # noqa: RUF005
            self.summed += [1]
            old = self.aliased
            self.aliased = [*old, 1]
            self.other, self.paired = [], [*self.paired, 1]
            self.history[self.epoch] = block()
            self.queue.pop()
            del self.ring[0]

    emptied = emptied_between_epochs([Owner()]) - {"other"}
    assert emptied == {"cleared", "rebound", "first", "second", "made", "by_phase", "cut"}


def test_a_tensor_is_capped_by_its_rows():
    assert holding_of(keeps_the_tail, kept=torch.zeros(20, 10_000)).filled == 0.25


def test_a_generators_shuffle_buffer():
    def shuffled(size):
        waiting = [block() for _ in range(20)]
        while True:
            yield
            if len(waiting) < size:
                waiting.append(block())

    next(stream := shuffled(80))
    assert take_census([("stream", stream, Tier.DATA)])["stream.waiting"].filled == 0.25


def test_a_declared_size_bounds_only_the_container_that_is_used_with_it():
    def heeds(self):
        self.kept.insert(self.count % self.queue_size, block())

    assert holding_of(heeds, queue_size=500).capacity == 500
    assert holding_of(only_reads, queue_size=500).capacity is None
