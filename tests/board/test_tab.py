"""The tab in headless Chromium, against a real TensorBoard."""

import re
import runpy
from dataclasses import replace

import pytest
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from torch.utils.data import DataLoader

from lightning_guard import GradientMeanCheck, Guard, GuardWarning, read_findings
from lightning_guard.findings import store
from tests.board import serving, staging
from tests.board.looking import WIDE, choose_run, hover, watching
from tests.board.screenshot import TOUR
from tests.board.staging import MARKUP, Spiking, Staged, guarded, stage
from tests.support import quiet_trainer

LONG_NAMES = [f"a_sweep_over_{'many_options_' * 5}/lr={lr}&warm up=5%/version_0" for lr in (1, 2)]


def one_error_at_step_five(outputs, trainer):
    if trainer.global_step == 5:
        outputs.store(staging.finding(outputs, summary="Before the restart."))


def crash_at_step_five(outputs, trainer):
    if trainer.global_step == 5:
        raise KeyError(MARKUP)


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
    for write in (staging.nothing, staging.crowded, staging.markup, staging.large, staging.stack):
        stage(logs, write.__name__, write)
    for name in LONG_NAMES:
        stage(logs, name, staging.stack)
    stage(logs, "growing", staging.stack)
    guarded(logs, "manual").fit(Spiking(is_manual=True))
    for way in ("norm", "value"):
        guarded(logs, way, gradient_clip_val=10, gradient_clip_algorithm=way).fit(Spiking())
    first = guarded(logs, "resumed", Staged(one_error_at_step_five), gradient_clip_val=10)
    first.fit(Spiking())
    first.save_checkpoint(root / "first.ckpt")
    second = guarded(logs, "resumed", gradient_clip_val=20, max_epochs=2)
    second.fit(Spiking(), ckpt_path=root / "first.ckpt")
    plain = TensorBoardLogger(logs, name="", version="plain")
    quiet_trainer(logger=plain, max_steps=1).fit(BoringModel())
    stage(logs, "shared", staging.one_error)
    stage(logs, "shared", staging.nothing)
    with pytest.raises(KeyError):
        guarded(logs, "crashed", Staged(crash_at_step_five)).fit(Spiking())
    guarded(logs, "overwritten").fit(Spiking())
    plain = TensorBoardLogger(logs, name="", version="overwritten")
    quiet_trainer(logger=plain, max_steps=1).fit(BoringModel())
    for name, seconds, clip in [("healthy", 60, 1), ("unchecked", 0, None)]:
        logger = TensorBoardLogger(logs, name="", version=name)
        trainer = quiet_trainer(
            Guard(
                gradient=GradientMeanCheck(max_seconds=seconds), learning=not clip, memory=not clip
            ),
            logger=logger,
            max_steps=200 if clip else 2,
            gradient_clip_val=clip,
        )
        trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 1600), 8))
    return logs


@pytest.fixture(scope="module")
def board(logs):
    with serving.tensorboard(f"--logdir={logs}") as board:
        serving.eventually(lambda: len(board.guard("runs")) == 18 and board.guard("unguarded"))
        yield board


@pytest.fixture(scope="module")
def shared_tab(browser, board):
    with watching(browser, board) as tab:
        yield tab


@pytest.fixture
def tab(shared_tab):
    yield shared_tab
    shared_tab.page.set_viewport_size(WIDE)
    shared_tab.page.evaluate("location.hash = location.hash.replace(/&guard.filter=[^&]*/, '')")


@pytest.fixture
def tour(tab, logs):
    """Show the tour, and return its findings by cause."""
    choose_run(tab, "version_0")
    return {finding.cause: finding for finding in read_findings(logs / "version_0")}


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
    expect(tab.locator(".facts")).to_contain_text(nan.evidence["silence"])
    expect(tab.locator(".fix")).to_contain_text(nan.hint.replace("`", ""))
    expect(tab.locator(".facts")).to_contain_text(f"At position {nan.samples[-1]} in the batch")
    hops = [hop["op"] for hop in nan.evidence["path"]]
    expect(tab.locator(".path strong")).to_have_text([*hops, "the loss"])
    assert hops[0] == "log"


