"""The closing line, `lightning-guard report` and the tab's data give one verdict."""

import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from multiprocessing import get_context
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_guard import AnomalyLocator, Finding, Guard, GuardError, GuardWarning, read_findings
from lightning_guard.board.page import page_data
from lightning_guard.checks.memory.monitor import MemoryMonitor
from lightning_guard.cli.report import report
from lightning_guard.findings import store
from lightning_guard.findings.run_status import Coverage, RunStatus
from lightning_guard.findings.run_verdict import judge
from tests.checks.anomaly.programs import Model, make_loader
from tests.support import alarms, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
RUN = "logs/run"


class Evaluated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.net(batch[0]).square().mean())

    test_step = validation_step


class At(L.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            self.action()


def raising(error):
    def action():
        raise error

    return action


def quick(**options):
    """A Guard whose checks can all judge within a few steps."""
    return Guard(
        **{"update": False, "learning": False, "progress": False, "memory": False} | options
    )


def trainer_of(*callbacks, kind=TensorBoardLogger, **options):
    return quiet_trainer(*callbacks, logger=kind("logs", name="", version="run"), **options)


@pytest.fixture
def stored(capsys):
    """Return the tab's verdict and the report's text, which must agree."""

    def read():
        capsys.readouterr()
        report(RUN, as_json=False)
        text = " ".join(capsys.readouterr().out.split())
        verdict = page_data(RUN)["views"]["run"]["verdict"]
        assert verdict["title"] in text
        assert ("No problems" in text) == (verdict["tone"] == "ok")
        return verdict, text

    return read


@pytest.fixture
def agreed(capsys, stored):
    """Return the verdict and the closing line, which the report must repeat."""

    def read():
        line = capsys.readouterr().err.splitlines()[-1].removeprefix("lightning_guard: ")
        verdict, text = stored()
        for part in line.replace(f", stored in {RUN}/{store.FINDINGS_FILE}", "").split(". "):
            assert part.lower() in text.lower()
        return verdict, line

    return read


def outcomes(verdict):
    return {name: check["outcome"] for name, check in verdict["checks"].items()}


def test_a_healthy_run_gets_the_all_clear(agreed):
    trainer_of(quick()).fit(Model(), make_loader())
    verdict, line = agreed()
    assert (verdict["state"], verdict["tone"]) == ("finished", "ok")
    assert line == "no problems found by 2 checks."


def test_a_short_run_says_which_checks_could_not_tell_yet(agreed):
    trainer_of(Guard()).fit(Model(), make_loader(batches=2))
    line = agreed()[1]
    assert line.startswith("3 of 6 checks passed. The run finished. The loss ")
    assert line.endswith(
        "Passed: anomaly, gradient, progress. Too early to tell: learning, memory, update."
    )


@pytest.mark.parametrize(("step", "outcome"), [(0, "too_early"), (5, "passed")])
def test_a_crash_names_its_exception(agreed, step, outcome):
    with pytest.raises(KeyError):
        trainer_of(quick(), At(step, raising(KeyError("label")))).fit(Model(), make_loader())
    verdict, line = agreed()
    assert (verdict["state"], outcomes(verdict)["anomaly"]) == ("died", outcome)
    assert f"died at global step {step} of KeyError: 'label'." in line
    assert "Passed" not in line


def test_ctrl_c_is_a_stop(agreed):
    with pytest.raises(SystemExit):
        trainer_of(quick(), At(3, raising(KeyboardInterrupt()))).fit(Model(), make_loader())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    verdict, line = agreed()
    assert (verdict["state"], "by KeyboardInterrupt" in line) == ("stopped", True)


def test_a_finding_that_stops_the_run_is_a_stop(agreed):
    guard = quick(anomaly=AnomalyLocator(on_finding="stop"))
    trainer_of(guard).fit(Model(), make_loader(bad=[9]))
    verdict, line = agreed()
    assert (verdict["state"], line.startswith("1 error (anomaly/bad_input)")) == ("stopped", True)


def test_a_live_run_is_live_and_a_killed_one_has_died(stored):
    seen = []
    trainer_of(quick(), At(3, lambda: seen.append(stored()[0]))).fit(Model(), make_loader())
    assert seen[0]["state"] == "live"

    def train():
        kill = At(3, lambda: os.kill(os.getpid(), signal.SIGKILL))
        trainer_of(quick(), kill).fit(Model(), make_loader())

    process = get_context("fork").Process(target=train)
    process.start()
    process.join()
    verdict, text = stored()
    assert (verdict["state"], "as when it is killed" in text) == ("died", True)


@pytest.mark.parametrize(("minutes", "state"), [(1, "live"), (90, "unknown")])
def test_a_run_on_another_machine_is_live_while_it_is_heard_from(minutes, state):
    heard = (datetime.now(timezone.utc) - timedelta(minutes=minutes)).isoformat()
    checks = {"anomaly": Coverage(has_judged=True)}
    verdict = judge(RunStatus("a", heard, "live", checks=checks, machine="far", pid=2**30), [])
    assert (verdict.state, verdict.tone == "ok") == (state, state == "live")


@pytest.mark.parametrize(("factor", "words"), [(-1, "domain, which occurred"), (1, "domain")])
def test_an_ignored_cause_is_no_pass(agreed, factor, words):
    module = Model(lambda module, x, y: (factor * (module.net(x).abs() + 1)).sqrt().mean())
    guard = quick(gradient=False, anomaly=AnomalyLocator(ignore=["domain"]))
    trainer_of(guard, max_steps=1).fit(module, make_loader())
    verdict, line = agreed()
    assert verdict["tone"] != "ok"
    assert f"Ignores causes: anomaly ({words})." in line or alarms(guard.findings)
    assert ("domain, which occurred" in line) == (factor < 0)


@pytest.mark.parametrize("has_logger", [True, False])
@pytest.mark.parametrize("is_same_trainer", [True, False])
def test_a_test_does_not_hide_the_nan_that_ended_training(stored, has_logger, is_same_trainer):
    def new():
        return trainer_of(quick()) if has_logger else quiet_trainer(quick(), default_root_dir=RUN)

    with pytest.raises(GuardError):
        (trainer := new()).fit(module := Evaluated(), make_loader(bad=[9]))
    for _ in range(2):
        (trainer if is_same_trainer else new()).test(module, make_loader(), verbose=False)
        verdict, text = stored()
        assert (verdict["title"], verdict["state"]) == ("1 error", "stopped")
        assert "anomaly/bad_input" in text
    new().fit(Model(), make_loader())
    assert stored()[0]["tone"] == "ok"


def test_a_test_does_not_hide_a_crash_and_keeps_a_pass(stored):
    with pytest.raises(OSError, match="disk"):
        trainer_of(quick(), At(2, raising(OSError("disk")))).fit(Evaluated(), make_loader())
    trainer_of(quick()).test(Evaluated(), make_loader(), verbose=False)
    assert stored()[0]["state"] == "died"
    trainer_of(quick()).fit(Evaluated(), make_loader())
    trainer_of(quick()).test(Evaluated(), make_loader(), verbose=False)
    assert stored()[0]["tone"] == "ok"


def test_a_test_alone_has_not_checked_the_gradient(stored):
    trainer_of(quick()).test(Evaluated(), make_loader(), verbose=False)
    assert outcomes(stored()[0]) == {"anomaly": "passed", "gradient": "not_checked"}


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
@pytest.mark.filterwarnings("ignore:Experiment logs directory")
def test_an_unguarded_run_in_the_same_directory_is_not_covered(stored, kind):
    for callbacks, is_clear in [([quick()], True), ([], False)]:
        trainer = trainer_of(*callbacks, kind=kind, log_every_n_steps=1)
        trainer.fit(Evaluated(), make_loader(), make_loader())
        verdict, text = stored()
        assert (verdict["tone"] == "ok", "without a Guard" not in text) == (is_clear, is_clear)


def test_the_report_of_a_parent_names_a_later_unguarded_run(capsys):
    trainer_of(quick()).fit(Model(), make_loader())
    Path("logs/later").mkdir()
    Path(f"logs/later/events.out.tfevents.{int(time.time()) + 2}.host.1.0").touch()
    report("logs", as_json=False)
    assert "logs/later, had no Guard" in capsys.readouterr().err


@pytest.mark.parametrize("is_logged", [True, False])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: (x * 0).log().mean(),
        lambda x: ((x * 0).log() * x).mean(),
        lambda x: torch.nn.functional.mse_loss((x * 0).log(), (x * 0).log()),
        lambda x: ((x * 0).log() * 0).mean().item(),
    ],
)
def test_a_validation_loss_from_the_log_of_zero_is_found(agreed, loss, is_logged):
    class Broken(Model):
        def validation_step(self, batch, batch_idx):
            value = loss(self.net(batch[0]))
            return self.log("loss", value) if is_logged else value

    trainer_of(guard := quick()).fit(Broken(), make_loader(), make_loader())
    assert [(f.cause, f.phase) for f in alarms(guard.findings)] == [("domain", "validation")]
    assert agreed()[0]["title"] == "1 warning"


