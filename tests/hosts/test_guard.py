import pickle
import subprocess
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.multiprocessing import ProcessRaisedException
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, Guard, GuardError, GuardPrecision, read_findings
from lightning_guard.findings import terminal
from tests.checks.anomaly.programs import SIZE, Model, log_loss, make_data, make_loader
from tests.support import Case, alarms, assert_identical, quiet_trainer, run_state

ROW = 2 * SIZE + 1
pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
HEALTHY = [
    case
    for check in ("anomaly", "gradient")
    for case in Case.all(check, healthy=True)
    if "ddp" not in case.name
]


@pytest.mark.parametrize("case", HEALTHY, ids=lambda case: f"{case.path.parent.name}/{case}")
def test_watching_changes_nothing(case, accelerator, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # or two plain runs differ
    guard, states = Guard(), []
    for callbacks in ([guard], []):
        _, module, data, options = case.load()
        trainer = quiet_trainer(*callbacks, accelerator=accelerator, logger=True, **options)
        trainer.fit(module, **data)
        lists = {name: value for name, value in vars(module).items() if type(value) is list}
        states.append(run_state(trainer) | {"lists": lists})
    assert alarms(guard.findings) == []
    assert_identical(*states)


def test_a_nan_in_the_first_batch_is_left_to_the_locator(capsys):
    guard = Guard()
    with pytest.raises(GuardError):
        quiet_trainer(guard).fit(Model(), make_loader(bad=[1]))
    assert [(f.check, f.cause) for f in alarms(guard.findings)] == [("anomaly", "bad_input")]
    assert "1 error (anomaly/bad_input), stored in" in capsys.readouterr().err


def test_parts_can_be_off_or_configured():
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"), gradient=False, memory=False)
    quiet_trainer(guard).fit(Model(), make_loader(bad=[ROW]))
    assert [finding.check for finding in guard.findings] == ["anomaly"]
    with pytest.raises(TypeError, match="MemoryTracker"):
        Guard(memory=AnomalyLocator())


def test_a_check_beside_a_guard_is_refused():
    with pytest.raises(ValueError, match=r"Guard\(anomaly=AnomalyLocator"):
        quiet_trainer(Guard(), AnomalyLocator()).fit(Model(), make_loader())


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {}, {"plugins": True}])
def test_sparse_clipping_and_skipping_under_any_precision(options):
    module = Model(
        lambda m, x, y: 100 * (m.net(torch.tensor([1, 1, 1, 2])) * x).sum(1).mean(),
        torch.optim.SGD,
        lr=1.0,
    )
    module.net = nn.Embedding(5, 6, sparse=True, _weight=torch.zeros(5, 6))
    options = {"plugins": GuardPrecision("bf16-mixed")} if "plugins" in options else options
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"))
    trainer = quiet_trainer(
        guard, gradient_clip_val=0.5, gradient_clip_algorithm="value", **options
    )
    trainer.fit(module, make_loader(batches=4, bad=[ROW]))
    assert module.net.weight[1].tolist() == [-1.5] * 6


def test_from_configure_callbacks():
    class Configuring(Model):
        def configure_callbacks(self):
            return Guard()

    with pytest.raises(GuardError):
        quiet_trainer().fit(Configuring(), make_loader(bad=[ROW]))


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_with_a_progress_bar_and_fast_dev_run(bar, capsys):
    trainer = quiet_trainer(Guard(), bar(), enable_progress_bar=True, fast_dev_run=3, logger=True)
    with pytest.raises(GuardError):
        trainer.fit(Model(log_loss), make_loader(bad=[ROW], value=-1))
    assert "module.net(features.log())" in "".join(capsys.readouterr())


def test_a_rich_progress_bar_can_redraw_during_a_rerun():
    bar = RichProgressBar()

    def redrawing(module, features, targets):
        bar.progress.get_renderable()  # as the bar's own thread does at any moment
        return log_loss(module, features, targets)

    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"))
    trainer = quiet_trainer(guard, bar, enable_progress_bar=True)
    trainer.fit(Model(redrawing), make_loader(bad=[ROW], value=-1))
    assert [finding.cause for finding in guard.findings] == ["verified", "domain"]