def test_the_markers_and_the_list_choose_a_finding(tab, tour):
    tab.locator(".marker[data-findings*=sum_reduction]").click()
    expect(tab.locator(".culprit")).to_contain_text('reduction="sum"')
    expect(tab.locator("#list [aria-pressed=true]")).to_contain_text("A sum, not a mean")
    tab.locator("#list button", has_text="Retained objects").press("Enter")
    expect(tab.locator("#detail")).to_contain_text("heard")
    expect(tab.locator(".marker[aria-pressed=true]")).to_have_count(1)


def test_the_tours_charts_show_its_bugs(tab, tour, board):
    assert ends(tab, "#gradient", "error")[0] < ends(tab, "#gradient", "tolerance")[0]
    assert ends(tab, "#clipping", "before")[0] < ends(tab, "#clipping", "after")[0]
    assert ends(tab, "#memory", "forecast")[0] < ends(tab, "#memory", "total")[0]
    legend = ["main", "workers", "train", "validation"]
    expect(tab.locator("#memory figure").first.locator(".key")).to_contain_text(legend)
    expect(tab.locator("#heat-map h3")).to_have_text("By layer (17 layers)")
    assert board.guard("updates", name="version_0")["last_step"] > tour["domain"].global_step - 40
    hover(tab.locator("#gradient svg").last, 0.92, 0.5)
    largest = tour["sum_reduction"].evidence["table"][-1]
    expect(tab.locator("#tooltip strong")).to_have_text(f"Batch size {largest['size']}")
    shown = float(tab.inner_text("#tooltip dd").replace(",", ""))
    assert shown == pytest.approx(largest["gradient_norm"], rel=1e-5)


def test_a_healthy_run_reads_as_healthy(tab):
    choose_run(tab, "healthy")
    expect(tab.locator(".verdict h1")).to_have_text("No problems found")
    expect(tab.locator(".tile.ok strong")).to_have_text(
        ["Anomalies", "Gradient mean", "Progress", "Updates"]
    )
    assert ends(tab, "#gradient", "error")[0] > ends(tab, "#gradient", "tolerance")[1]


def test_a_check_that_could_not_run_is_not_shown_as_passed(tab):
    choose_run(tab, "unchecked")
    expect(tab.locator(".verdict h1")).to_have_text("2 of 6 checks passed")
    expect(tab.locator(".tile.note")).to_have_text("iGradient meanNot fully checked")
    expect(tab.locator(".tile", has_text="Too early to tell")).to_have_count(3)


def test_a_crash_is_no_all_clear(tab):
    choose_run(tab, "crashed")
    expect(tab.locator(".verdict h1")).to_have_text("The run died")
    expect(tab.locator(".course")).to_contain_text("at global step 5 of KeyError: '<img src=x")
    expect(tab.locator("img")).to_have_count(0)


def test_an_unguarded_run_does_not_inherit_the_directorys_all_clear(tab):
    choose_run(tab, "overwritten")
    expect(tab.locator(".verdict h1")).to_have_text("No findings, and no all-clear")
    expect(tab.locator(".course")).to_contain_text("without a Guard has logged here since")


def test_the_clipping_tile_knows_of_a_spike_between_logged_steps(tab):
    choose_run(tab, "norm")
    expect(tab.locator(".tile", has_text="Clipping")).to_contain_text("Acted between logged steps")


def test_an_unclipped_run_shows_its_norm_alone(tab):
    choose_run(tab, "unchecked")
    expect(tab.locator("#clipping h3")).to_have_text("Whole gradient")
    expect(tab.locator("#clipping [data-series]")).to_have_count(1)
    expect(tab.locator(".tile", has_text="Clipping")).to_contain_text("Off")


def test_panels_without_data_say_how_to_get_some(tab):
    choose_run(tab, "nothing")
    advice = ["No findings", "AnomalyLocator", "gradient_clip_val", "UpdateCheck"]
    advice += ["No pace yet", "MeanCheck", "MemoryTracker"]
    expect(tab.locator("main .empty")).to_contain_text(advice)
    expect(tab.locator(".tile.idle")).to_have_count(7)


