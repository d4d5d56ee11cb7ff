"""The tab's curve shows growth in the process that causes it."""

import ctypes
import sys

import numpy as np
import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_guard.checks.memory.growth.curve import MOST_POINTS, ChartPoint, MemoryChart
from lightning_guard.checks.memory.sample.forks import Forks
from lightning_guard.compat.os_counters import Pages
from tests.checks.memory.programs import MB, Model, fit, keep, libc, loader, tab_records, unhurried

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")


def curves(*args, **options):
    """Return the findings, and each curve from the first training step on."""
    logger = TensorBoardLogger(".")
    findings = fit(*args, logger=logger, **options)
    record = tab_records(logger)[-1]
    start = record["steps"].index(1)
    series = record["processes"] | {"allocated": record["allocated"]}
    return findings, {name: sizes[start:] for name, sizes in series.items()}


def growth(sizes):
    return (sizes[-1] - sizes[0]) / MB


def test_thinning_keeps_the_peak():
    chart = MemoryChart()
    for n in range(5000):
        chart.add(ChartPoint(n, n, "train", 999 if n == 1001 else n % 7, None, None))
    sizes = chart.record()["processes"]["main"]
    assert max(sizes) == 999
    assert len(sizes) <= MOST_POINTS


def leak_into_inherited_heap(workers):
    libc.free.argtypes = [ctypes.c_void_p]
    buffers = [libc.malloc(60_000) for _ in range(1200)]
    for index, buffer in enumerate(buffers):
        ctypes.memset(buffer, 1, 60_000)
        if index % 100 != 99:  # the rest keep malloc from returning the holes
            libc.free(buffer)
    model = Model(lambda self: self.kept.extend(b"x" * (50_000 + n) for n in range(20)))
    return curves(model, loader(workers=workers))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_leak_into_pages_that_workers_share_is_the_main_processs(isolate, workers):
    (finding,), sizes = isolate(unhurried, leak_into_inherited_heap, workers)
    assert finding.evidence["process"] == "main"
    assert growth(sizes["allocated"]) == pytest.approx(40, abs=6)
    assert growth(sizes["main"]) > 30
    assert growth(sizes["workers"]) < 12 * workers
    assert sum(row["main_+MB"] for row in finding.evidence["table"]) > 30


def overwritten_after_the_fork(writer):
    table, rows = np.ones((40, 2 * MB), np.uint8), iter(range(40))

    def overwrite(*args):
        table[next(rows)] = 2

    if writer == "main":
        return curves(Model(overwrite), loader(workers=1))[1]
    return curves(Model(), loader(10, overwrite, workers=1))[1]


@pytest.mark.parametrize(("writer", "other"), [("main", "workers"), ("workers", "main")])
def test_a_copied_page_counts_for_the_process_that_wrote_to_it(isolate, writer, other):
    sizes = isolate(unhurried, overwritten_after_the_fork, writer)
    assert growth(sizes[writer]) > 50
    assert growth(sizes[other]) < 25


@pytest.mark.parametrize(("extra_faults", "own"), [(0, 13), (24, 34)], ids=["main", "worker"])
def test_a_workers_usual_faults_are_no_evidence_that_it_wrote(extra_faults, own):
    """A worker faults in 1 MB for each batch. After 30 more, 24 MB are no longer shared."""
    forks, resident = Forks(), 300 * MB
    forks.add([1], resident)
    for private, faulted, steps in ((10, 10, 1), (10, 40, 31), (34, 70 + extra_faults, 61)):
        pages = Pages(private * MB, touched=100 * MB)
        booked = forks.own_part([1], pages, resident, faulted * MB, steps)
    assert (booked, forks.left_behind) == (own * MB, (34 - own) * MB)


def test_a_fork_that_has_not_been_walked_is_taken_to_be_like_the_others():
    forks = Forks()
    forks.add([1], 300 * MB)
    forks.add([2], 300 * MB)
    assert forks.guess_inherited(2, 320 * MB, faulted=60 * MB) is None
    forks.own_part([1], Pages(35 * MB), 320 * MB, faulted=60 * MB, steps=20)  # it has copied 15 MB
    assert forks.guess_inherited(2, 320 * MB, faulted=60 * MB) == 285 * MB
    assert forks.guess_inherited(2, 320 * MB, faulted=25 * MB) == 295 * MB


def two_ranks():
    logger = TensorBoardLogger(".", version=0)
    fit(Model(keep), loader(20), logger=logger, strategy="ddp_fork", devices=2, max_epochs=2)
    return tab_records(logger)[-1]


def test_a_second_rank_is_there_from_the_start(isolate):
    record = isolate(two_ranks)
    main = record["processes"]["main"]
    assert record["ranks"] == 2
    assert max(np.diff(main)) < 0.1 * main[0]
    assert growth(main) > 32  # 20 MB on each