def test_every_part_logs_in_the_first_epoch(tmp_path):
    logger = CSVLogger(tmp_path)
    quiet_trainer(Guard(), logger=logger).fit(Model(), make_loader(batches=2))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        tags = file.readline().strip().split(",")
    parts = {tag.split("/")[1] for tag in tags if tag.startswith("guard/")}
    assert parts == {"anomaly", "gradient", "update", "clipping", "memory"}


def test_with_the_tuner():
    class Tuned(Model):
        batch_size, lr = 2, 0.01

        def train_dataloader(self):
            return DataLoader(make_data(), self.batch_size)

    guard, module = Guard(), Tuned()
    tuner = Tuner(trainer := quiet_trainer(guard))
    tuner.scale_batch_size(module, max_trials=2)
    tuner.lr_find(module, num_training=12, update_attr=False)
    trainer.fit(module)
    assert [finding.cause for finding in guard.findings] == ["verified"]


def test_findings_reach_the_parent_of_a_spawned_run(tmp_path):
    guard = Guard()
    with pytest.raises(ProcessRaisedException, match="GuardError"):
        quiet_trainer(guard, strategy="ddp_spawn", devices=2).fit(Model(), make_loader(bad=[ROW]))
    assert [finding.cause for finding in alarms(guard.findings)] == ["bad_input"]
    assert guard.findings == read_findings(tmp_path)


def test_state_resumes_and_needs_nothing_of_ours_to_load():
    first = Guard(anomaly=AnomalyLocator(on_finding="skip"))
    trainer = quiet_trainer(first)
    trainer.fit(Model(), make_loader(bad=[ROW]))
    trainer.save_checkpoint("saved.ckpt")
    assert "Guard" in torch.load("saved.ckpt", weights_only=True)["callbacks"]
    assert pickle.loads(pickle.dumps(first)).findings == first.findings

    second = Guard(memory=False)
    quiet_trainer(second, max_epochs=2).fit(Model(), make_loader(), ckpt_path="saved.ckpt")
    assert second.anomaly.skipped_batches == 1
    assert alarms(second.findings) == alarms(first.findings)


def test_an_engine_that_hides_its_gradients_gets_the_loss_test_and_one_note_a_part():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        pass

    guard = Guard(clipping=False)
    with pytest.raises(GuardError, match="DeepSpeed"):
        quiet_trainer(guard, strategy=DeepSpeedStrategy()).fit(Model(), make_loader(bad=[ROW]))
    notes = [finding.check for finding in guard.findings if finding.cause == "not_checked"]
    assert sorted(notes) == ["anomaly", "gradient", "update"]


def test_a_long_diagnosis_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "FIRST_PROGRESS_SECONDS", 0)
    with pytest.raises(GuardError):
        quiet_trainer(Guard(gradient=False)).fit(Model(), make_loader(bad=[ROW]))
    assert "rerunning an anomalous step" in capsys.readouterr().err


def test_weight_averaging_can_copy_the_module():
    guard, averaging = Guard(), L.pytorch.callbacks.StochasticWeightAveraging(0.01, 1)
    quiet_trainer(guard, averaging, max_epochs=3).fit(Model(norm=True), make_loader())
    assert alarms(guard.findings) == []


def test_importing_loads_no_torch_and_keeps_lightnings_logger():
    program = """
import sys, lightning_guard
lightning_guard.read_findings, lightning_guard.Finding, lightning_guard.GuardError
assert "torch" not in sys.modules
import lightning
from lightning_utilities.core import rank_zero
logger = rank_zero.log
for name in lightning_guard.__all__:
    getattr(lightning_guard, name)
assert rank_zero.log is logger
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_trainer_pickles_in_mid_run():
    """A spawned worker gets it, when a datamodule's method is the `collate_fn`."""
    sizes = []

    class Pickling(L.Callback):
        def __reduce__(self):
            return L.Callback, ()

        def on_train_batch_start(self, trainer, *args):
            sizes.append(len(pickle.dumps(trainer.callbacks)) + len(pickle.dumps(trainer.strategy)))

    quiet_trainer(Guard(), Pickling(), enable_checkpointing=True).fit(Model(), make_loader(2))
    assert len(sizes) == 2
