"""What a release stored must open in every later one. Add a folder for each new format version.

`write_samples` made the files in `v1`; never make them again.
"""

import shutil
from pathlib import Path

import pytest

from lightning_guard import AnomalyLocator, Guard, read_findings, replay
from tests.anomaly.programs import Model, log_loss, make_loader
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