def test_one_spike_among_a_hundred_million_cells_is_found(tab):
    choose_run(tab, "large")
    takeaway = tab.locator("#heat-map .takeaway")
    expect(takeaway).to_contain_text("4,096 in blocks.153.out, steps 31,232 to 31,743")
    expect(takeaway).to_contain_text("First non-finite: blocks.153.out, steps 77,312 to 77,823")
    red_pixels = """canvas => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return new Uint32Array(data.buffer).filter(pixel => pixel === 0xff303bff).length
    }"""
    assert tab.locator("canvas").evaluate(red_pixels) == 1
    tab.locator("[type=search]").first.fill("Blocks.153.")
    expect(tab.locator("#heat-map h3")).to_have_text("By layer (4 of 1,000 layers)")
    hover(tab.locator("canvas"), 0.314, 0.4)
    expect(tab.locator("#tooltip")).to_have_text("blocks.153.outsteps 31,232 to 31,7434,096")


def test_the_forecast_ends_on_the_limit(tab):
    choose_run(tab, "large")
    expect(tab.locator("#memory .takeaway")).to_have_text(
        "At step 97,500, 20 min into the run: 4 GB of 8 GB in use, growing by 60 MB a minute. "
        "The limit was then 67 min away."
    )
    limit = float(tab.get_attribute("#memory .limit", "y1"))
    assert ends(tab, "#memory", "forecast")[0] == pytest.approx(limit, abs=0.1)


def test_findings_at_one_step_share_a_marker_that_visits_them_in_turn(tab):
    choose_run(tab, "crowded")
    expect(tab.locator(".verdict h1")).to_have_text("60 warnings")
    expect(tab.locator("#list button")).to_have_count(60)
    seen = set()
    for _ in range(3):
        tab.locator(".marker", has_text="60").click()
        seen.add(tab.inner_text("#detail .summary"))
    assert len(seen) == 3


def test_users_strings_stay_text(tab):
    choose_run(tab, "markup")
    for place in (
        ".verdict p:first-child",
        ".summary",
        ".fix",
        ".culprit",
        ".origin",
        "#heat-map .takeaway",
    ):
        expect(tab.locator(place)).to_contain_text(MARKUP)
    hover(tab.locator("canvas"), 0.5, 0.5)
    expect(tab.locator("#tooltip")).to_contain_text(MARKUP)
    expect(tab.locator(".facts")).to_contain_text(r"\u001b[2J")
    expect(tab.locator("img, b, u, a")).to_have_count(0)


def test_an_earlier_runs_error_does_not_count_against_this_one(tab):
    choose_run(tab, "shared")
    expect(tab.locator("#memory .badge")).to_have_text("earlier run")
    expect(tab.locator("#list button")).to_have_count(0)
    tab.get_by_label("Include earlier runs").check()
    expect(tab.locator("#detail .summary")).to_have_text("An old NaN.")
    expect(tab.locator(".verdict h1")).to_have_text("No findings, and no all-clear")
    tab.get_by_label("Include earlier runs").uncheck()


def test_a_reload_and_a_link_keep_the_run_the_finding_and_the_filter(browser, board):
    def expect_the_choice(tab):
        expect(tab.locator("#run-name")).to_have_text(LONG_NAMES[0])
        expect(tab.locator("#detail h3")).to_have_text("Weights do not move")
        expect(tab.locator("[type=search]").last).to_have_value("layers.1")
        expect(tab.locator("#heat-map h3")).to_have_text("By layer (1 of 15 layers)")

    with watching(browser, board, "&guard.run=gone") as tab:
        page = tab.page
        expect(tab.locator("#welcome")).to_contain_text("no run of this name")
        expect(tab.locator(".verdict")).to_be_hidden()
        choose_run(tab, LONG_NAMES[0])
        tab.locator("#list button", has_text="Weights do not move").click()
        tab.locator("[type=search]").first.fill("layers.1")
        for plugin in ("text", "lightning_guard"):  # TensorBoard rewrites the address
            page.click(f"[data-plugin-id={plugin}]")
            expect(page).to_have_url(re.compile(f"#{plugin}&"))
        link = page.url
        page.reload()
        expect_the_choice(tab := serving.frame_of(page))
        choose_run(tab, "healthy")
        tab.locator("[type=search]").first.fill("")
        page.goto(link)
        expect_the_choice(tab)


