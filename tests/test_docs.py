"""The docs' snippets and commands run, and the docs leave out no option, cause or name."""

import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import lightning_guard
from lightning_guard.checks.anomaly.check import AnomalyCause
from lightning_guard.checks.gradient.verdict import GradientCause
from lightning_guard.checks.learning.check import LearningCause
from lightning_guard.checks.memory.verdict import MemoryCause
from lightning_guard.checks.update.check import UpdateCause
from tests import causes_page
from tests.support import ROOT, alarms

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
PAGE_OF = {
    "Guard": "guard",
    "AnomalyLocator": "anomalies",
    "GradientMeanCheck": "gradients",
    "UpdateCheck": "updates",
    "LearningCheck": "learning",
    "ProgressCheck": "hangs",
    "MemoryTracker": "memory",
    "Finding": "findings",
}
OPEN_WITH_A_GUARDS_REPORT = ("gradients", "updates", "learning", "memory")
TRAIN_SCRIPT = """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_guard import GuardCLI

cli = {}(BoringModel, seed_everything_default=0)
"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def without_figures(report):
    """Keep a report's words. Its figures, file and forecast depend on where it was made."""
    report = re.sub(r"(?m)^  Forecast.*(\n {12}.*)*|\S+\.py\b|[\d.]*\d( [kMG]B)?", "", report)
    return "\n".join(" ".join(line.split()) for line in report.splitlines())


@pytest.mark.filterwarnings("ignore:lightning_guard (error|warning)")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_snippets_run(page, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["snippets.py"])
    Path("snippets.py").write_text("\n".join(blocks(page.read_text(), "python")))
    names = runpy.run_path(str(Path("snippets.py").resolve()))  # linecache goes by the name
    if page.stem in OPEN_WITH_A_GUARDS_REPORT:
        reports = "\n".join(map(str, alarms(names["guard"].findings)))
        shown, real = map(without_figures, (blocks(page.read_text(), "text")[0], reports))
        assert [line for line in shown.splitlines() if line not in real.replace("\n", " ")] == []


@pytest.mark.parametrize("command", re.findall(r"(?m)^python (train\.py (?:.*\\\n)*.*)", TEXT))
def test_command_lines_run(command, monkeypatch):
    Path("train.py").write_text(
        TRAIN_SCRIPT.format("GuardCLI" if "configs/" in command else "LightningCLI")
    )
    Path("my_config.yaml").write_text(blocks(TEXT, "yaml")[0])
    shutil.copytree(ROOT / "configs", "configs")
    flags = ["--trainer.max_steps=1", "--trainer.accelerator=cpu"]
    monkeypatch.setattr(sys, "argv", [*shlex.split(command.replace("\\\n", "")), *flags])
    trainer = runpy.run_path("train.py")["cli"].trainer
    assert trainer.global_step == 1
    ours = [*trainer.callbacks, trainer.precision_plugin]
    assert any(type(part).__module__.startswith("lightning_guard") for part in ours)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_files_and_make_targets_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [
                heading.lower().replace(" ", "-").replace("'", "") for heading in headings
            ]
    for path in re.findall(r"\b(?:examples|benchmarks|configs)/\w+\.\w+", text):
        assert (ROOT / path).exists(), path
    makefile = (ROOT / "Makefile").read_text()
    for target in re.findall(r"(?m)(?:`|^)make ([a-z-]+)(?=`| +#|$)", text):
        assert re.search(rf"(?m)^(\S+ )*{target}( \S+)*:", makefile), target


def test_make_runs_the_benchmarks_that_the_docs_name():
    dry_run = ["make", "--dry-run", "READY=", "bench", "hardware"]
    commands = subprocess.check_output(dry_run, cwd=ROOT, text=True)
    scripts = re.compile(r"benchmarks/\w+\.py")
    assert set(scripts.findall(TEXT)) == set(scripts.findall(commands))


@pytest.mark.parametrize("name", PAGE_OF)
def test_every_option_is_documented(name):
    page = (ROOT / "docs" / f"{PAGE_OF[name]}.md").read_text()
    options = inspect.signature(getattr(lightning_guard, name)).parameters
    assert [option for option in options if f"`{option}`" not in page] == []


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("anomalies", get_args(AnomalyCause)),
        ("gradients", get_args(GradientCause)),
        ("updates", get_args(UpdateCause)),
        ("learning", get_args(LearningCause)),
        ("memory", get_args(MemoryCause)),
        ("guard", lightning_guard.__all__),
    ],
)
def test_every_cause_and_public_name_is_documented(page, words):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [word for word in words if f"`{word}`" not in text] == []


def test_the_page_of_causes_says_what_the_code_says():
    assert causes_page.PAGE.read_text() == causes_page.page(), "Run `make causes`."


def test_the_rule_in_the_architecture_is_the_real_one():
    [shown] = blocks((ROOT / "docs" / "architecture.md").read_text(), "py")
    assert shown == (ROOT / "lightning_guard/checks/update/rules/replicas_diverged.py").read_text()
