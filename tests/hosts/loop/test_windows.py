"""The faults of a loop's own arithmetic and order, beside the healthy loops that resemble them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_guard import Guard
from tests.hosts.loop.programs import causes, loader, network, quiet, regression, train

pytestmark = quiet
WINDOW = 3


def gradient_findings(loss_of, weight_of, batches=None):
    guard, model = Guard(anomaly=False, update=False, memory=False), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with guard.watch(model, optimizer) as watch:
        for index, batch in enumerate(batches or loader(3 * WINDOW), 1):
            (watch.step(loss_of(model), batch) * weight_of(batch)).backward()
            if index % WINDOW == 0:
                optimizer.step()
                optimizer.zero_grad()
    return guard.findings


def divided(model):
    return lambda batch: regression(model)(batch) / WINDOW


def summed(model):
    return lambda batch: F.mse_loss(model(batch[0]), batch[1], reduction="sum")


@pytest.mark.parametrize(
    ("loss_of", "weight", "cause", "words"),
    [
        (regression, 1, "wrong_scale", "3 times their mean"),
        (regression, 1 / WINDOW, "verified", "Also tested: the gradient of a real update"),
        (divided, 1, "verified", "Also tested: the gradient of a real update"),
        (regression, 0.4, "verified", "Left out: the gradient of a real update"),
        (summed, 1 / WINDOW, "sum_reduction", "a sum over the batch"),
        (summed, 1 / 12, "not_checked", "a factor that may correct"),
    ],
)
def test_a_factor_outside_the_step_counts(loss_of, weight, cause, words):
    [finding] = gradient_findings(loss_of, lambda batch: weight)
    assert finding.cause == cause
    assert words in finding.summary


@pytest.mark.parametrize(
    ("weight_of", "cause"),
    [(lambda batch: 1 / 3, "uneven_weighting"), (lambda batch: batch[2].sum() / 23, "not_checked")],
)
def test_uneven_counts_are_a_fault_unless_the_loop_weights_them(weight_of, cause):
    def masked(model):
        return lambda batch: (
            ((model(batch[0]) - batch[1]).square() * batch[2]).sum() / batch[2].sum()
        )

    batches = [
        (
            torch.randn(4, 5, 3),
            torch.randn(4, 5, 1) + count,
            torch.arange(20).view(5, 4, 1).transpose(0, 1) < count,
        )
        for count in (4, 14, 5) * 2
    ]
    assert [each.cause for each in gradient_findings(masked, weight_of, batches)] == [cause]


def test_two_unlike_losses_may_be_added_up_and_each_is_checked():
    guard, model = Guard(memory=False), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with guard.watch(model, optimizer) as watch:
        for batch in loader(3):
            watch.step(regression(model), batch).backward()
            watch.step(lambda x: model(x).square().sum(), batch[0]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [each.cause for each in guard.findings] == ["verified", "sum_reduction"]


def test_a_forgotten_zero_grad_is_found():
    guard, model = Guard(memory=False), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        for batch in loader(14):
            watch.step(regression(model), batch).backward()
            optimizer.step()
    assert causes(guard) == ["stale_gradient"]


def test_clipping_before_unscaling_is_found_with_its_line():
    guard, model = Guard(memory=False), network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.GradScaler("cpu")
    with guard.watch(model, optimizer, scaler=scaler) as watch:
        for batch in loader(12):
            scaler.scale(watch.step(regression(model), batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    finding = guard.findings[-1]
    assert finding.cause == "not_moving"
    assert "clip_grad_norm_" in str(finding).partition(">")[2].splitlines()[0]


class Stream(IterableDataset):
    def __init__(self, is_sharded):
        self.is_sharded = is_sharded

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        generator = torch.Generator().manual_seed(worker * self.is_sharded)
        return iter(
            zip(*(0.5 + torch.rand(32, n, generator=generator) for n in (3, 1)), strict=True)
        )


@pytest.mark.parametrize(
    ("is_sharded", "is_handed_over", "expected"),
    [(True, True, []), (False, True, ["duplicate_samples"]), (False, False, ["not_checked"])],
)
def test_workers_are_compared_if_the_loader_is_handed_over(is_sharded, is_handed_over, expected):
    guard, model = Guard(gradient=False, memory=False), network()
    optimizer, batches = (
        torch.optim.Adam(model.parameters()),
        DataLoader(Stream(is_sharded), 4, num_workers=2),
    )
    with guard.watch(model, optimizer) as watch:
        for batch in watch.loader(batches) if is_handed_over else batches:
            train(watch, regression(model), optimizer, [batch, batch])
    assert [each.cause for each in guard.findings] == expected


@pytest.mark.parametrize("forgotten", ["backward", "step"])
def test_a_loop_without_updates_gets_no_all_clear(forgotten):
    guard, model = Guard(memory=False), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        for batch in loader(3):
            loss = watch.step(regression(model), batch)
            optimizer.step() if forgotten == "backward" else loss.backward()
    assert [each.cause for each in guard.update.findings] == ["not_checked"]


def test_a_function_that_ignores_its_batch_is_not_verified():
    guard, model = Guard(anomaly=False, update=False, memory=False), network()
    optimizer, batch = torch.optim.Adam(model.parameters()), next(iter(loader()))
    with guard.watch(model, optimizer) as watch:
        train(watch, lambda _: summed(model)(batch), optimizer, [batch])
    [finding] = guard.findings
    assert finding.cause == "not_checked"
    assert "from its argument" in finding.hint
