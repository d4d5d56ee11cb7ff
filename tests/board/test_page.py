"""The saved page, opened as a file in headless Chromium."""

import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from playwright.sync_api import expect

from lightning_guard import Finding, verify_gradients
from lightning_guard.board.page import page
from lightning_guard.cli.report import report
from lightning_guard.findings.store import NewerFormatError
from tests.board import staging
from tests.board.staging import MARKUP, Spiking, Staged, guarded, stage
from tests.support import ROOT, quiet_trainer

STORED = ROOT / "tests/formats/v1/logs"
ENDINGS = "</script><script>document.title='ran'</script><!--<script></style></title>{data}"


@pytest.fixture
def saved(browser, tmp_path):
    """Open a directory's page, and fail on any script error or any request but for the file."""
    window, problems, requested = browser.new_page(), [], []
    window.on("pageerror", lambda error: problems.append(error))
    window.on("console", lambda message: problems.append(message.text))
    window.on("request", lambda request: requested.append(request.url))
    file = tmp_path / "report.html"

    def open_page(directory, by_command=True):
        if by_command:
            assert report(str(directory), as_json=False, html=str(file)) < 2
        else:
            file.write_text(page(str(directory)), encoding="utf-8")
        window.goto(file.as_uri())
        return window

    yield open_page
    window.close()
    assert not problems
    assert not [url for url in requested if not url.startswith((file.as_uri(), "data:"))]


def test_the_page_has_the_tabs_views_and_keeps_a_choice(saved):
    stage(".", "run", staging.stack)
    window = saved("run")
    expect(window.locator("#updates .takeaway")).to_contain_text("2 layers never moved")
    window.locator("#list button", has_text="Weights do not move").click()
    window.locator("[type=search]").first.fill("layers.1")
    window.reload()
    expect(window.locator("#detail h3")).to_have_text("Weights do not move")
    expect(window.locator("#heat-map .layer")).to_have_text(["layers.1.linear"])
    expect(window.locator("#memory")).to_be_hidden()


def test_a_remote_run_that_was_killed_while_writing_shows_its_spike(saved, tmp_path):
    guarded(".", "run", gradient_clip_val=10).fit(Spiking())
    (events,) = Path("run").glob("events.*")
    events.write_bytes(events.read_bytes()[:-5])
    fsspec.filesystem("memory").put("run", f"/{tmp_path.name}", recursive=True)
    window = saved(f"memory://{tmp_path.name}")
    expect(window.locator("#clipping .takeaway")).to_contain_text("1,234 before clipping, 10 after")
    expect(window.locator("#heat-map .takeaway")).to_contain_text("head, step 13")


def test_a_notebook_shows_the_report_as_text(browser):
    evidence = {"source": {"first_line": 1, "lines": [f"x = {MARKUP}"]}, "facts": {"Key": ENDINGS}}
    fields = {"summary": MARKUP, "file": "<b>.py", "line": 1, "evidence": evidence}
    finding = Finding(check="anomaly", severity="error", cause="domain", **fields)
    result = verify_gradients(torch.nn.Linear(2, 1), torch.randn(4, 2), lambda m, x: m(x).sum())
    window = browser.new_page()
    for shown in (result, finding):
        window.set_content(shown._repr_html_())
        assert window.text_content("body") == str(shown)
    assert window.locator("body *:not(pre, b)").count() == 0
    expect(window.locator("b", has_text="x = <img")).to_have_count(1)
    window.close()


def test_thinning_a_long_run_keeps_its_spike(saved):
    def write(outputs, trainer):
        for step in range(2500):
            norm = 1234.0 if step == 1000 else 1.0
            trainer.logger.log_metrics({"guard/anomaly/gradient_norm_max": norm}, step)

    stage(".", "run", write)
    window = saved("run")
    expect(window.locator("#clipping .takeaway")).to_contain_text("Largest shown: 1,234.")
    assert window.get_attribute("#clipping [data-series]", "d").count("L") < 1000


def test_two_optimizers_that_clip_by_value_share_a_line_of_peaks(saved):
    def write(outputs, trainer):
        scalars = {"anomaly/unclipped_norm_max": 50.0, "anomaly/gradient_norm_max": 1.0}
        for suffix in ("", "_optimizer_1"):
            scalars |= {f"clipping/norm_before{suffix}": 2.0, f"clipping/norm_after{suffix}": 1.0}
        trainer.logger.log_metrics({f"guard/{tag}": value for tag, value in scalars.items()}, 0)

    stage(".", "run", write)
    window = saved("run")
    keys = ["before", "before, optimizer 1", "largest of any", "after", "after, optimizer 1"]
    expect(window.locator("#clipping .key")).to_have_text(keys)
    expect(window.locator("#clipping .takeaway")).to_contain_text("50 before clipping")


def test_the_last_releases_run_opens_from_its_events_alone(saved):
    window = saved(shutil.copytree(STORED, "run", ignore=shutil.ignore_patterns("guard")), False)
    expect(window.locator("#list button")).to_have_count(2)
    expect(window.locator(".culprit")).to_contain_text("features.log()")
    expect(window.locator("#heat-map canvas")).to_be_visible()
    expect(window.locator("#memory [data-series=main]")).to_be_attached()


def test_without_a_logger_the_findings_are_shown_and_stay_text(saved, tmp_path):
    def write(outputs, trainer):
        source = {"first_line": 1, "lines": [ENDINGS]}
        evidence = {"source": source, "facts": {"Batch": MARKUP + "\ud800"}}
        fields = {"summary": ENDINGS, "file": ENDINGS, "line": 1, "evidence": evidence}
        outputs.store(staging.finding(outputs, **fields))

    quiet_trainer(Staged(write), max_steps=1).fit(BoringModel())
    (folder := tmp_path / "a&lt;b").mkdir()
    shutil.move("guard", folder)
    window = saved(folder)
    for place in (".summary", ".culprit", ".source header"):
        expect(window.locator(place)).to_contain_text(ENDINGS)
    expect(window.locator(".facts")).to_contain_text(MARKUP)
    expect(window).to_have_title("Guard: a&lt;b")
    expect(window.locator("main > .takeaway")).to_contain_text("no event files")
    expect(window.locator("h2:visible")).to_have_text(["Findings"])


def test_a_later_run_without_a_logger_is_the_one_that_is_shown(saved):
    stage(".", "run", staging.one_error)
    trainer = quiet_trainer(Staged(staging.nothing), max_steps=1, default_root_dir="run")
    trainer.fit(BoringModel())
    with open("run/guard/findings.jsonl", "a") as file:
        file.write('{"cut off": ')
    window = saved("run")
    expect(window.locator("#memory .badge")).to_have_text("earlier run")
    expect(window.locator("#list button")).to_have_count(0)
    expect(window.locator("#problem")).to_contain_text("Skipped line 2 of")


def test_a_directory_that_cannot_be_shown_says_why():
    with pytest.raises(FileNotFoundError, match="no guarded run"):
        page(".")
    Path("guard").mkdir()
    Path("guard/run.json").write_text('{"version": 99, "run_id": "a", "time": "2030-01-01"}')
    with pytest.raises(NewerFormatError):
        page(".")


def test_the_page_is_made_without_torch():
    program = (
        f"import sys; from lightning_guard.board.page import page; page({str(STORED)!r});"
        "print({'torch', 'lightning', 'pytorch_lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