def test_an_unguarded_run_is_listed_and_gets_no_verdict(tab):
    expect(tab.locator("optgroup[label='Not guarded'] option")).to_have_text(["plain"])
    tab.select_option("#runs", "plain")
    expect(tab.locator("#welcome")).to_contain_text("This run was not guarded")
    expect(tab.locator(".verdict")).to_be_hidden()


@pytest.mark.parametrize("width", [390, 960])
def test_a_long_name_is_whole_and_no_word_of_a_table_breaks(tab, width):
    tab.page.set_viewport_size({"width": width, "height": 800})
    choose_run(tab, LONG_NAMES[1])
    expect(tab.locator("#run-name")).to_have_text(LONG_NAMES[1])
    expect(tab.locator("#run-name")).to_be_in_viewport(ratio=1)
    expect(tab.locator(".facts td").nth(2)).to_have_text("12,346")
    broken_words = r"""cells => cells.flatMap(({firstChild: text}) =>
        [...text.data.matchAll(/\S+/g)].filter(({0: word, index}) => {
            const range = new Range();
            range.setStart(text, index);
            range.setEnd(text, index + word.length);
            return range.getClientRects().length > 1;
        }).map(([word]) => word))"""
    assert tab.locator(".facts :is(th, td, dt)").evaluate_all(broken_words) == []
    tab.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_the_filter_takes_whole_numbers_and_the_names_of_parameters(tab):
    choose_run(tab, "stack")
    rows_by_text = {
        "layers.1": ["layers.1.linear"],
        "net.0.weight": ["net.0"],
        "1.linear.bias": ["layers.1.linear"],
        "net.0": ["net.0", "subnet.0", "net.0.gate"],
        "w": [],
        "(": [],
    }
    for text, rows in rows_by_text.items():
        tab.locator("[type=search]").last.fill(text)
        expect(tab.locator("#heat-map .layer")).to_have_text(rows)
        expect(tab.locator("#updates .layer")).to_have_text(rows)


def test_the_update_sizes_name_the_layers_that_never_moved(tab):
    choose_run(tab, "stack")
    expect(tab.locator("#updates .takeaway")).to_have_text(
        "2 layers never moved when measured: layers.1.linear, net.0. "
        "Largest: 0.01 in net.0.gate, steps 0 to 15."
    )
    hover(tab.locator("#updates canvas"), 0.52, 0.03)
    expect(tab.locator("#tooltip")).to_have_text("layers.0.linearsteps 160 to 175not measured")


@pytest.mark.parametrize(
    ("run", "after"),
    [("norm", "10 after"), ("manual", "10 after"), ("value", "2.63 after (logging steps only)")],
)
def test_a_clipped_spike_between_logging_steps_is_drawn(tab, run, after):
    choose_run(tab, run)
    expect(tab.locator("#clipping .takeaway")).to_contain_text(
        f"Largest shown: 1,234 before clipping, {after}."
    )
    expect(tab.locator("#heat-map .takeaway")).to_have_text("Largest: 1,232 in head, step 13.")
    hover(tab.locator("#clipping svg"), 0.2, 0.5)
    expect(tab.locator("#tooltip dd")).to_have_text(["2.625", "2.625"])


def test_a_resumed_run_shows_its_own_steps_and_a_link_keeps_its_finding(tab):
    choose_run(tab, "resumed")
    expect(tab.locator("#heat-map .takeaway")).to_have_text("Largest: 1,232 in head, step 43.")
    expect(tab.locator("#clipping .takeaway")).to_contain_text("1,234 before clipping, 20 after")
    expect(tab.locator("#list")).not_to_contain_text("Before the restart.")
    tab.get_by_label("Include earlier runs").check()
    tab.locator("#list button", has_text="Before the restart.").click()
    link = tab.page.url.replace("&guard.earlier=1", "")  # as it was before the restart
    tab.get_by_label("Include earlier runs").uncheck()
    expect(tab.locator("#list")).not_to_contain_text("Before the restart.")
    tab.page.goto(link)
    expect(tab.locator("#detail .summary")).to_have_text("Before the restart.")


