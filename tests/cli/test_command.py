import json
import os
import pickle
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import pytest

from lightning_guard import Finding, read_findings
from lightning_guard.cli.main import main
from lightning_guard.findings import store
from tests.cli.models import QUIET_FLAGS, LegacyModel, Model, config
from tests.support import alarms


@pytest.fixture
def command(capsys):
    def call(*args):
        sys.argv[:] = ["lightning-guard", *args]
        try:
            status = main()
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return call


def at(hour):
    return f"2026-01-01T{hour:02}:00:00.000000+00:00"


def found(log_dir, run_id, hour, severity="error", summary="It broke."):
    fields = {"severity": severity, "summary": summary, "run_id": run_id, "time": at(hour)}
    finding = Finding(check="anomaly", cause="domain", hint="Mend it.", **fields)
    store.append_finding(log_dir, finding)
    return finding


def began(log_dir, run_id, hour, version=1):
    fs, path = store.prepare(log_dir, store.RUN_FILE)
    marker = {"version": version, "run_id": run_id, "time": at(hour)}
    fs.pipe_file(path, json.dumps(marker).encode())


def test_fit_finds_a_model_in_the_current_directory_and_report_follows_it(command):
    module = f"net_{uuid.uuid4().hex}"
    Path(f"{module}.py").write_text("from tests.cli.models import Model\nclass Net(Model): pass\n")
    fit = ["fit", "--model", f"{module}.Net", *QUIET_FLAGS, "--trainer.logger=true"]
    status, _, errors = command(*fit, "--model.bad_row=5")
    assert status == 1
    assert errors.splitlines()[-1].startswith("Stopped by lightning_guard error: anomaly/bad_input")
    status, text, _ = command("report", "lightning_logs")
    assert status == 1
    assert str(alarms(read_findings("lightning_logs/version_0"))[0]) in text
    assert command(*fit, "--guard.gradient=false")[0] == 0
    assert command("report", "lightning_logs")[0] == 1
    assert command("report", "lightning_logs/version_1")[0] == 0


@pytest.mark.parametrize(
    ("subcommand", "model", "in_file"),
    [
        ("validate", "Model", False),
        ("test", "LegacyModel", False),
        ("predict", "LegacyModel", True),
    ],
)
def test_the_other_subcommands_in_both_namespaces(command, subcommand, model, in_file):
    path = f"tests.cli.models.{model}"
    source = config("mine.yaml", model={"class_path": path}) if in_file else f"--model={path}"
    command(subcommand, source, "--model.bad_row=5", "--guard.memory=false", *QUIET_FLAGS)
    (finding,) = alarms(read_findings("."))
    assert (finding.cause, finding.batch_idx) == ("bad_input", 1)


@pytest.mark.parametrize("model", [Model, LegacyModel])
def test_the_trainer_survives_the_pickling_that_ddp_spawn_does(command, monkeypatch, model):
    copies = []

    def prepare_data(self):
        copies.append(pickle.loads(pickle.dumps(self.trainer)))

    monkeypatch.setattr(model, "prepare_data", prepare_data)
    assert command("test", f"--model=tests.cli.models.{model.__name__}", *QUIET_FLAGS)[0] == 0
    assert type(copies[0].callbacks[0]).__name__ == "Guard"


def test_help_and_a_mistyped_subcommand_list_them_all(command):
    for args, expected in [(["--help"], 0), (["reprot"], 2), ([], 2)]:
        status, *output = command(*args)
        assert status == expected
        assert "{run,fit,validate,test,predict,report}" in "".join(output)


@pytest.mark.parametrize(("severity", "status"), [("note", 0), ("warning", 0), ("error", 1)])
def test_only_an_error_fails(command, severity, status):
    finding = found("logs", "a", 1, severity)
    code, text, _ = command("report", "logs", "--json")
    assert (code, json.loads(text)) == (status, [store.to_record(finding)])


def test_the_run_that_began_last_hides_the_others_in_its_directory(command):
    found("logs", "old", 1)
    began("logs", "clean", 2)
    found("logs", "old", 3)
    status, text, _ = command("report", "logs")
    assert (status, "No findings" in text, "It broke." in text) == (0, True, False)
    unmarked = found("logs", "unmarked", 4)
    assert json.loads(command("report", "logs", "--json")[1]) == [store.to_record(unmarked)]


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_parent_gives_its_latest_run_by_time(command, protocol, request):
    root = f"{protocol}logs-[{uuid.uuid4().hex}]"
    if protocol:
        request.addfinalizer(fsspec.filesystem("memory").store.clear)
    found(f"{root}/version_9", "a", 1, summary="Old.")
    found(f"{root}/deep/version_1", "b", 3, summary="New.")
    found(f"{root}/version_10", "c", 2, summary="Old.")
    inner = ["deep/version_1", "deep/version_1/guard", "deep/version_1/guard/findings.jsonl"]
    for place in ["", *inner]:
        status, text, _ = command("report", f"{root}/{place}")
        assert (status, "New." in text, "Old." in text) == (1, True, False)


def test_what_cannot_be_read_exits_with_two(command):
    began("marker", "a", 1, version=2)
    found("lines", "a", 1)
    lines = Path("lines", store.FINDINGS_FILE)
    lines.write_text(lines.read_text().replace('"version": 1', '"version": 2'))
    Path("notes.txt").touch()
    expected = {
        "nowhere": "nowhere does not exist",
        "marker": "Upgrade",
        "lines": "Upgrade",
        "notes.txt": "is a file",
        "unheard-of://logs": "unheard-of",
    }
    for log_dir, words in expected.items():
        status, text, errors = command("report", log_dir, "--json")
        assert (status, text, words in errors) == (2, "", True), errors


def test_a_directory_with_no_run_says_so(command):
    status, text, errors = command("report", ".", "--json")
    assert (status, text, "no guarded run" in errors) == (2, "", True)


def test_files_that_a_crash_cut_off_cost_a_message(command):
    found("logs", "a", 1, summary="\x1b[2J")
    with Path("logs", store.FINDINGS_FILE).open("a") as file:
        file.write('{"version": 1, "che')
    Path("logs", store.RUN_FILE).write_text("{")
    status, text, errors = command("report", "logs")
    assert (status, errors.count("Skipped")) == (1, 2)
    assert r"\x1b[2J" in text


def test_the_installed_command_reports_without_torch():
    found("logs", "a", 1)
    script = Path(sys.executable).with_name("lightning-guard")
    call = [sys.executable, "-X", "importtime", script, "report", "logs"]
    result = subprocess.run(call, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "It broke." in result.stdout) == (1, True)
    assert "fsspec" in imported
    assert not imported & {"torch", "lightning", "numpy"}


def test_a_reader_that_leaves_early_changes_neither_the_status_nor_stderr():
    found("logs", "a", 1)
    reading, writing = os.pipe()
    os.close(reading)
    script = Path(sys.executable).with_name("lightning-guard")
    result = subprocess.run([script, "report", "logs"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, b"")
