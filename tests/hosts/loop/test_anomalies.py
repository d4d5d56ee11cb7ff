"""A NaN in a loop: where it is found, and what each `on_finding` does about it."""

import math

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler

from lightning_guard import GuardError, replay
from tests.hosts.loop.adapter import fabric_of
from tests.hosts.loop.programs import (
    LOG_LINE,
    causes,
    loader,
    network,
    only_anomalies,
    quiet,
    regression,
    train,
    watching,
)
from tests.support import assert_identical

pytestmark = quiet


def is_sound(model):
    return all(each.isfinite().all() for each in model.state_dict().values())


def test_a_nan_is_raised_before_the_update_with_its_line_its_row_and_a_bundle():
    guard, model = only_anomalies(), network()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(GuardError) as caught, guard.watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, watch.loader(loader(6, [13], shuffle=True)))
    finding = caught.value.finding
    assert (finding.cause, finding.line, finding.epoch) == ("domain", LOG_LINE, 0)
    assert finding.evidence["dataset_indices"] == [13]
    assert is_sound(model)

    bundle, fresh = finding.evidence["bundle"], network()
    again = replay(bundle, fresh, regression(fresh))
    assert (again.cause, again.line, again.samples) == ("domain", LOG_LINE, finding.samples)
    assert replay(bundle, fresh, lambda batch: fresh(batch[0]).mean()).cause == "resolved"
    with pytest.raises(TypeError, match="loss_of"):
        replay(bundle, fresh)


def test_without_the_loader_no_epoch_and_no_row_is_named():
    guard, model = only_anomalies("skip"), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, loader(6, [13]))
    [finding] = guard.findings
    assert (finding.epoch, finding.total_batch_idx, finding.samples) == (None, 3, [1])
    assert "dataset_indices" not in finding.evidence
    assert "epoch" not in str(finding)


@pytest.mark.parametrize("outside", [True, False])
def test_an_overflow_under_autocast_is_rerun_and_replayed_under_it(outside):
    guard, model = only_anomalies(), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(batch):
        return model[0](batch * 6e4).square().mean()

    half = torch.autocast("cpu", torch.float16)
    loss_of = loss_of if outside else half(loss_of)
    with pytest.raises(GuardError) as caught, guard.watch(model, optimizer) as watch:  # noqa: PT012
        with half if outside else torch.enable_grad():
            loss = watch.step(loss_of, torch.rand(4, 3))
        loss.backward()
        optimizer.step()
    assert caught.value.finding.cause == "overflow"
    assert replay(caught.value.finding.evidence["bundle"], model, loss_of).cause == "overflow"


def test_a_bundle_from_fabric_asks_for_its_precision():
    guard, fabric, bare = only_anomalies(), fabric_of(precision="bf16-mixed"), network()
    model, optimizer = fabric.setup(bare, torch.optim.SGD(bare.parameters(), 0.1))

    def update(watch):
        fabric.backward(watch.step(regression(model), next(iter(loader(1, [2])))))
        optimizer.step()

    with pytest.raises(GuardError), guard.watch(model, optimizer, fabric=fabric) as watch:
        update(watch)
    bundle = guard.findings[0].evidence["bundle"]
    assert replay(bundle, model, regression(model)).line == LOG_LINE
    with pytest.raises(ValueError, match=r'Fabric\(precision="bf16-mixed"\)'):
        replay(bundle, bare, regression(bare))


def by_value(guard, model, batches):
    optimizer = torch.optim.AdamW(model.parameters())
    with watching(guard, model, optimizer) as watch:
        for batch in batches:
            watch.step(regression(model), batch).backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return optimizer


