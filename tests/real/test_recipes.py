"""The scripts and commands of docs/recipes.md, as a reader would run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.real_models

SECTIONS = dict(
    re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/recipes.md").read_text())
)
UNCHECKED_GRADIENTS = ("neuralforecast", "chemprop")


@pytest.mark.parametrize("library", [name for name, text in SECTIONS.items() if "```sh" in text])
def test_a_recipe_runs_guarded_and_quietly(library):
    for script, name in re.findall(
        r"(?s)```(?:py|yaml)\n(# (\S+).*?)```", "".join(SECTIONS.values())
    ):
        Path(name).write_text(script)
    rows = [f"{'C' * n}{end},{n / 4}" for n in range(1, 21) for end in ("", "O", "N", "Cl")]
    Path("molecules.csv").write_text("\n".join(["smiles,size", *rows]))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    commands = re.search(r"(?s)```sh\n(.*?)```", SECTIONS[library])[1]
    result = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    assert ("gradient/not_checked" in result.stderr) == (library in UNCHECKED_GRADIENTS)
    assert re.search("Passed: anomaly|no problems found|Ignores causes: anomaly", result.stderr)
    assert not re.search(r"lightning_guard (warning|error)|DegradedWarning", result.stderr)
    saved = [*Path().rglob("saved/*"), *Path().rglob("*.pt")]
    assert [path for path in saved if b"lightning_guard" in path.read_bytes()] == []
