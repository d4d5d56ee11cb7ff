"""`lightning-guard run`, which replaces its process."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_guard.cli.main import main
from tests.support import ROOT

COMMAND = [Path(sys.executable).with_name("lightning-guard"), "run"]
ECHO = """
import json, sys
print(json.dumps([__name__, sys.argv, sys.path[0], input(), "torch" in sys.modules]))
sys.exit(7)
"""
TWO_RANKS = """
import os, pathlib, sys
import lightning as L
from tests.cli.models import QUIET, Model

os.chdir(sys.argv[1])
trainer = L.Trainer(**QUIET | {"devices": 2, "strategy": "ddp", "limit_val_batches": 0})
trainer.fit(Model(bad_row=5))
(guard,) = trainer.callbacks
state = guard.anomaly.skipped_batches, guard.anomaly.patience, guard.memory
pathlib.Path(f"rank{trainer.global_rank}").write_text(repr(state))
"""
BESIDE_THE_SCRIPT = """
def tell(finding):
    with open("told", "a") as file:
        print(finding.evidence["silence"], file=file)
"""


@pytest.mark.parametrize("target", [["sub/echo.py"], ["-m", "sub.echo"], ["--", "sub/echo.py"]])
def test_the_script_sees_what_it_would_under_python(target):
    Path("sub").mkdir()
    Path("sub/echo.py").write_text(ECHO)
    words = [*target, "--help", "-c", "a b", "--guard.memory=x", "", "--"]
    ours, plain = (
        subprocess.run([*launcher, *words], input="typed\n", capture_output=True, text=True)
        for launcher in (COMMAND, [sys.executable])
    )
    assert (ours.returncode, ours.stderr) == (7, "")
    assert json.loads(ours.stdout) == json.loads(plain.stdout)


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    Path("sitecustomize.py").write_text("print('mine')")
    Path("show.py").write_text("import sys; print(sys.path, sys.modules['sitecustomize'].__file__)")
    ours, plain = (
        subprocess.check_output(
            [*launcher, "show.py"], env=os.environ | {"PYTHONPATH": str(tmp_path)}
        )
        for launcher in (COMMAND, [sys.executable])
    )
    assert ours == b"mine\n" + plain  # the command itself is a Python program too


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 3), (signal.SIGTERM, -15)])
def test_a_signal_reaches_the_script(number, status):
    Path("wait.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))\n"
        "print(flush=True)\n"
        "time.sleep(60)\n"
    )
    with subprocess.Popen([*COMMAND, "wait.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == status


def test_the_variable_a_file_and_flags_reach_every_rank(monkeypatch):
    for folder in ("code", "outputs"):
        Path(folder).mkdir()
    Path("code/train.py").write_text(TWO_RANKS)
    Path("code/alerts.py").write_text(BESIDE_THE_SCRIPT)
    Path("mine.yaml").write_text("guard: {anomaly: {patience: 3}}")
    monkeypatch.setenv("LIGHTNING_GUARD", "long_run")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    sys.argv[1:] = ["run", "-c", "mine.yaml", "--guard.memory", "false"]
    sys.argv += ["--guard.notify=alerts.tell", *map(os.path.abspath, ("code/train.py", "outputs"))]
    process = multiprocessing.get_context("fork").Process(target=main)  # torch is imported here
    process.start()
    process.join()
    assert process.exitcode == 0
    assert [Path(f"outputs/rank{n}").read_text() for n in (0, 1)] == ["(1, 3, None)"] * 2
    assert Path("outputs/told").read_text() == "--guard.ignore+=bad_input\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["-m"], "Name a script"),
        (["trian.py"], "no script trian.py"),
        (["--epochs=3", "train.py"], "--epochs=3 is not one of our flags"),
        (["--guard.memory"], "needs a value"),
        (["--guard.memroy=false", "train.py"], "memroy"),
        (["--guard.anomaly.patience=0", "train.py"], "at least 1"),
        (["--guard.notify=nowhere.tell", "train.py"], "cannot be imported"),
        (["-c", "longrun", "train.py"], "long_run"),
    ],
)
def test_a_mistake_is_refused_before_the_script_starts(capsys, monkeypatch, words, message):
    monkeypatch.delattr(os, "execve")  # it would replace pytest
    Path("train.py").touch()
    sys.argv[1:] = ["run", *words]
    assert main() == 2
    assert message in capsys.readouterr().err


def test_help_lists_the_presets_and_the_flags(capsys):
    sys.argv[1:] = ["run", "--help"]
    assert main() == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("-m MODULE", "long_run", "--guard.update.on_finding"))
