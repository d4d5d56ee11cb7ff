"""The real W&B and MLflow clients, offline and on a file store."""

from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_guard import AnomalyLocator, Guard, GuardError
from tests.checks.anomaly.programs import Model, make_loader
from tests.support import alarms, in_fork, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
KEY = "<b>x</b> *y*"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def train_until_stopped(logger):
    """Return the reports of a skipped batch, and of the error that too many of them are."""
    batches = [{KEY: x} for x, _ in make_loader(bad=[5, 9])]
    module, guard = Model(), Guard(anomaly=AnomalyLocator(on_finding="skip", patience=1))
    module.training_step = lambda batch, batch_idx: module.net(batch[KEY]).mean()
    with pytest.raises(GuardError):
        quiet_trainer(guard, logger=logger).fit(module, iter(batches))
    warning, error = map(str, alarms(guard.findings))
    assert KEY in warning
    return warning, error


def log_to_wandb():
    logger = WandbLogger(offline=True)
    reports = train_until_stopped(logger)
    summary = dict(logger.experiment.summary)
    logger.experiment.finish()
    pytest.importorskip("wandb").teardown()
    return reports, [text for name, text in sorted(summary.items()) if "findings/" in name]


def test_wandb_gets_each_report_as_text_and_an_alert_for_the_error():
    pytest.importorskip("wandb")
    reports, sent = in_fork(log_to_wandb)
    assert list(reports) == sent
    (stored,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert stored.read_bytes().count(b"lightning_guard: anomaly/bad_input") == 1


def test_mlflow_gets_each_report_as_a_text_file():
    pytest.importorskip("mlflow")
    logger = MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())
    reports = train_until_stopped(logger)
    listed = logger.experiment.list_artifacts(logger.run_id, "guard/findings")
    paths = [logger.experiment.download_artifacts(logger.run_id, each.path) for each in listed]
    assert tuple(Path(path).read_text() for path in paths) == reports