def test_device_memory_has_a_line_of_its_own(tab):
    choose_run(tab, "large")
    expect(tab.locator("#memory [data-series=device]").first).to_be_attached()
    hover(tab.locator("#memory svg:has([data-series=device])").first, 0.5, 0.5)
    expect(tab.locator("#tooltip")).to_contain_text("device500 MB")


@pytest.mark.parametrize("control", ["#list button", ".marker"])
def test_the_keyboard_reaches_a_finding_and_keeps_its_place(tab, logs, control):
    choose_run(tab, "growing")
    stored = read_findings(logs / "growing")
    expect(tab.locator("#list button")).to_have_count(len(stored))
    tab.locator("#list button", has_text="Weights do not move").click()
    target = tab.locator(f"{control}[data-findings*=sum_reduction]")
    tab.focus("#runs")
    for _ in range(20):
        tab.page.keyboard.press("Tab")
        if target.evaluate("control => control === document.activeElement"):
            break
    tab.page.keyboard.press("Space")
    expect(tab.locator("#detail h3")).to_have_text("A sum, not a mean")
    older = replace(stored[0], cause=f"new_{len(stored)}", time="2000-01-01", global_step=100)
    store.append_finding(logs / "growing", older)
    expect(tab.locator("#list button")).to_have_count(len(stored) + 1)
    expect(target).to_be_focused()


def test_a_tile_shortens_a_files_name_and_keeps_the_line(tab, tour):
    tab.page.set_viewport_size({"width": 360, "height": 1800})
    name, line = tab.locator(".tile", has_text="Anomalies").locator("code").all()
    expect(line).to_have_text(f":{tour['domain'].line}")
    is_cut = "part => part.scrollWidth > part.clientWidth"
    assert (name.evaluate(is_cut), line.evaluate(is_cut)) == (True, False)
    expect(line).to_be_in_viewport(ratio=1)


def test_a_tile_brings_its_detail_into_view(tab, tour):
    tab.page.set_viewport_size({"width": 390, "height": 600})
    expect(tab.locator("#detail h3")).not_to_be_in_viewport()
    tab.locator(".tile", has_text="Memory").click()
    expect(tab.locator("#detail h3")).to_have_text("Retained objects")
    expect(tab.locator("#detail h3")).to_be_in_viewport()


def test_a_remote_log_directory_shows_its_events_and_its_file(browser, tmp_path):
    stage(tmp_path, "ranks", staging.other_rank)
    upload = f"import fsspec; fsspec.filesystem('memory').put({str(tmp_path)!r}, '/bucket', True)"
    with (
        serving.tensorboard("--logdir=memory://bucket", prelude=upload) as board,
        watching(browser, board) as tab,
    ):
        expect(tab.locator("#list button")).to_have_count(2)
        expect(tab.locator("#detail .when")).to_contain_text("rank 1")
        assert tab.page.url.endswith("&guard.run=ranks")  # also a run that nobody chose is kept


@pytest.mark.parametrize(("theme", "ink"), [("Dark", "233, 235, 239"), ("Light", "28, 35, 48")])
def test_the_tab_follows_tensorboards_theme(tab, theme, ink):
    serving.choose_theme(tab.page, theme)
    expect(tab.locator(".verdict h1")).to_have_css("color", f"rgb({ink})")


def test_an_open_tab_follows_a_run_from_its_start(browser, tmp_path):
    def train_while_watched(outputs, trainer):
        if trainer.global_step == 1:
            outputs.flush()
            expect(tab.locator(".verdict h1")).to_have_text("No findings, and no all-clear")
        else:
            staging.one_error(outputs, trainer)
            expect(tab.locator(".verdict h1")).to_have_text("1 error")

    with serving.tensorboard(f"--logdir={tmp_path}") as board, watching(browser, board) as tab:
        expect(tab.locator("#welcome")).to_be_visible()
        expect(tab.locator("#welcome")).to_contain_text("Trainer(callbacks=[Guard()])")
        stage(tmp_path, "live", train_while_watched, steps=2)
        expect(tab.locator("#detail .summary")).to_have_text("An old NaN.")