@pytest.mark.parametrize("bad", [[], [9]])
def test_a_resumed_run_counts_its_own_faults(agreed, capsys, bad):
    def skipping(**options):
        return trainer_of(quick(anomaly=AnomalyLocator(on_finding="skip")), **options)

    (first := skipping()).fit(Model(), make_loader(bad=[5, 13, 17]))
    first.save_checkpoint("saved.ckpt")
    assert "3 anomalous batches, 3 skipped" in capsys.readouterr().err
    skipping(max_epochs=2).fit(Model(), make_loader(bad=bad), ckpt_path="saved.ckpt")
    printed = capsys.readouterr().err
    if bad:
        assert "1 anomalous batch, 1 skipped." in printed
        assert "Rows of the train dataset: 9\n" in printed
        assert "reported is back (anomaly/bad_input again)" in printed
    else:
        assert ("anomalous" in printed, "no problems found" in printed) == (False, True)


def test_a_withdrawn_finding_no_longer_counts():
    leak = Finding(check="memory", severity="warning", cause="native", summary=".", run_id="a")
    fields = {"severity": "note", "cause": "resolved", "evidence": {"resolves": [leak.time]}}
    note = Finding(check="memory", summary=".", run_id="a", **fields)
    marker = RunStatus("a", leak.time, "finished", checks={"memory": Coverage(has_judged=True)})
    assert judge(marker, [leak]).title == "1 warning"
    assert (
        judge(marker, [leak, note]).in_words()
        == "No problems found by 1 check. 1 finding was reported and later withdrawn."
    )


