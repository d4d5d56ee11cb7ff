"""Loops whose parts come from Accelerate's `prepare`."""

from contextlib import suppress

import pytest
import torch

from lightning_guard import Guard, GuardError, replay
from tests.hosts.loop.programs import (
    BATCH,
    LOG_LINE,
    loader,
    network,
    quiet,
    regression,
    state_of,
    watching,
)
from tests.support import alarms, assert_identical

accelerate = pytest.importorskip("accelerate")
pytestmark = [quiet, pytest.mark.usefixtures("fresh_accelerator")]


def train(guard, batches, model=None, scaler=None, **options):
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=4, cpu=True, **options)
    if scaler:  # Accelerate makes one only on a GPU
        accelerator.scaler, accelerator.native_amp = scaler, True
    model = model or network()
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), batches
    )
    with suppress(GuardError), watching(guard, model, optimizer) as watch:
        for _ in range(2):
            for batch in watch.loader(batches):
                with accelerator.accumulate(model):
                    accelerator.backward(watch.step(regression(model), batch))
                    optimizer.step()
                    optimizer.zero_grad()
    return state_of(model, optimizer)


@pytest.mark.parametrize("kind", ["no", "bf16", "scaler"])
def test_a_healthy_loop_is_quiet_and_bit_identical(kind):
    def run(guard):
        options = (
            {"scaler": torch.GradScaler("cpu")} if kind == "scaler" else {"mixed_precision": kind}
        )
        return train(guard, loader(40, shuffle=True), **options)

    assert_identical(run(guard := Guard()), run(None))
    assert [finding.cause for finding in guard.findings] == ["verified"]


@pytest.mark.parametrize(("batch", "workers"), [(0, 0), (9, 0), (9, 2), (10, 0), (11, 0)])
def test_a_nan_gets_its_row_and_the_number_of_real_updates(batch, workers):
    train(guard := Guard(), loader(12, [row := batch * BATCH + 1], num_workers=workers))
    (finding,) = alarms(guard.findings)
    assert (finding.line, finding.global_step) == (LOG_LINE, batch // 4)
    assert finding.evidence["dataset_indices"] == [row]


def test_a_bundle_keeps_the_precision():
    train(guard := Guard(), loader(12, [5]), mixed_precision="bf16")
    model = network()
    assert replay(guard.findings[-1].evidence["bundle"], model, regression(model)).line == LOG_LINE
    assert torch.load(guard.findings[-1].evidence["bundle"])["loop"]["autocast"] == torch.bfloat16


def test_the_short_last_update_of_an_epoch_is_a_note():
    train(guard := Guard(), loader(10))
    assert [finding.cause for finding in guard.findings] == ["verified", "short_window"]
    assert not alarms(guard.findings)
