"""A LightningCLI that knows nothing about us."""

from importlib import import_module
from pathlib import Path

import pytest
import torch

from lightning_guard import AnomalyLocator, Guard, GuardPrecision
from tests.cli.models import LegacyModel, Model, build, config, run, settings
from tests.support import ROOT

ADD_GUARD = "--trainer.callbacks+=lightning_guard.Guard"
PRESET = f"--config={ROOT}/configs/stock_cli.yaml"


@pytest.fixture(params=[("lightning.pytorch", Model), ("pytorch_lightning", LegacyModel)], ids=str)
def stock(request):
    namespace, model = request.param
    return {"cli": import_module(f"{namespace}.cli").LightningCLI, "model": model}


def guard_of(cli):
    (guard,) = (callback for callback in cli.trainer.callbacks if isinstance(callback, Guard))
    return guard


def test_configured_parts_run_and_are_saved(stock):
    cli = run(
        "fit",
        "--model.bad_row=5",
        "--trainer.limit_val_batches=0",
        ADD_GUARD,
        "--trainer.callbacks.anomaly=lightning_guard.AnomalyLocator",
        "--trainer.callbacks.anomaly.on_finding=skip",
        "--trainer.callbacks.memory=false",
        **stock,
    )
    expected = settings(Guard(anomaly=AnomalyLocator(on_finding="skip"), memory=False))
    assert settings(guard_of(cli)) == expected
    assert guard_of(cli).anomaly.skipped_batches == 1
    Path("config.yaml").rename("saved.yaml")
    assert (
        settings(guard_of(run("test", "-c", "saved.yaml", "--model.bad_row=null", **stock)))
        == expected
    )


def test_the_plugin_clips_a_sparse_gradient(stock):
    flags = [
        "--model.sparse=true",
        "--trainer.gradient_clip_val=0.5",
        "--trainer.gradient_clip_algorithm=value",
        "--trainer.plugins+=lightning_guard.GuardPrecision",
        "--trainer.plugins.precision=64-true",
    ]
    cli = build(*flags, ADD_GUARD, **stock)
    assert type(cli.trainer.precision_plugin) is GuardPrecision
    before = cli.model.table.weight.detach().double()
    cli.trainer.fit(cli.model)
    torch.testing.assert_close(cli.model.table.weight.detach(), before + 0.01 * 0.5)


def test_the_preset_keeps_the_users_callbacks(stock):
    mine = config("mine.yaml", trainer={"callbacks": [{"class_path": "ModelSummary"}]})
    cli = build(mine, PRESET, save_config_callback=None, **stock)
    assert [type(callback).__name__ for callback in cli.trainer.callbacks] == [
        "ModelSummary",
        "Guard",
    ]
    assert settings(guard_of(cli)) == settings(Guard())


def test_two_guards_get_our_message(stock):
    with pytest.raises(ValueError, match="two Guard"):
        run("fit", ADD_GUARD, PRESET, **stock)
