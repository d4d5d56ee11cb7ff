import sys
from itertools import permutations
from pathlib import Path

import pytest
import yaml
from jsonargparse import Namespace

from lightning_guard import Guard, GuardCLI
from tests.cli.models import Model, build, config, refusal, settings
from tests.conftest import ACCELERATORS
from tests.support import ROOT, alarms

CONFIGS = ROOT / "configs"
PRESETS = sorted(path for path in CONFIGS.glob("*.yaml") if path.stem != "stock_cli")


def leaves(section, prefix=""):
    for key, value in section.items():
        yield from (
            leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_preset_runs_on_top_of_the_users_config(preset):
    accelerator = yaml.safe_load(preset.read_text()).get("trainer", {}).get("accelerator", "cpu")
    if accelerator not in ACCELERATORS:
        pytest.skip(f"this machine has no {accelerator}")
    trainer = {"callbacks": [{"class_path": "ModelSummary"}]}
    mine = config("mine.yaml", trainer=trainer, model={"sparse": preset.stem == "sparse"})
    cli = build(mine, f"--config={preset}")
    cli.trainer.fit(cli.model)
    assert cli.trainer.global_step == 4
    assert alarms(cli.guard.findings) == []
    assert [type(callback).__name__ for callback in cli.trainer.callbacks[:2]] == [
        "ModelSummary",
        "Guard",
    ]


def test_a_later_preset_changes_only_what_it_names():
    parser = build().parser
    for pair in permutations(PRESETS, 2):
        expected = parser.get_defaults().guard
        for preset in pair:
            expected.update(Namespace(dict(leaves(yaml.safe_load(preset.read_text())["guard"]))))
        assert parser.parse_args([f"--config={preset}" for preset in pair]).guard == expected


def test_a_preset_is_found_by_its_name_unless_a_file_has_it(monkeypatch):
    assert build("-c", "long_run").guard.anomaly.patience == 25
    monkeypatch.setattr(sys, "argv", ["train.py", "--config=strict"])
    assert GuardCLI(Model, run=False).guard.update.on_finding == "raise"
    assert sys.argv == ["train.py", "--config=strict"]
    sys.argv.pop()
    assert build(config("long_run", guard={"anomaly": {"patience": 2}})).guard.anomaly.patience == 2


def test_everyday_spells_out_the_defaults():
    assert settings(build(f"--config={CONFIGS}/everyday.yaml").guard) == settings(Guard())


def test_the_stock_preset_is_refused_where_it_would_add_a_second_guard(capsys):
    assert "two Guard" in refusal(capsys, f"--config={CONFIGS}/stock_cli.yaml")


def test_a_config_as_windows_saves_it(capsys):
    text = "guard:\r\n  anomaly:\r\n    max_bundle_mb: 1e-3\r\n  memory: False\r\n"
    Path("mine.yaml").write_bytes(text.encode("utf-8-sig"))
    guard = build("--config=mine.yaml").guard
    assert (guard.anomaly.max_bundle_mb, guard.memory) == (0.001, None)
    Path("mine.yaml").write_bytes(text.encode("utf-16"))
    assert "utf-8" in refusal(capsys, "--config=mine.yaml").lower()


def test_the_flags_for_exact_accumulation_and_rollback():
    flags = "--guard.exact_accumulation=true", "--guard.anomaly.on_finding=rollback"
    cli = build(*flags, "--guard.anomaly.lr_backoff=0.3")
    cli.trainer.fit(cli.model)
    assert (cli.guard.exact_accumulation, cli.guard.anomaly.lr_backoff) == (True, 0.3)
