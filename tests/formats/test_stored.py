"""What a release stored must open in every later one. Add a folder for each new format version.

The release that brought a version wrote its files, as `write_samples` does. Never make them again.
"""

import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_guard import AnomalyLocator, Guard, GuardCLI, read_findings, replay
from lightning_guard.findings.stored_run import read_run
from tests.board.serving import eventually, tensorboard
from tests.checks.anomaly.programs import Model, log_loss, make_loader, plain_loss
from tests.formats.configs import fit_from
from tests.support import quiet_trainer

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def write_samples(folder):
    trainer = quiet_trainer(Guard(anomaly=AnomalyLocator(on_finding="skip")))
    trainer.fit(Model(log_loss), make_loader(bad=[9], value=-1))
    trainer.save_checkpoint(folder / "checkpoint.ckpt")
    shutil.copy("guard/findings.jsonl", folder)
    shutil.copy(next(Path("guard/bundles").iterdir()), folder / "bundle.pt")


@each_version
def test_findings(folder):
    verified, fault = read_findings(folder / "findings.jsonl")
    assert (verified.cause, verified.evidence["table"][-1]["size"]) == ("verified", 4)
    assert (fault.cause, fault.samples, fault.evidence["dataset_indices"]) == ("domain", [1], [9])
    assert "features.log()" in str(fault)


@each_version
def test_bundle(folder):
    finding = replay(folder / "bundle.pt", Model(log_loss))
    assert (finding.cause, finding.batch_idx, finding.samples) == ("domain", 2, [1])


@each_version
def test_checkpoint(folder):
    guard = Guard()
    trainer = quiet_trainer(guard, max_epochs=2)
    trainer.fit(Model(log_loss), make_loader(), ckpt_path=folder / "checkpoint.ckpt")
    assert guard.findings[:2] == read_findings(folder / "findings.jsonl")
    assert (guard.anomaly.skipped_batches, guard.anomaly.dataset_indices) == (1, {"train": [9]})


def noisy_model():
    """Fails on a draw from three generators, which a bundle stores by their order."""

    def loss(module, features, targets):
        drawn = module.noise["numpy"].random() + module.python.random()
        drawn += float(torch.rand((), generator=module.helper.torch))
        return plain_loss(module, features, targets) / (0.0 if drawn > 2.2 else 1.0)

    module = Model(loss)
    module.noise = {"numpy": np.random.default_rng(0)}
    module.helper = SimpleNamespace(torch=torch.Generator().manual_seed(0))
    module.python = random.Random(0)
    return module


@each_version
def test_a_bundles_generators(folder):
    finding = replay(folder / "generators.pt", noisy_model())
    assert (finding.cause, finding.batch_idx) == ("division_by_zero", 16)


@each_version
def test_the_marker_of_a_run(folder):
    run = read_run(str(folder / "logs"))
    assert [finding.cause for finding in run.findings] == ["verified", "domain"]
    assert (run.unreadable, run.began < run.findings[0].time) == ([], True)


@each_version
def test_the_tabs_events(folder):
    shutil.copytree(folder / "logs", "runs/stored", ignore=shutil.ignore_patterns("guard"))
    with tensorboard("--logdir", "runs") as board:
        eventually(lambda: (board.guard("run", name="stored")["anomaly"] or {}).get("repeats"))
        eventually(lambda: board.guard("run", name="stored")["memory"])
        view = board.guard("run", name="stored")
    assert [finding["cause"] for finding in view["findings"]] == ["verified", "domain"]
    assert view["anomaly"]["skipped_batches"] == 1
    assert view["memory"]["processes"]["main"]


@each_version
@pytest.mark.parametrize(("cli", "name"), [(GuardCLI, "guard_cli"), (LightningCLI, "stock_cli")])
def test_a_saved_config(folder, cli, name, monkeypatch):
    config = folder / f"{name}.yaml"
    trainer, guard = fit_from(config, cli, monkeypatch)
    assert (trainer.global_step, guard.anomaly.on_finding) == (1, "skip")