def test_a_marker_with_a_wrong_field_costs_a_message(capsys):
    trainer_of(quick()).fit(Model(), make_loader())
    path = Path(RUN, store.RUN_FILE)
    marker = json.loads(path.read_text())
    for field, value in [("checks", [1]), ("heard", "noon"), ("pid", "x"), ("follows", 3)]:
        path.write_text(json.dumps(marker | {field: value}))
        capsys.readouterr()
        assert report(RUN, as_json=False) == 0
        text, errors = capsys.readouterr()
        assert ("Skipped" in errors, "no all-clear" in text) == (True, True)


def test_a_doubt_that_comes_late_takes_the_pass_back(agreed, monkeypatch):
    judged = property(lambda monitor: monitor.host.global_step < 5)
    monkeypatch.setattr(MemoryMonitor, "has_judged", judged)
    trainer_of(quick(memory=True)).fit(Model(), make_loader())
    assert outcomes(agreed()[0])["memory"] == "too_early"


@pytest.mark.parametrize("is_same_trainer", [True, False])
def test_an_evaluation_does_not_make_up_for_a_short_training(stored, is_same_trainer):
    (trainer := trainer_of(quick(update=True))).fit(module := Evaluated(), make_loader(2))
    trainer = trainer if is_same_trainer else trainer_of(quick(update=True))
    trainer.test(module, make_loader(), verbose=False)
    assert outcomes(stored()[0])["update"] == "too_early"


def test_a_builtin_operator_in_validation_costs_no_check():
    class Squaring(Model):
        def validation_step(self, batch, batch_idx):
            return (self.net(batch[0]) ** 2).mean()

    trainer_of(guard := quick(update=True)).fit(Squaring(), make_loader(), make_loader())
    assert [finding.cause for finding in guard.findings] == ["verified"]


def test_an_evaluation_that_failed_can_be_repeated(stored):
    (trainer := trainer_of(quick())).fit(module := Evaluated(), make_loader())
    with pytest.raises(FileNotFoundError):
        trainer.test(module, make_loader(), ckpt_path="typo")
    assert stored()[0]["state"] == "died"
    trainer.test(module, make_loader(), verbose=False)
    assert stored()[0]["tone"] == "ok"


def test_a_test_does_not_vouch_for_an_unguarded_training(stored):
    trainer_of(quick()).fit(Evaluated(), make_loader())
    trainer_of().fit(Evaluated(), make_loader())
    trainer_of(quick()).test(Evaluated(), make_loader(), verbose=False)
    assert outcomes(stored()[0])["gradient"] == "not_checked"


@pytest.mark.parametrize("hook", ["prepare_data", "teardown"])
def test_an_exception_outside_our_hooks_is_a_death_too(agreed, hook):
    module = Model()
    setattr(module, hook, lambda *args, **kwargs: raising(OSError("disk"))())
    with pytest.raises(OSError, match="disk"):
        trainer_of(quick()).fit(module, make_loader())
    assert agreed()[0]["state"] == "died"


