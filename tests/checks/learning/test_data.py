"""Validation data, the order of labels, and metrics."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lightning_guard.checks.learning.rules.validation_leak import validation_leak
from lightning_guard.observe.batches import splits
from tests.checks.learning.programs import (
    Model,
    Validated,
    fit,
    found,
    loader,
    next_token,
    points,
    quiet,
    recurrent,
    text,
)

pytestmark = quiet
LEAK, MISMATCH = ("validation_leak", "same_samples"), ("input_mismatch", "scale")
EPOCH = {"max_steps": -1, "max_epochs": 1}


def validation(*tensors, **options):
    return loader(*tensors, shuffle=False, **options)


def test_example_rows_come_from_both_sets_and_through_workers():
    x, y = points()
    train = loader(x, y, num_workers=2, persistent_workers=True)
    [finding] = fit(Validated(), train, validation(x[500:600], y[500:600]), **EPOCH)[0].findings
    assert finding.evidence["rows"] == [[0, 500], [1, 501], [2, 502]]
    assert finding.evidence["leaked_share"] == 1


def test_a_column_of_row_numbers_hides_nothing():
    x, y = points()
    model = Validated(lambda m, x, y, _: F.cross_entropy(m.net(x), y))
    data = loader(x, y, torch.arange(1024)), validation(x[500:], y[500:], torch.arange(524))
    assert found(model, *data, **EPOCH) == [LEAK]


def test_neither_do_ignored_labels_a_further_member_or_single_samples():
    x, y = points()
    y[1::5] = -100
    model = Validated(lambda m, x, y, *_: F.cross_entropy(m.net(x), y))
    val = validation(x[:200:5], y[:200:5], torch.rand(40), size=1)
    assert found(model, loader(x, y), val, **EPOCH) == [LEAK]


def test_padding_hides_nothing():
    rows = [row[: 12 + n % 9] for n, row in enumerate(text(length=20))]
    options = {"collate_fn": lambda rows: [pad_sequence(rows, True, 19)]}
    data = DataLoader(rows, 8, shuffle=True, **options), DataLoader(rows[:90], 30, **options)
    assert found(Validated(next_token, recurrent), *data, **EPOCH) == [LEAK]


@pytest.mark.parametrize("first", [0, 2048])
def test_a_dataset_beyond_the_bound_is_sampled(first, monkeypatch):
    monkeypatch.setattr(splits, "MOST_SAMPLES", 256)
    x, y = points(4096)
    data = loader(x[:2048], y[:2048]), validation(x[first:], y[first:])
    assert found(Validated(), *data, **EPOCH) == [LEAK] * (first == 0)


@pytest.mark.parametrize("values", [30, 3000, 30_000])
@pytest.mark.parametrize("share", [1.0, 0.05])
def test_chance_repeats_are_no_leak(values, share):
    for seed in range(20):
        generator = np.random.default_rng(seed)
        drawn = [generator.zipf(1.2, size) % values for size in (3000, 200)]
        training, held_out = (splits.SampleFingerprints(x, x, share, False) for x in drawn)
        assert validation_leak(splits.Splits(training, [held_out])) == []


def test_one_of_two_loaders_may_hold_training_samples():
    loaders = [validation(*points()), validation(*points(seed=1))]
    assert found(Validated(), None, loaders, **EPOCH) == []


def test_masks_may_pick_from_one_batch():
    def loss(model, x, y, is_training):
        chosen = is_training == model.training
        return F.cross_entropy(model.net(x)[chosen], y[chosen])

    data = *points(), torch.arange(1024) % 2 == 0
    assert found(Validated(loss), loader(*data), validation(*data), **EPOCH) == []


def test_a_hand_written_loss_may_cut_other_windows_from_the_same_series():
    def loss(model, series):
        window = series[:, :11] if model.training else series[:, 5:]
        return (model.net(window[:, :8]) - window[:, 8:]).abs().mean()

    data = loader(torch.randn(256, 16))
    check, coverage = fit(Validated(loss), data, data, **EPOCH)
    assert check.findings == []
    assert "were not compared" in coverage.remark


def test_the_same_features_with_another_item_are_another_sample():
    x, y = points(64)
    items = torch.randperm(1280)
    rows = torch.arange(1280) % 64
    model = Validated(lambda m, x, y, _: F.cross_entropy(m.net(x), y))
    train, val = (
        (x[rows[part]], y[rows[part]], items[part]) for part in (slice(1024), slice(1024, None))
    )
    assert found(model, loader(*train), validation(*val), **EPOCH) == []


class OnlyAccuracy(Model):
    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())


class ScalesItself(Model):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0] * 255), batch[1]))


def normalising(model, x, y):
    return F.cross_entropy(model.net(F.layer_norm(x, [8], eps=1e-12)), y)


@pytest.mark.parametrize(
    ("model", "is_found"),
    [
        (Validated, True),
        (OnlyAccuracy, True),
        (ScalesItself, False),
        (lambda: Validated(normalising), False),
    ],
)
def test_inputs_that_were_divided_once_more(model, is_found):
    x, y = points(256, seed=1)
    assert found(model(), None, validation(x / 255, y), max_steps=64) == [MISMATCH] * is_found


def test_a_few_outliers_are_no_other_scale():
    x, y = points(32, seed=1)
    x[::4] *= -30
    assert found(Validated(), None, validation(x, y), max_steps=64) == []


def sorted_by(key):
    x, y = points()
    order = key(x, y).argsort(stable=True)
    return x[order], y[order]


@pytest.mark.parametrize("size", [1, 32])
def test_sorted_labels(size):
    data = loader(
        *(each[:: 8 if size == 1 else 1] for each in sorted_by(lambda x, y: y)),
        size=size,
        shuffle=False,
    )
    assert found(Model(), data, **EPOCH) == [("ordered_labels", "not_shuffled")]


def test_another_sorted_column_is_no_fault():
    model = Model(lambda m, x, y, _: F.cross_entropy(m.net(x), y))
    assert found(model, validation(*points(), torch.arange(1024) // 400), **EPOCH) == []


def test_a_dominant_class_is_no_fault():
    x = points()[0]
    assert found(Model(), validation(x, (x[:, 0] > 2.2).long()), **EPOCH) == []


class Measured(Model):
    """Hands its metric to `on_step` in every step, and to `on_end` after a validation."""

    def __init__(self, on_step, on_end=lambda metric: None, shared=False):
        super().__init__()
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_accuracy = self.train_accuracy if shared else self.train_accuracy.clone()
        self.on_step, self.on_end = on_step, on_end

    def training_step(self, batch, batch_idx):
        self.on_step(self, self.train_accuracy, self.net(batch[0]), batch[1])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.on_step(self, self.val_accuracy, self.net(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.on_end(self.val_accuracy)


def logs_the_object(model, metric, *args):
    metric.update(*args)
    model.log(f"accuracy/{model.training}", metric, on_step=False, on_epoch=True)


def logs_the_batch(model, metric, *args):
    model.log(f"accuracy/{model.training}", metric(*args))


def resets_first(model, metric, *args):
    if model.training and model.trainer.fit_loop.epoch_loop.batch_idx == 0:
        metric.reset()
    if model.training:
        metric.update(*args)
        metric.compute()


METRICS = {
    "shared object": (lambda: Measured(logs_the_object, shared=True), "shared"),
    "computed": (lambda: Measured(logs_the_batch, lambda metric: metric.compute()), "never_reset"),
    "computed and reset": (
        lambda: Measured(logs_the_batch, lambda m: (m.compute(), m.reset())),
        None,
    ),
    "batch values": (lambda: Measured(logs_the_batch), None),
    "shared batch values": (lambda: Measured(logs_the_batch, shared=True), None),
    "reset in the first step": (lambda: Measured(resets_first), None),
}


@pytest.mark.parametrize("name", METRICS)
def test_metrics(name):
    model, reason = METRICS[name]
    data = loader(*points(128)), validation(*points(64, seed=1))
    options = {"val_check_interval": 2, "max_steps": 12}
    assert found(model(), *data, **options) == [("stale_metric", reason)] * bool(reason)
