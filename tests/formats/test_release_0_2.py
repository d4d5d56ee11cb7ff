"""What release 0.2 stored beyond the first samples must open whole. Never write these files again.

Commit f173cad wrote them while it trained `recovering_run.py`, with rollback for NaN and spikes.
Its host name and its folder were masked as `host` and `/project`.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_guard import Guard, GuardCLI, read_findings, replay
from lightning_guard.cli.main import main
from lightning_guard.findings.store import to_record
from lightning_guard.findings.stored_run import read_run
from tests.board.serving import eventually, tensorboard
from tests.formats.configs import fit_from
from tests.formats.recovering_run import LEAP, RATE, STEPS, Recovering, loader
from tests.support import quiet_trainer

FOLDER = Path(__file__).parent / "release_0_2"
LOGS = FOLDER / "logs"
CAUSES = ["verified", "domain", "not_optimized", "spike", *["divergence"] * 3]


def within(stored, loaded):
    """Return the part of `loaded` that `stored` has keys for, since later releases add others."""
    if isinstance(stored, dict):
        return {key: within(value, loaded[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [within(*pair) for pair in zip(stored, loaded, strict=True)]
    return loaded


def stored_findings():
    return [json.loads(line) for line in (LOGS / "guard/findings.jsonl").read_text().splitlines()]


def test_findings():
    stored, findings = stored_findings(), read_findings(LOGS)
    assert [finding.cause for finding in findings] == CAUSES
    assert within(stored, [to_record(finding) for finding in findings]) == stored
    assert "0.125 times the scheduled one" in str(findings[-1])


def test_the_status_of_the_run():
    stored, run = json.loads((LOGS / "guard/run.json").read_text()), read_run(str(LOGS))
    assert within(stored, run.status.to_record()) == stored
    assert (run.unreadable, len(run.findings)) == ([], len(CAUSES))


def test_the_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lightning-guard", "report", str(LOGS), "--fail-on=warning"])
    with pytest.raises(SystemExit, match="1"):
        sys.exit(main())
    printed = capsys.readouterr().out
    assert "update/not_optimized" in printed
    assert "anomaly/divergence" in printed


def test_bundle():
    finding = replay(FOLDER / "bundle.pt", Recovering())
    assert (finding.cause, finding.op) == ("domain", "log")
    assert (finding.batch_idx, finding.samples) == (2, [1])


def test_a_checkpoints_state_is_loaded_whole():
    [stored] = torch.load(FOLDER / "checkpoint.ckpt", weights_only=True)["callbacks"].values()
    guard = Guard()
    guard.load_state_dict(stored)
    assert within(stored, guard.state_dict()) == stored


def test_a_resumed_run_keeps_its_counts_and_its_lowered_rate():
    guard, rates = Guard(anomaly={"on_finding": "rollback", "on_spike": "rollback"}), []

    class Resumed(Recovering):
        def on_train_start(self):
            [optimizer] = self.trainer.optimizers
            optimizer.register_step_post_hook(
                lambda *_: rates.append(optimizer.param_groups[0]["lr"])
            )

    trainer = quiet_trainer(guard, max_steps=STEPS + 4)
    trainer.fit(Resumed(), loader(), ckpt_path=FOLDER / "checkpoint.ckpt")
    assert rates == pytest.approx([RATE * LEAP * 0.5**3] * 4)
    assert (guard.anomaly.rollbacks, guard.anomaly.skipped_batches) == (3, 4)
    assert guard.findings[: len(CAUSES)] == read_findings(LOGS)


def test_the_tabs_events():
    shutil.copytree(LOGS, "runs/stored", ignore=shutil.ignore_patterns("guard"))
    with tensorboard("--logdir", "runs") as board:
        eventually(lambda: board.guard("run", name="stored")["verdict"]["state"] == "finished")
        view = board.guard("run", name="stored")
        maps = [board.guard(kind, name="stored") for kind in ("layers", "updates")]
    assert within(stored_findings(), view["findings"]) == stored_findings()
    assert view["anomaly"]["skipped_batches"] == 4
    assert list(view["anomaly"]["repeats"].values()) == [1, 3, 1, 1, 1]
    assert view["memory"]["processes"]["main"]
    assert view["scalars"]["series"]["gradient_norm_max"]
    assert all("head" in each["names"] for each in maps)


@pytest.mark.parametrize(("cli", "name"), [(GuardCLI, "guard_cli"), (LightningCLI, "stock_cli")])
def test_a_saved_config(cli, name, monkeypatch):
    config = FOLDER / f"{name}.yaml"
    trainer, guard = fit_from(config, cli, monkeypatch)
    assert trainer.global_step == 1
    stored = yaml.safe_load(config.read_text())
    stored = stored.get("guard") or stored["trainer"]["callbacks"][0]["init_args"]
    for check in ("anomaly", "gradient", "update", "memory"):
        options = stored[check].get("init_args", stored[check])
        options.pop("enabled", None)
        loaded = {option: getattr(getattr(guard, check), option) for option in options}
        assert loaded | {"ignore": list(loaded["ignore"])} == options
