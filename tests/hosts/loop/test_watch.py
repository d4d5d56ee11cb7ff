"""Where a watch's results go, and what it says to a mistake."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_guard import AnomalyLocator, Guard, GuardError, GuardWarning, read_findings
from lightning_guard.checks.anomaly.detect.step_scan import StepScanner
from lightning_guard.findings.errors import DegradedWarning
from lightning_guard.registry import CHECKS
from tests.hosts.loop.adapter import fabric_of
from tests.hosts.loop.programs import (
    loader,
    network,
    only_anomalies,
    quiet,
    regression,
    train,
    watching,
)
from tests.support import Saboteur, assert_identical

pytestmark = quiet


@pytest.fixture
def model():
    return network()


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def tags_in(folder):
    tags = EventAccumulator(str(folder)).Reload().Tags()
    return " ".join(tags["scalars"] + tags["tensors"])


@pytest.mark.parametrize("board", ["logs", "fabrics/lightning_logs/version_0"])
def test_findings_reach_the_file_the_tab_and_notify(model, optimizer, board):
    told, fabric = [], None
    if board != "logs":
        fabric = fabric_of(loggers=L.fabric.loggers.TensorBoardLogger("fabrics"))
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"), notify=told.append)
    with guard.watch(model, optimizer, fabric=fabric, log_dir=Path("logs")) as watch:
        train(watch, regression(model), optimizer, loader(4, [9]))
    if fabric:
        fabric.logger.finalize("success")
    assert read_findings("logs") == guard.findings
    assert [each.cause for each in told] == ["domain"]
    assert [str(each.parent) for each in Path().rglob("events.out.*")] == [board]
    assert all(text in tags_in(board) for text in ("gradient_norm_max", "guard/memory", "finding"))


@pytest.mark.parametrize(("rows", "state"), [((), "finished"), ((5,), "stopped")])
def test_the_run_records_how_it_ended(model, optimizer, rows, state):
    with only_anomalies("stop").watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, loader(3, rows))
    assert json.loads(Path("guard/run.json").read_text())["state"] == state


def test_a_loop_that_crashes_gets_no_all_clear(model, optimizer, capsys):
    with pytest.raises(KeyError), Guard().watch(model, optimizer) as watch:
        train(watch, lambda batch: {}["missing"], optimizer, loader())
    assert json.loads(Path("guard/run.json").read_text())["state"] == "died"
    assert "KeyError" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_costs_warnings_and_not_the_run(model, optimizer):
    Path("file").touch()
    guard = Guard()
    with pytest.warns(DegradedWarning), guard.watch(model, optimizer, log_dir="file/logs") as watch:
        train(watch, regression(model), optimizer, loader(2))
    assert [each.cause for each in guard.findings] == ["verified"]


def test_a_failure_of_ours_switches_one_check_off(model, optimizer, monkeypatch):
    monkeypatch.setattr(StepScanner, "scan", lambda *args: 1 / 0)
    guard, before = Guard(), model[0].bias.clone()
    with pytest.warns(DegradedWarning), guard.watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, loader(3))
    assert {each.check: each.cause for each in guard.findings} == {
        "anomaly": "not_checked",
        "gradient": "verified",
    }
    assert not model[0].bias.equal(before)


@pytest.mark.filterwarnings("ignore::lightning_guard.findings.errors.DegradedWarning")
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("check", CHECKS)
def test_a_failure_at_any_event_leaves_the_loop_as_it_was(check, is_late):
    def weights(guard):
        torch.manual_seed(0)
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watching(guard, model, optimizer) as watch:
            train(watch, regression(model), optimizer, watch.loader(loader(2)))
        return model.state_dict()

    expected, only = weights(None), {name: name == check for name in CHECKS}
    with Saboteur(None, is_late) as counter:
        weights(Guard(**only))
    assert counter.calls > 5
    for number in range(1, counter.calls + 1):
        with Saboteur(number, is_late):
            assert_identical(weights(Guard(**only)), expected)


def test_a_watched_loader_has_the_loaders_length_and_attributes(model, optimizer):
    batches = loader(3)
    with Guard().watch(model, optimizer) as watch:
        train(watch, regression(model), optimizer, watched := watch.loader(batches))
    assert (len(watched), watched.sampler) == (3, batches.sampler)
    assert len(list(watched)) == 3


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "net"}, TypeError, "`model` must be"),
        ({"optimizer": []}, TypeError, "`optimizer` must be"),
        ({"scaler": True}, TypeError, "`scaler` must be"),
        ({"fabric": object()}, TypeError, "`fabric` must be"),
        ({"planned_steps": 0}, ValueError, "planned_steps"),
    ],
)
def test_a_wrong_argument_is_named(model, optimizer, change, error, words):
    with pytest.raises(error, match=words):
        Guard().watch(**{"model": model, "optimizer": optimizer} | change)


def test_what_fabric_has_set_up_needs_fabric(model, optimizer):
    with pytest.raises(ValueError, match="fabric=fabric"):
        Guard().watch(*fabric_of().setup(model, optimizer))


def test_exact_accumulation_is_refused(model, optimizer):
    with pytest.raises(ValueError, match="needs Lightning's Trainer"):
        Guard(exact_accumulation=True).watch(model, optimizer)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda watch, f, x: watch.step(f(x), x), TypeError, "takes a function"),
        (lambda watch, f, x: watch.step(lambda x: f(x).expand(4), x), TypeError, r"shape \[4\]"),
        (lambda watch, f, x: watch.step(lambda x: {"cost": f(x)}, x), TypeError, "dict without"),
        (lambda watch, f, x: watch.step(lambda x: watch.step(f, x), x), RuntimeError, "itself"),
        (lambda watch, f, x: watch.loader([x], "test"), ValueError, "'train', 'validation'"),
        (lambda watch, f, x: watch.loader(f), TypeError, "`loader` must be"),
    ],
)
def test_a_wrong_call_is_explained(model, optimizer, mistake, error, words):
    with pytest.raises(error, match=words), Guard().watch(model, optimizer) as watch:
        mistake(watch, regression(model), next(iter(loader())))


def test_a_step_that_updates_is_refused_and_changes_no_weight(model, optimizer):
    def whole_step(batch):
        (loss := regression(model)(batch)).backward()
        optimizer.step()
        return loss

    before = model[0].bias.clone()
    with pytest.raises(RuntimeError, match="only return"), Guard().watch(model, optimizer) as watch:
        watch.step(whole_step, next(iter(loader())))
    assert model[0].bias.equal(before)


def test_a_scaler_that_was_not_handed_over_is_asked_for(model, optimizer):
    scaler = torch.GradScaler("cpu")
    with pytest.raises(ValueError, match="scaler=scaler"), Guard().watch(model, optimizer) as watch:
        scaler.scale(watch.step(regression(model), next(iter(loader()))))


def test_a_watch_works_only_inside_its_block_and_a_guard_in_one_block(model, optimizer):
    guard, batch = Guard(), next(iter(loader()))
    watch = guard.watch(model, optimizer)
    with pytest.raises(RuntimeError, match="inside its block"):
        watch.step(regression(model), batch)
    with pytest.warns(GuardWarning, match="never called `watch.step`"), watch:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="already"):
            guard.watch(model, optimizer).__enter__()
    with pytest.raises(RuntimeError, match="inside its block"):
        watch.step(regression(model), batch)


@pytest.mark.parametrize("kind", [Guard, AnomalyLocator])
def test_a_callback_of_fabric_says_what_to_do_instead(model, optimizer, kind):
    fabric = fabric_of(callbacks=[kind()])
    with pytest.warns(GuardWarning, match=r"watch\(model, optimizer, fabric=fabric\)"):
        fabric.setup(model, optimizer)
    with pytest.warns(GuardWarning, match="checks nothing"):
        fabric.setup_optimizers(optimizer).step()


def test_the_loss_may_come_after_the_logits():
    model, guard = network(), Guard()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(batch):
        logits = model(batch[0].log()).squeeze()  # one number too, in a batch of one sample
        return logits, (logits - batch[1].squeeze()).square().mean()

    first, second = loader(2, bad_rows=[6])
    with pytest.raises(GuardError) as raised, guard.watch(model, optimizer) as watch:  # noqa: PT012
        for batch in (first, second):
            watch.step(loss_of, batch)[1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert guard.findings[0].cause == "verified"
    assert raised.value.finding.samples == [2]


def test_a_tuple_in_which_two_members_could_be_the_loss_is_refused():
    model = network()
    watch = Guard().watch(model, torch.optim.SGD(model.parameters()))
    with watch, pytest.raises(TypeError, match="only such number"):
        watch.step(lambda x: (y := model(x), y.mean(), y.std()), torch.rand(4, 3))
