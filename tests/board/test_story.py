"""What the tab and the saved page tell of a run's course, from real runs in headless Chromium."""

import re
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, Guard, ProgressCheck, read_findings
from lightning_guard.cli.report import report
from tests.board import serving, staging
from tests.board.looking import choose_run, hover, watching
from tests.board.staging import Staged, Unsteady, guarded

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard warning")
RUNS = 9
LONG = 3000


class PartlyTrained(Unsteady):
    def __init__(self):
        super().__init__()
        self.forgotten = nn.Sequential(*(nn.Linear(1, 1) for _ in range(25)))
        self.frozen = nn.Linear(1, 1).requires_grad_(False)
        self.net[1].unused = nn.Linear(1, 1)

    def loss(self, x):
        return super().loss(x) + self.forgotten(x[:, :1]).mean().square()


class TwoOptimizers(L.LightningModule):
    """Makes two global steps of each batch, and has a spike in batch 13."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.heads = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))

    def training_step(self, batch, batch_idx):
        for head, optimizer in zip(self.heads, self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(head(batch).mean() * (64 if batch_idx == 13 else 1))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(head.parameters(), lr=1e-6) for head in self.heads]


def light(**options):
    return Guard(gradient=False, memory=False, **options)


def train_with_a_stall(logs):
    reported = threading.Event()

    def stall(trainer, *_):
        assert trainer.global_step != 70 or reported.wait(serving.PATIENCE_SECONDS)

    def notify(finding):
        if finding.global_step == 70:  # on a busy machine another step may stall too
            reported.set()

    guard = light(progress=ProgressCheck(stall_seconds=0.5), notify=notify)
    hang = LambdaCallback(on_train_batch_start=stall)
    guarded(logs, "stalled", hang, guard=guard, max_epochs=3).fit(Unsteady())


def long_with_spikes(outputs, trainer):
    """With nineteen spikes, no sample of a third of the points would have them all."""
    if trainer.global_step == 30:
        for step in range(30, LONG):
            norm = 1.0 if step % 150 else 145.0 + step / 150
            scalars = {"guard/anomaly/unclipped_norm_max": norm, "val_loss": norm}
            trainer.logger.log_metrics(scalars, step)
        memory = staging.memory()
        memory["forecast"]["finishes_first"] = True
        outputs.record("memory", memory | {"steps": list(range(40))})


@pytest.fixture(scope="module")
def logs(browser, tmp_path_factory):
    logs = tmp_path_factory.mktemp("story")
    rolling = light(anomaly=AnomalyLocator(on_finding="skip", on_spike="rollback"))
    guarded(logs, "recovered", guard=rolling, max_epochs=6).fit(Unsteady((60, 140), bad_step=20))
    guarded(logs, "climbing", max_steps=66, max_epochs=-1).fit(Unsteady((60,)))
    first = guarded(logs, "resumed")
    first.fit(Unsteady())
    first.save_checkpoint(logs / "first.ckpt")
    guarded(logs, "resumed", max_epochs=2).fit(Unsteady(), ckpt_path=logs / "first.ckpt")
    train_with_a_stall(logs)
    guarded(logs, "partly", max_steps=70, max_epochs=-1).fit(PartlyTrained())
    guarded(logs, "two").fit(TwoOptimizers(), DataLoader(torch.ones(60, 1), 2))
    guarded(logs, "long", Staged(long_with_spikes), max_steps=30).fit(Unsteady())
    guarded(logs, "unwatched", guard=light(anomaly=False)).fit(Logging())
    with pytest.raises(KeyError):
        guarded(logs, "died", Staged(lambda _, t: t.global_step == 7 and {}[0])).fit(Unsteady())
    return logs


class Logging(Unsteady):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch))
        return loss


@pytest.fixture(scope="module")
def board(logs):
    with serving.tensorboard(f"--logdir={logs}") as board:
        serving.eventually(lambda: len(board.guard("runs")) == RUNS)
        yield board


@pytest.fixture(scope="module")
def tab(browser, board):
    with watching(browser, board) as tab:
        yield tab


def line_of(tab, panel, series):
    """Return the points of a line, in pixels."""
    path = tab.locator(f"{panel} [data-series='{series}']").first.get_attribute("d")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path)]


def x_of(tab, step, last):
    """Return where a step lies on the loss chart, whose axis must reach from 0 to `last`."""
    axis = tab.locator("#loss line.axis").first
    left, right = (float(axis.get_attribute(end)) for end in ("x1", "x2"))
    return pytest.approx(left + (right - left) * step / last, abs=0.2)


def test_a_run_that_recovered_says_so_and_marks_what_was_done(tab, logs):
    choose_run(tab, "recovered")
    headline = r"Rolled back 2 times, skipped \d batch(es)?; the loss ended at 0\.00\d+\."
    expect(tab.locator(".verdict h1")).to_have_text(re.compile(headline))
    expect(tab.locator(".verdict")).not_to_contain_text("is diverging")
    expect(tab.locator("main h2").first).to_have_text("Loss")
    keys = ["training", "val_loss", "NaN or inf", "guessing", "rolled back", "skip"]
    expect(tab.locator("#loss .key")).to_have_text(keys)
    assert float(tab.locator("#loss line.skip").first.get_attribute("x1")) == x_of(tab, 20, 240)

    findings = read_findings(logs / "recovered")
    rollbacks = [each for each in findings if "Rollback" in each.evidence["facts"]]
    bands = tab.locator("#loss g.rollback").all()
    for finding, band in zip(rollbacks, bands, strict=True):
        back_to = int(re.search(r"global step (\d+)", finding.evidence["facts"]["Rollback"])[1])
        expect(band).to_have_text(f"Rolled back from step {finding.global_step} to {back_to}")
        assert float(band.locator("rect").get_attribute("x")) == x_of(tab, back_to, 240)
    marked = tab.locator(".marker").evaluate_all("all => all.map(m => m.dataset.findings)")
    assert len("\n".join(marked).split("\n")) == len(findings)


def test_a_run_that_ended_in_mid_climb_says_that_it_did_not_recover(tab):
    choose_run(tab, "climbing")
    headline = r"Diverged at global step \d+ and did not recover; the loss ended at [\d.]+e\+\d+\."
    expect(tab.locator(".verdict h1")).to_have_text(re.compile(headline))
    points = line_of(tab, "#loss", "training")
    assert points[-1][1] == min(height for _, height in points)


def test_rollback_is_recommended_only_to_a_run_that_does_not_use_it(tab):
    for run, recommendations in [("climbing", 1), ("recovered", 0)]:
        choose_run(tab, run)
        tab.locator("#list button", has_text="Divergence").first.click()
        expect(tab.locator(".fix")).to_contain_text("the learning rate")
        expect(tab.locator(".fix", has_text="rollback")).to_have_count(recommendations)


def test_a_resumed_run_goes_on_from_the_loss_before_it(tab):
    choose_run(tab, "resumed")
    expect(tab.locator("#loss .takeaway")).to_contain_text("Resumed at step 40.")
    assert float(tab.get_attribute("#loss line.resume", "x1")) == x_of(tab, 40, 80)
    assert line_of(tab, "#loss", "before the resume")[-1][0] == x_of(tab, 39, 80)
    assert line_of(tab, "#loss", "training")[0][0] == x_of(tab, 40, 80)


def test_the_loss_is_drawn_up_to_a_crash_and_without_the_anomaly_check(tab):
    for run, points in [("died", 7), ("unwatched", 4)]:
        choose_run(tab, run)
        assert len(line_of(tab, "#loss", "training")) == points


def test_the_learning_and_progress_checks_have_their_tiles_and_views(tab):
    choose_run(tab, "stalled")
    expect(tab.locator(".tile.ok", has_text="Progress")).to_contain_text(", now over")
    expect(tab.locator("#progress .takeaway")).to_contain_text(re.compile("still for .* step 70"))
    assert float(tab.locator("#progress rect.taken").last.get_attribute("width")) > 10
    marks = tab.locator("#loss line.stall").all()
    assert x_of(tab, 70, 120) in [float(mark.get_attribute("x1")) for mark in marks]

    tile = tab.locator(".tile.ok", has_text="Learning").inner_text()
    assert float(re.search(r"Beats guessing \((.+)\)", tile)[1]) == pytest.approx(1, abs=0.3)
    said = tab.inner_text("#loss .takeaway")
    own, other = re.search(r"loss of (\S+) with their own targets, and (\S+)", said).groups()
    assert float(own) < float(other) / 2
    heights = [height for _, height in line_of(tab, "#loss", "training")]
    assert heights[-1] > float(tab.get_attribute("#loss .guess", "y1")) + 50


def test_the_table_has_each_runs_verdict_and_opens_a_run(tab):
    rows = tab.locator("#all-runs tr")
    expect(rows).to_have_count(RUNS)
    expect(rows.filter(has_text="climbing")).to_contain_text(re.compile("not recover.*divergence"))
    expect(rows.filter(has_text="The run died")).to_contain_text("died at step 7")
    rows.get_by_role("button", name="recovered").click()
    expect(tab.locator("#run-name")).to_have_text("recovered")
    expect(tab.locator("#all-runs [aria-current]")).to_contain_text("Rolled back 2 times")


def test_the_saved_page_has_the_table_and_the_story_and_is_announced(browser, logs, capsys):
    assert report(str(logs), as_json=False, html="report.html") == 1
    said = capsys.readouterr()
    assert f"Wrote report.html, with the run in {logs / 'died'}, and the verdicts" in said.err
    assert re.search(r"recovered: .* Rolled back 2 times", said.out)
    page = browser.new_page()
    page.goto(Path("report.html").absolute().as_uri())
    expect(page.locator("#all-runs tr")).to_have_count(RUNS)
    expect(page.locator("#all-runs [aria-current]")).to_contain_text("The run died")
    report(str(logs / "recovered"), as_json=False, html="report.html")
    page.reload()
    expect(page.locator(".verdict h1")).to_contain_text("Rolled back 2 times")
    expect(page.locator("#loss g.rollback")).to_have_count(2)
    expect(page.locator("#loss [data-series=val_loss]")).to_be_attached()
    expect(page.locator("#all-runs")).to_be_hidden()
    page.close()


def test_the_charts_keep_every_spike_of_a_run_that_tensorboard_samples(tab):
    choose_run(tab, "long")
    expect(tab.locator("#clipping .takeaway")).to_contain_text("Largest shown: 164.")
    for panel, series in [("#clipping", "norm"), ("#loss", "val_loss")]:
        heights = [height for _, height in line_of(tab, panel, series)]
        assert sum(height < min(heights) + 20 for height in heights) == 19
        assert len(heights) <= 1000


def test_a_finished_run_is_not_told_that_it_should_finish_first(tab):
    choose_run(tab, "long")
    outlook = tab.locator("#memory .takeaway")
    expect(outlook).to_contain_text("At step 39, 20 min into the run")
    expect(outlook).to_contain_text("67 min away, and the run finished before that.")
    expect(tab.locator("#memory [data-series=forecast]")).to_have_count(0)


@pytest.mark.parametrize(
    ("panel", "unused"), [("#heat-map", "with no gradient"), ("#updates", "never moved")]
)
def test_layers_that_are_not_trained_are_drawn_and_can_all_be_named(tab, panel, unused):
    choose_run(tab, "partly")
    expect(tab.locator(f"{panel} h3")).to_have_text("By layer (29 layers)")
    takeaway = tab.locator(f"{panel} .takeaway")
    expect(takeaway).to_contain_text(re.compile(f"1 layer {unused}[a-z ]*: net.1.unused"))
    expect(takeaway).to_contain_text("1 layer frozen: frozen.")
    expect(takeaway).to_contain_text("25 layers in no optimizer: forgotten.0,")
    hover(tab.locator(f"{panel} .frame"), 0.5, 0.5)
    expect(tab.locator("#tooltip dd")).to_have_text("in no optimizer")
    expect(takeaway).not_to_contain_text("forgotten.24")
    takeaway.get_by_role("button", name="and 19 more").click()
    expect(takeaway).to_contain_text("forgotten.24")


def test_a_findings_parameters_can_all_be_named(tab):
    choose_run(tab, "partly")
    tab.locator("#list button", has_text="Weights in no optimizer").click()
    tab.locator("#detail").get_by_role("button", name="and 46 more").press("Enter")
    expect(tab.locator(".facts")).to_contain_text("forgotten.24.bias")
    expect(tab.locator("#detail").get_by_role("button", name="show fewer")).to_be_focused()


def test_a_finding_has_one_step_in_the_list_the_detail_and_the_chart(tab, logs):
    choose_run(tab, "partly")
    [finding] = [each for each in read_findings(logs / "partly") if each.cause == "not_optimized"]
    step = f"global step {finding.global_step}"
    tab.locator("#list button", has_text="Weights in no optimizer").click()
    expect(tab.locator("#list [aria-pressed=true] .step")).to_have_text(step)
    expect(tab.locator("#detail .when")).to_contain_text(f"{step} ·")
    expect(tab.locator(".marker[aria-pressed=true]")).to_have_accessible_name(re.compile(step))


def test_the_charts_count_global_steps_with_several_optimizers(tab):
    choose_run(tab, "two")
    expect(tab.locator("#heat-map .takeaway")).to_have_text("Largest: 64 in heads.0, step 26.")
    assert line_of(tab, "#loss", "training 2")[-1][0] == x_of(tab, 58, 60)


def test_the_axes_end_where_the_run_ends(tab):
    choose_run(tab, "partly")  # the last column of its update sizes would reach to step 96
    for panel in ("#loss", "#heat-map", "#clipping", "#updates"):
        axis = tab.locator(f"{panel} text[text-anchor=middle].label").all_text_contents()
        assert 60 <= int(axis[-1]) <= 70
    hover(tab.locator("#updates .frame"), 0.99, 0.01)
    expect(tab.locator("#tooltip dt")).to_contain_text("step 64")


def test_an_open_tab_makes_tensorboard_print_no_warning(tab, board):
    """The browser hides a 304 from the page, so one is also asked for by hand."""
    choose_run(tab, "two")
    ask_twice = """async () => {
        const tag = (await fetch("runs")).headers.get("ETag");
        return (await fetch("runs", {headers: {"If-None-Match": tag}})).status;
    }"""
    assert tab.evaluate(ask_twice) == 304
    assert "Content-Type" not in board.log.read_text()
