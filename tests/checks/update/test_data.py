import math
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_guard import Guard
from tests.checks.update.programs import (
    Model,
    assert_passes,
    fit,
    kind_of,
    make_loader,
    only_finding,
    plain_loss,
    quiet,
)

pytestmark = [quiet, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
ROWS = list(make_loader(128).dataset)
NOISE = np.random.RandomState(0)


class Stream(IterableDataset):
    def __init__(self, rows_for):
        self.rows_for = rows_for

    def __iter__(self):
        return iter(self.rows_for(get_worker_info().id))


class Augmented(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index][0] + self.draw(), ROWS[index][1]


def loaded(dataset, workers=2, **options):
    return {"loader": DataLoader(dataset, 8, num_workers=workers, **options), "max_epochs": 1}


@pytest.mark.parametrize(
    ("rows_for", "workers", "reason", "wasted", "repeating"),
    [
        (lambda worker: ROWS, 3, "same_batches", 2 / 3, [0, 1, 2]),
        (lambda worker: ROWS[worker % 2 :: 2], 3, "same_batches", 1 / 3, [0, 2]),
        (lambda worker: random.sample(ROWS, len(ROWS)), 2, "same_samples", 1 / 2, [0, 1]),
        (lambda worker: [(x + random.random(), y) for x, y in ROWS], 2, "same_member", 0.5, [0, 1]),
    ],
)
def test_a_stream_that_workers_repeat(rows_for, workers, reason, wasted, repeating):
    finding = only_finding(Model(), **loaded(Stream(rows_for), workers))
    assert kind_of(finding) == ("duplicate_samples", reason)
    assert finding.evidence["wasted_share"] == pytest.approx(wasted)
    assert [source["worker"] for source in finding.evidence["repeating"][0]] == repeating


def test_one_of_several_loaders():
    class Paired(Model):
        def training_step(self, batch, batch_idx):
            return plain_loss(self, *batch["own"]) + plain_loss(self, *batch["stream"])

    loaders = {"own": make_loader(), "stream": loaded(Stream(lambda worker: ROWS))["loader"]}
    assert only_finding(Paired(), loader=loaders, max_epochs=1).cause == "duplicate_samples"


@pytest.mark.parametrize(
    ("draw", "options", "generator"),
    [
        (lambda: NOISE.normal(), {}, "NOISE"),
        (np.random.random, {"worker_init_fn": lambda worker: np.random.seed(1)}, "np.random"),
    ],
)
def test_noise_that_no_batch_shows(draw, options, generator):
    fit(Model(), guard := Guard(), **loaded(Augmented(draw), **options))
    assert [f.evidence["generator"] for f in guard.findings if f.check == "update"] == [generator]


def test_workers_whose_series_share_a_calendar():
    def series(worker):
        return [(torch.randn(6), 0, math.sin(hour / 9)) for hour in range(128)]

    def make():
        return Model(lambda model, x, y, time: plain_loss(model, x, y))

    assert_passes(make, lambda: loaded(Stream(series)))


def shuffled_alike(worker):
    return random.Random(0).sample(ROWS, len(ROWS))[worker::2]


@pytest.mark.parametrize(
    "dataset",
    [
        Stream(lambda worker: islice(ROWS, worker, None, 2)),
        Stream(shuffled_alike),
        Stream(lambda worker: random.choices(ROWS[:40], k=200)),
        Stream(lambda worker: [ROWS[0]] * 64),
        Stream(lambda worker: [(torch.randn(6), n % 3) for n in range(128)]),
        Augmented(np.random.random),
    ],
    ids=["split", "shuffled alike", "with replacement", "one row", "labels in turn", "seeded"],
)
def test_workers_that_do_not_repeat_each_other(dataset):
    assert_passes(Model, lambda: loaded(dataset))