def test_a_run_without_a_logger_does_not_hide_later_runs_below_it():
    quiet_trainer(quick()).fit(Model(), make_loader())
    with pytest.raises(GuardError):
        trainer_of(quick()).fit(Model(), make_loader(bad=[9]))
    assert report(".", as_json=False) == 1


def test_a_guard_that_is_used_again_reports_the_same_fault_again():
    guard = quick(anomaly=AnomalyLocator(on_finding="skip"))
    for fold in "ab":
        quiet_trainer(guard, default_root_dir=fold).fit(Model(), make_loader(bad=[5, 9]))
        assert len(alarms(read_findings(fold))) == 1


class BadOnRankOne(Evaluated):
    def validation_step(self, batch, batch_idx):
        if self.global_rank:
            time.sleep(0.05)  # so that rank zero is done first
        return (self.net(batch[0]).abs() * (1 - 2 * self.global_rank)).sqrt().mean()


def note_rank(finding):
    with open("notified.txt", "a") as file:
        file.write(f"{torch.distributed.get_rank()} heard of {finding.rank}\n")


def test_another_ranks_finding_reaches_the_closing_line_and_notify(capfd):
    trainer = quiet_trainer(quick(notify=note_rank), strategy="ddp_fork", devices=2)
    trainer.fit(BadOnRankOne(), make_loader(), make_loader())
    assert "lightning_guard: 1 warning (anomaly/domain)" in capfd.readouterr().err
    assert Path("notified.txt").read_text() == "0 heard of 1\n"


@pytest.mark.parametrize("action", ["always", "error"])
def test_a_warning_is_printed_once_and_still_reaches_the_filters(capsys, action):
    with warnings.catch_warnings():
        warnings.simplefilter(action, GuardWarning)
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)  # as Python's
        quiet_trainer(AnomalyLocator(on_finding="skip")).fit(Model(), make_loader(bad=[9]))
    assert capsys.readouterr().err.count("lightning_guard warning") == 1
    with pytest.warns(GuardWarning, match="bad_input"):
        quiet_trainer(AnomalyLocator(on_finding="skip")).fit(Model(), make_loader(bad=[9]))


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda check: check, 'AnomalyLocator(ignore=["spike", "bad_input"])'),
        (
            lambda check: quick(anomaly=check),
            'Guard(ignore=["bad_input"])',
        ),
    ],
)
def test_silence_shows_what_this_user_would_type(wrap, expected):
    callback = wrap(AnomalyLocator(on_finding="skip", ignore=["spike"]))
    quiet_trainer(callback).fit(Model(), make_loader(bad=[9]))
    assert str(alarms(read_findings("."))[0]).endswith(f"Silence   {expected}")


def test_the_report_covers_every_run_of_a_sweep(capsys):
    def trial(name, *callbacks, **data):
        logger = CSVLogger("sweep", name, version=0)
        with suppress(GuardError, KeyError):
            quiet_trainer(*callbacks, logger=logger).fit(Model(), make_loader(**data))

    trial("warned", quick(anomaly=AnomalyLocator(on_finding="skip")), bad=[5])
    trial("healthy", quick())
    assert [report("sweep", as_json=False, fail_on=x) for x in ("error", "warning")] == [0, 1]
    trial("crashed", quick(), At(3, raising(KeyError("label"))))
    trial("latest", quick())
    capsys.readouterr()
    assert report("sweep", as_json=False) == 1
    text = capsys.readouterr().out
    lines = [line.split(str(Path.cwd())) for line in text.splitlines()[1:5]]
    assert [(mark.strip(), rest.split("/")[2]) for mark, rest in lines] == [
        ("", "warned"),
        ("", "healthy"),
        ("FAILED", "crashed"),
        ("", "latest"),
    ]
    assert "no problems" not in text.lower()


@pytest.mark.parametrize("kind", [TensorBoardLogger, CSVLogger])
def test_a_killed_run_shows_the_last_step_that_it_logged(kind, stored):
    class Logging(Model):
        def on_train_batch_start(self, batch, batch_idx):
            self.log("batch", batch_idx)
            if batch_idx == 7:
                self.logger.finalize("killed")
                os.kill(os.getpid(), signal.SIGKILL)

    trainer = trainer_of(quick(), kind=kind, log_every_n_steps=1)
    process = multiprocessing.get_context("fork").Process(
        target=trainer.fit, args=(Logging(), make_loader())
    )
    process.start()
    process.join()
    assert "last heard from at global step 6," in stored()[1]
