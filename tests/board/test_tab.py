"""The tab in headless Chromium, against a real TensorBoard."""

import runpy
from contextlib import contextmanager

import pytest
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from torch.utils.data import DataLoader

from lightning_guard import GradientMeanCheck, Guard, GuardWarning, read_findings
from tests.board import serving, staging
from tests.board.screenshot import TOUR
from tests.board.staging import MARKUP, stage
from tests.support import quiet_trainer

expect.set_options(timeout=30_000)


@contextmanager
def watching(browser, board):
    """Open the tab, and fail on any script error or any request that leaves the server."""
    page = browser.new_page(viewport={"width": 1440, "height": 1800})
    problems, requested, messages = [], [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: messages.append(message))
    yield serving.open_tab(page, board)
    page.close()
    assert not problems
    ours = [m for m in messages if "lightning_guard/static" in m.location["url"]]
    assert not [message.text for message in ours if message.type == "error"]
    assert not [url for url in requested if not url.startswith((board.url, "data:", "blob:"))]


@pytest.fixture(scope="module")
def logs(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("tour")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("PL_GLOBAL_SEED", "0")  # so that the tour's own setting is undone
        patch.setenv("PL_SEED_WORKERS", "0")
        with pytest.warns(GuardWarning):
            runpy.run_path(str(TOUR), run_name="__main__")
    logs = root / "lightning_logs"
    for write in (staging.nothing, staging.crowded, staging.markup, staging.large):
        stage(logs, write.__name__, write)
    stage(logs, "shared", staging.one_error)
    stage(logs, "shared", staging.nothing)
    for name, seconds, clip in [("healthy", 60, 1), ("unchecked", 0, None)]:
        logger = TensorBoardLogger(logs, name="", version=name)
        trainer = quiet_trainer(
            Guard(gradient=GradientMeanCheck(max_seconds=seconds)),
            logger=logger,
            max_steps=20,
            gradient_clip_val=clip,
        )
        trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 64), 8))
    return logs


@pytest.fixture(scope="module")
def tab(browser, logs):
    with serving.tensorboard(f"--logdir={logs}") as board:
        serving.eventually(lambda: len(board.guard("runs")) == 8)
        with watching(browser, board) as tab:
            yield tab


@pytest.fixture
def tour(tab, logs):
    """Show the tour, and return its findings by cause."""
    tab.select_option("#runs", "version_0")
    expect(tab.locator(".verdict")).to_be_visible()
    return {finding.cause: finding for finding in read_findings(logs / "version_0")}


def hover(element, across, down):
    box = element.bounding_box()
    element.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])


def ends(tab, panel, series):
    """Return the heights on the screen of a line's top and bottom; lower numbers are higher."""
    line = tab.locator(f"{panel} [data-series='{series}']")
    return line.evaluate("line => { const {y, height} = line.getBBox(); return [y, y + height] }")


def test_the_tour_opens_on_its_nan_with_line_samples_path_and_fix(tab, tour):
    nan = tour["domain"]
    expect(tab.locator(".verdict h1")).to_contain_text("error")
    expect(tab.locator(".tile.error, .tile.warning")).to_have_count(3)
    tab.locator(".tile", has_text="Anomalies").click()
    expect(tab.locator(".culprit")).to_have_text(f"{nan.line}log_power = power.log()")
    expect(tab.locator(".fix")).to_contain_text(nan.hint.replace("`", ""))
    expect(tab.locator(".facts")).to_contain_text(f"{nan.samples[-1]} of the batch")
    hops = [hop["op"] for hop in nan.evidence["path"]]
    expect(tab.locator(".path strong")).to_have_text([*hops, "the loss"])
    assert hops[0] == "log"


def test_the_timeline_and_the_list_choose_a_finding(tab, tour):
    tab.locator(".marker[data-findings*=sum_reduction]").click()
    expect(tab.locator(".culprit")).to_contain_text('reduction="sum"')
    expect(tab.locator("#list [aria-pressed=true]")).to_contain_text("A sum, not a mean")
    tab.locator("#list button", has_text="Retained objects").press("Enter")
    expect(tab.locator("#detail")).to_contain_text("heard")
    expect(tab.locator(".marker[aria-pressed=true]")).to_have_count(1)


def test_the_tours_charts_show_its_bugs(tab, tour):
    assert ends(tab, "#gradient", "error")[0] < ends(tab, "#gradient", "tolerance")[0]
    assert ends(tab, "#clipping", "before")[0] < ends(tab, "#clipping", "after")[0]
    assert ends(tab, "#memory", "forecast")[0] < ends(tab, "#memory", "total")[0]
    legend = ["main", "workers", "train", "validation"]
    expect(tab.locator("#memory figure").first.locator(".key")).to_contain_text(legend)
    expect(tab.locator("#heat-map h3")).to_have_text("By layer (17 layers)")
    hover(tab.locator("#gradient svg").last, 0.92, 0.5)
    largest = tour["sum_reduction"].evidence["table"][-1]
    expect(tab.locator("#tooltip strong")).to_have_text(f"Batch size {largest['size']}")
    shown = float(tab.inner_text("#tooltip dd"))
    assert shown == pytest.approx(largest["gradient_norm"], rel=0.01)