def with_scaler(guard, model, batches, **options):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), **options), torch.GradScaler("cpu")
    with watching(guard, model, optimizer, scaler=scaler) as watch:
        for batch in batches:
            scaler.scale(watch.step(regression(model), batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() == 2**16
    return optimizer


def fused(guard, model, batches):
    return with_scaler(guard, model, batches, fused=True)


def with_fabric(guard, model, batches):
    fabric = fabric_of(plugins=MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", 4.0)))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    with watching(guard, model, optimizer, fabric=fabric) as watch:
        for batch in batches:
            fabric.backward(watch.step(regression(model), batch))
            fabric.clip_gradients(model, optimizer, max_norm=0.5)  # which raises on a NaN
            optimizer.step()
            optimizer.zero_grad()
    return optimizer


def by_closure(guard, model, batches):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
    with watching(guard, model, optimizer) as watch:
        for batch in batches:

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := watch.step(regression(model), batch)).backward()
                return loss

            optimizer.step(closure)
    return model


@pytest.mark.parametrize("loop", [by_value, with_scaler, fused, with_fabric, by_closure])
def test_a_skipped_batch_leaves_the_run_as_if_it_had_never_come(loop):
    guard, batches, states = only_anomalies("skip"), list(loader(5, [9])), []
    for each, data in ((guard, batches), (None, batches[:2] + batches[3:])):
        model = network(nn.BatchNorm1d(8))
        states.append([loop(each, model, data).state_dict(), model.state_dict()])
    assert_identical(*states)
    assert causes(guard) == ["domain"]
    assert guard.anomaly.skipped_batches == 1


@pytest.mark.parametrize(("bad_row", "updates"), [(0, 2), (4, 1)])
def test_a_skip_drops_what_its_window_has_gathered(bad_row, updates):
    guard, model = only_anomalies("skip"), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        for index, batch in enumerate(loader(4, [bad_row])):
            (watch.step(regression(model), batch) / 2).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    assert is_sound(model)
    assert optimizer.state[model[0].bias]["step"] == updates


def test_no_optimizer_steps_when_a_later_ones_gradient_is_bad():
    guard, model = only_anomalies("skip"), nn.ParameterList([torch.ones(2), torch.zeros(2)])
    optimizers = [torch.optim.SGD([each], 0.1, weight_decay=0.1) for each in model]
    with guard.watch(model, optimizers) as watch:
        loss = watch.step(lambda x: (x * model[0] + model[1].sqrt()).mean(), torch.ones(3, 2))
        watch.evaluate(torch.sum, loss)  # which does not end the batch
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
    assert causes(guard) == ["singular_gradient"]
    assert [each.tolist() for each in model] == [[1, 1], [0, 0]]


def test_a_nan_that_the_loop_makes_after_backward_is_kept_from_the_weights():
    guard, model = only_anomalies(), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(GuardError), guard.watch(model, optimizer) as watch:  # noqa: PT012
        for index, batch in enumerate(loader()):
            watch.step(regression(model), batch).backward()
            if index == 3:
                model[0].bias.grad.mul_(0).div_(0)
            optimizer.step()
    assert guard.findings[0].total_batch_idx == 3
    assert "between" in guard.findings[0].hint
    assert is_sound(model)


def test_stop_leaves_the_block_without_an_exception():
    guard, model, reached = only_anomalies("stop"), network(), []
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, loader(6, [9]))
        reached.append("the end")
    assert not reached
    assert optimizer.state[model[0].bias]["step"] == 2
    assert is_sound(model)


def test_a_loop_that_leaves_a_bad_loss_out_itself_goes_on_and_is_told_why():
    guard, model = only_anomalies(), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        for batch in watch.loader(loader(6, [9, 17])):
            if (loss := watch.step(regression(model), batch)).isfinite():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    [finding] = guard.findings
    assert (finding.severity, finding.line) == ("warning", LOG_LINE)
    assert guard.anomaly.dataset_indices == {"train": [9, 17]}


def test_a_loop_that_raises_on_a_bad_loss_keeps_its_exception_and_is_told_why():
    guard, model = only_anomalies(), network()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(FloatingPointError), guard.watch(model, optimizer) as watch:  # noqa: PT012
        if not math.isfinite(watch.step(regression(model), next(iter(loader(1, [2])))).item()):
            raise FloatingPointError
    assert [(each.cause, each.line) for each in guard.findings] == [("domain", LOG_LINE)]


def fetched_before_backward(watch, batches, loss_of):
    stream = iter(watch.loader(batches))
    batch = next(stream)
    while batch:
        loss, batch = watch.step(loss_of, batch), next(stream, None)
        yield loss


def read_one_ahead(watch, batches, loss_of):
    stream = iter(watch.loader(batches))
    waiting = next(stream)
    for batch in stream:
        yield watch.step(loss_of, waiting)
        waiting = batch


def some_left_out(watch, batches, loss_of):
    for index, batch in enumerate(watch.loader(batches)):
        if index != 1:
            yield watch.step(loss_of, batch)


def zipped(watch, batches, loss_of):
    for batch, _ in zip(watch.loader(batches), watch.loader(loader(shuffle=True)), strict=True):
        yield watch.step(loss_of, [each.clone() for each in batch])


@pytest.mark.parametrize(
    ("losses", "rows"),
    [
        (fetched_before_backward, [13]),
        (some_left_out, [13]),
        (read_one_ahead, None),
        (zipped, None),
    ],
)
def test_rows_are_right_or_left_out_however_the_loader_is_read(losses, rows):
    guard, model = only_anomalies("skip"), network()
    optimizer = torch.optim.Adam(model.parameters())
    with guard.watch(model, optimizer) as watch:
        for loss in losses(watch, loader(6, [13]), regression(model)):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    [finding] = guard.findings
    assert finding.evidence.get("dataset_indices") == rows


@pytest.mark.parametrize("method", ["evaluate", "step"])
def test_a_nan_in_evaluation_is_a_warning_with_its_row(method):
    guard, model = only_anomalies(), network()
    with guard.watch(model, torch.optim.Adam(model.parameters())) as watch, torch.no_grad():
        for batch in watch.loader(loader(3, [6]), "validation"):
            getattr(watch, method)(regression(model), batch)
    [finding] = guard.findings
    assert (finding.severity, finding.phase, finding.line) == ("warning", "validation", LOG_LINE)
    assert finding.evidence["dataset_indices"] == [6]


def test_a_rollback_ends_a_divergence_and_the_schedule_keeps_the_lower_rate():
    guard, model = only_anomalies("rollback", on_spike="rollback"), nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    stages = [lr_scheduler.ConstantLR(optimizer, 0.05, 40), lr_scheduler.ConstantLR(optimizer, 1.0)]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [40])
    with guard.watch(model, optimizer) as watch:
        for batch in 1.1 * torch.randn(140, 32, 3):
            loss = watch.step(lambda x: (model(x) - x[:, :1].sin()).square().mean(), batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert "divergence" in causes(guard)
    assert optimizer.param_groups[0]["lr"] == 0.5**guard.anomaly.rollbacks
    assert loss < 1


def test_a_nan_that_the_loop_makes_through_data_reaches_no_weight():
    model = network()
    optimizer, loss_of = torch.optim.SGD(model.parameters(), 0.01), regression(model)

    def loop(watch):
        for number, batch in enumerate(loader(14)):
            watch.step(loss_of, batch).backward()
            for parameter in model.parameters():
                parameter.grad.data.mul_(0.5 if number < 11 else torch.nan)
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(GuardError) as caught, only_anomalies().watch(model, optimizer) as watch:
        loop(watch)
    assert caught.value.finding.batch_idx == 11
    assert all(parameter.isfinite().all() for parameter in model.parameters())
