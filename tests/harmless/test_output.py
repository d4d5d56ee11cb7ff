"""What we print, log and store cannot end a run, and leaves the user's files as they would be."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_guard
from lightning_guard import AnomalyLocator, Finding, GradientMeanCheck, Guard, read_findings
from lightning_guard.cli.report import report
from lightning_guard.engine.check import MOST_FINDINGS_SAVED
from lightning_guard.findings.store import to_record
from tests.checks.anomaly.programs import SIZE, Model, make_loader
from tests.support import ROOT, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
ROW = 2 * SIZE + 1


def used_guard(**options):
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"))
    quiet_trainer(guard, **options).fit(Model(), make_loader(bad=[ROW]))
    return guard


def test_a_broken_pipe_changes_neither_the_run_nor_its_exit_status():
    program = """
from tests.conftest import *
from tests.checks.anomaly.programs import Model, make_loader, quiet_trainer
from lightning_guard import Guard
warnings.simplefilter("ignore")
(trainer := quiet_trainer(Guard())).fit(Model(), make_loader())
print(trainer.global_step)
"""
    reader, writer = os.pipe()
    os.close(reader)
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stdout": subprocess.PIPE}
    result = subprocess.run([sys.executable, "-c", program], stderr=writer, **options)
    assert (result.returncode, result.stdout) == (0, b"8\n")


@pytest.mark.parametrize("state", ["closed", "absent"])
def test_without_a_stderr_the_finding_is_still_stored(state, monkeypatch, tmp_path):
    (closed := io.StringIO()).close()
    monkeypatch.setattr(sys, "stderr", closed if state == "closed" else None)
    assert used_guard().findings == read_findings(tmp_path)


def test_a_stream_that_is_not_utf8_gets_the_whole_report(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    batches = [{"größe": x} for x, _ in make_loader(bad=[ROW])]
    module = Model()
    module.training_step = lambda batch, batch_idx: module.net(batch["größe"]).mean()
    quiet_trainer(AnomalyLocator(on_finding="skip")).fit(module, iter(batches))
    assert b'batch["gr\\xf6\\xdfe"] already held NaN' in stream.buffer.getvalue()


def test_a_full_disk_with_warnings_as_errors_costs_a_line(capsys):
    Path("guard").mkdir()
    Path("guard/findings.jsonl").symlink_to("/dev/full")
    trainer, loader = quiet_trainer(guard := Guard()), make_loader()
    with warnings.catch_warnings():
        warnings.simplefilter("error", lightning_guard.GuardWarning)
        trainer.fit(Model(), loader)
    assert (trainer.global_step, guard.findings[0].cause) == (8, "verified")
    assert "could not store findings" in capsys.readouterr().err


def test_a_spike_does_not_end_a_run_in_which_warnings_are_errors():
    module = Model()
    batches = [torch.full((4, 6), 1e4 if n == 150 else 1.0) for n in range(160)]
    module.training_step = lambda batch, batch_idx: module.net[0](batch).square().mean() + 1
    trainer = quiet_trainer(locator := AnomalyLocator(), gradient_clip_val=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", lightning_guard.GuardWarning)
        trainer.fit(module, iter(batches))
    assert (trainer.global_step, locator.findings[0].cause) == (160, "spike")


class Tracking(DummyLogger):
    """Has one folder for all runs, as W&B's and MLflow's loggers do."""

    def __init__(self, run="", folder=None):
        super().__init__()
        self.run, self.folder, self.calls = run, folder, []

    version = property(lambda self: self.run)
    save_dir = property(lambda self: self.folder)

    def log_metrics(self, metrics, step=None):
        self.calls.append((step, {tag.split("/")[1] for tag in metrics if "guard/" in tag}))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_our_scalars_take_one_call_a_logging_step(accumulation):
    options = {"log_every_n_steps": 5, "accumulate_grad_batches": accumulation}
    trainer = quiet_trainer(Guard(), logger=(logger := Tracking()), gradient_clip_val=1, **options)
    trainer.fit(Model(), make_loader(batches=12 * accumulation))
    ours = [(step, parts) for step, parts in logger.calls if parts]
    assert [step for step, _ in ours if step < 11] == [0, 4, 9]
    assert all({"anomaly", "clipping"} <= parts for _, parts in ours[:3])


def test_runs_that_share_a_folder_have_their_own_findings(tmp_path, capsys):
    first, second = (used_guard(logger=Tracking(run, str(tmp_path))) for run in ("a1", "b2"))
    assert read_findings("guard/runs/a1") == first.findings
    assert read_findings(tmp_path) == first.findings + second.findings
    capsys.readouterr()
    report(str(tmp_path), as_json=True)
    assert json.loads(capsys.readouterr().out) == list(map(to_record, read_findings(tmp_path)))


def test_mlflows_store_gets_no_folder_of_ours():
    Path("mlruns/.trash").mkdir(parents=True)
    guard = used_guard(logger=Tracking("a1", "./mlruns"))
    assert os.listdir("mlruns") == [".trash"]
    assert read_findings("mlruns") == guard.findings


def test_a_note_during_setup_leaves_the_hyperparameters(tmp_path):
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    class Tuned(Model):
        def __init__(self, width=3):
            super().__init__()
            self.save_hyperparameters()

    options = {"logger": TensorBoardLogger(tmp_path), "strategy": DeepSpeedStrategy()}
    (trainer := quiet_trainer(AnomalyLocator(), **options)).fit(Tuned(), make_loader())
    assert Path(trainer.log_dir, "hparams.yaml").read_text() == "width: 3\n"


def test_a_used_guard_is_copied_without_the_model_and_works_again():
    guard = used_guard()
    torch.save(guard, "guard.pt")
    public = [getattr(lightning_guard, name) for name in lightning_guard.__all__]
    with torch.serialization.safe_globals([each for each in public if isinstance(each, type)]):
        loaded = torch.load("guard.pt", weights_only=True)
    for twin in (loaded, copy.deepcopy(guard), pickle.loads(pickle.dumps(guard))):
        assert twin.findings == guard.findings
        quiet_trainer(twin).fit(Model(), make_loader(bad=[ROW]))
        assert twin.anomaly.skipped_batches == 2


class Hooked(Model):
    def on_before_optimizer_step(self, optimizer):
        pass

    def train_dataloader(self):
        self.loader = make_loader(batches=2)
        return self.loader


def test_a_module_that_is_saved_during_a_fit_holds_nothing_of_ours():
    saved = []

    class Saving(L.Callback):
        def on_train_batch_end(self, trainer, module, *args):
            saved.append(pickle.dumps(module))

    for guards in ([Guard()], []):
        quiet_trainer(*guards, Saving()).fit(Hooked())
    assert b"lightning_guard" not in saved[0]
    assert vars(pickle.loads(saved[0])).keys() == vars(pickle.loads(saved[-1])).keys()
    quiet_trainer().fit(twin := pickle.loads(saved[0]), twin.loader)


def test_a_checkpoint_keeps_alarms_before_notes_and_an_older_one_opens_whole():
    def record(n):
        severity = "error" if n == 5000 else "note"
        fields = {"cause": "verified", "summary": str(n), "time": f"{n:05}"}
        return to_record(Finding(check="gradient", severity=severity, **fields))

    check = GradientMeanCheck()
    check.load_state_dict(check.state_dict() | {"findings": list(map(record, range(10_000)))})
    assert len(check.findings) == 10_000
    saved = [each["summary"] for each in check.state_dict()["findings"]]
    assert len(saved) == MOST_FINDINGS_SAVED
    assert {"0", "5000", "9999"} <= set(saved)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("time", None), ("time", 17), ("summary", None), ("hint", []), ("severity", None)),
        *(("line", 12.0), ("samples", "3"), ("run_id", 7), ("version", "1"), ("evidence", None)),
        ("evidence", {"facts": 3, "source": 3, "table": 3}),
    ],
)
def test_report_names_a_field_of_the_wrong_type(field, value, capsys):
    good = to_record(Finding(check="anomaly", severity="error", cause="domain", summary="Kept."))
    Path("guard").mkdir()
    stored, bad = Path("guard/findings.jsonl"), json.dumps(good | {field: value})
    stored.write_text(f"{json.dumps(good)}\n{bad}\n")
    assert report(".", as_json=False) == 1
    output = capsys.readouterr()
    assert "Kept." in output.out
    assert f"its `{field}` cannot be" in output.err
    stored.write_text(bad)
    assert report(".", as_json=False) == 2