def test_a_healthy_run_reads_as_healthy(tab):
    tab.select_option("#runs", "healthy")
    expect(tab.locator(".verdict h1")).to_have_text("No problems found")
    expect(tab.locator(".tile.ok")).to_have_count(4)
    assert ends(tab, "#gradient", "error")[0] > ends(tab, "#gradient", "tolerance")[1]


def test_a_check_that_could_not_run_is_not_shown_as_passed(tab):
    tab.select_option("#runs", "unchecked")
    expect(tab.locator(".verdict h1")).to_have_text("No problems found, but 1 check could not run")
    expect(tab.locator(".tile.note")).to_have_text("iGradient meanNot checked")


def test_an_unclipped_run_shows_its_norm_alone(tab):
    tab.select_option("#runs", "unchecked")
    expect(tab.locator("#clipping h3")).to_have_text("Whole gradient")
    expect(tab.locator("#clipping [data-series]")).to_have_count(1)
    expect(tab.locator(".tile", has_text="Clipping")).to_contain_text("Off")


def test_panels_without_data_say_how_to_get_some(tab):
    tab.select_option("#runs", "nothing")
    advice = ["No findings", "AnomalyLocator", "gradient_clip_val", "MeanCheck", "MemoryTracker"]
    expect(tab.locator("main .empty")).to_contain_text(advice)
    expect(tab.locator(".tile.idle")).to_have_count(4)


def test_one_spike_among_a_hundred_million_cells_is_found(tab):
    tab.select_option("#runs", "large")
    takeaway = tab.locator("#heat-map .takeaway")
    expect(takeaway).to_contain_text("4100 in blocks.153.out, steps 31,232 to 31,743")
    expect(takeaway).to_contain_text("First non-finite: blocks.153.out, steps 77,312 to 77,823")
    red_pixels = """canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return new Uint32Array(data.buffer).filter(pixel => pixel === 0xff303bff).length
    }"""
    assert tab.locator("canvas").evaluate(red_pixels) == 1
    tab.fill("[type=search]", "Blocks.153.")
    expect(tab.locator("#heat-map h3")).to_have_text("By layer (4 of 1,000 layers)")
    hover(tab.locator("canvas"), 0.314, 0.4)
    expect(tab.locator("#tooltip")).to_have_text("blocks.153.outsteps 31,232 to 31,7434100")
    tab.fill("[type=search]", "")


def test_the_forecast_ends_on_the_limit(tab):
    tab.select_option("#runs", "large")
    outlook = "4 GB of 8 GB in use, growing by 60 MB a minute. That reaches the limit in 67 min."
    expect(tab.locator("#memory .takeaway")).to_have_text(outlook)
    limit = float(tab.get_attribute("#memory .limit", "y1"))
    assert ends(tab, "#memory", "forecast")[0] == pytest.approx(limit, abs=0.1)


def test_findings_at_one_step_share_a_marker_that_visits_them_in_turn(tab):
    tab.select_option("#runs", "crowded")
    expect(tab.locator(".verdict h1")).to_have_text("60 warnings")
    expect(tab.locator("#list button")).to_have_count(60)
    seen = set()
    for _ in range(3):
        tab.locator(".marker", has_text="60").click()
        seen.add(tab.inner_text("#detail .summary"))
    assert len(seen) == 3


def test_users_strings_stay_text(tab):
    tab.select_option("#runs", "markup")
    for place in (".verdict p", ".summary", ".fix", ".culprit", ".origin", "#heat-map .takeaway"):
        expect(tab.locator(place)).to_contain_text(MARKUP)
    hover(tab.locator("canvas"), 0.5, 0.5)
    expect(tab.locator("#tooltip")).to_contain_text(MARKUP)
    expect(tab.locator(".facts")).to_contain_text(r"\u001b[2J")
    expect(tab.locator("img, b, u, a")).to_have_count(0)


def test_an_earlier_runs_error_does_not_count_against_this_one(tab):
    tab.select_option("#runs", "shared")
    expect(tab.locator("#memory .badge")).to_have_text("earlier run")
    expect(tab.locator("#list button")).to_have_count(0)
    tab.get_by_label("Include earlier runs").check()
    expect(tab.locator("#detail .summary")).to_have_text("An old NaN.")
    expect(tab.locator(".verdict h1")).to_have_text("No results yet")
    tab.get_by_label("Include earlier runs").uncheck()


@pytest.mark.parametrize(("theme", "ink"), [("Dark", "233, 235, 239"), ("Light", "28, 35, 48")])
def test_the_tab_follows_tensorboards_theme(tab, theme, ink):
    serving.choose_theme(tab.page, theme)
    expect(tab.locator(".verdict h1")).to_have_css("color", f"rgb({ink})")


def test_an_open_tab_follows_a_run_from_its_start(browser, tmp_path):
    def train_while_watched(outputs, trainer):
        if trainer.global_step == 1:
            outputs.flush()
            expect(tab.locator(".verdict h1")).to_have_text("No results yet")
        else:
            staging.one_error(outputs, trainer)
            expect(tab.locator(".verdict h1")).to_have_text("1 error")

    with serving.tensorboard(f"--logdir={tmp_path}") as board, watching(browser, board) as tab:
        expect(tab.locator("#welcome")).to_be_visible()
        expect(tab.locator("#welcome")).to_contain_text("Trainer(callbacks=[Guard()])")
        stage(tmp_path, "live", train_while_watched, steps=2)
        expect(tab.locator("#detail .summary")).to_have_text("An old NaN.")
