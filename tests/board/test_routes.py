"""What a real TensorBoard serves, under each of its two data loaders."""

import html
import json
import re
import shutil
import subprocess
import sys
from urllib.error import HTTPError

import numpy as np
import pytest
import tensorboard_data_server

from lightning_guard import read_findings
from lightning_guard.board import heat_map_tiles
from lightning_guard.board.heat_map_writer import LayerHistory
from tests.board import staging
from tests.board.serving import eventually, tensorboard
from tests.board.staging import MARKUP, stage

LAYOUT = {"Mine": {"losses": ["Multiline", ["loss/a", "loss/b"]]}}


def with_layout(outputs, trainer):
    trainer.logger.experiment.add_custom_scalars(LAYOUT)
    staging.one_error(outputs, trainer)


def rewritten_often():
    histories = []

    def write(outputs, trainer):
        if not histories:
            histories.append(LayerHistory(outputs))
        step = trainer.global_step
        histories[0].add(2 * step, ("a.weight",), [float(step)])
        histories[0].write()
        outputs.record("anomaly", {"repeats": {}, "skipped_batches": step})

    return write


def from_the_future(outputs, trainer):
    outputs.record("run", {"version": 99, "time": outputs.began})


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    stage(root, "crowded", staging.crowded, steps=2)
    shutil.rmtree(root / "crowded" / "guard")  # the events alone must do
    stage(root, "ranks/two", staging.other_rank)
    with open(root / "ranks/two/guard/findings.jsonl", "a") as file:
        file.write('{"cut off": ')
    stage(root, "shared", staging.one_error, steps=3)
    stage(root, "shared", staging.nothing)
    stage(root, "markup", staging.markup)
    stage(root, "often", rewritten_often(), steps=200)
    stage(root, "future", from_the_future)
    stage(root, "layout", with_layout)
    return root


@pytest.fixture(scope="module", params=["true", "false"], ids=["fast", "python"])
def board(request, logs):
    if request.param == "true" and tensorboard_data_server.server_binary() is None:
        pytest.skip("TensorBoard has no fast loader for this platform.")
    with tensorboard(f"--logdir={logs}", f"--load_fast={request.param}") as board:
        eventually(lambda: len(board.guard("runs")) == 7)
        yield board


def overview(board, name, is_loaded):
    eventually(lambda: is_loaded(board.guard("run", name=name)))
    return board.guard("run", name=name)


def test_the_tab_is_listed_and_the_newest_run_comes_first(board):
    listing = board.get("plugins_listing")["lightning_guard"]
    assert (listing["tab_name"], listing["enabled"]) == ("Guard", True)
    newest_first = ["layout", "future", "often", "markup", "shared", "ranks/two", "crowded"]
    assert board.guard("runs") == newest_first


def test_sampling_drops_no_finding(board):
    findings = overview(board, "crowded", lambda run: len(run["findings"]) >= 120)["findings"]
    expected = {(f"Number {n} of step {step + 1}.", step) for n in range(60) for step in (0, 1)}
    assert sorted((each["summary"], each["step"]) for each in findings) == sorted(expected)


def test_sampling_keeps_the_latest_records(board):
    overview(board, "often", lambda run: (run["anomaly"] or {}).get("skipped_batches") == 200)
    heat_map = board.guard("layers", name="often")
    assert heat_map["steps_per_column"] == 2
    np.testing.assert_array_equal(heat_map_tiles.decode(heat_map["cells"]), np.arange(1, 201))


def test_another_ranks_finding_comes_from_the_file(board):
    findings = board.guard("run", name="ranks/two")["findings"]
    assert [(each["rank"], each["step"]) for each in findings] == [(0, 0), (1, 7)]


def test_a_clean_run_at_a_lower_step_marks_what_came_before_it(board, logs):
    run = overview(board, "shared", lambda run: run["memory"] and run["memory"]["earlier"])
    stored = read_findings(logs / "shared")
    assert len(stored) == 3
    assert [(f["time"], f["earlier"]) for f in run["findings"]] == [(f.time, True) for f in stored]
    assert run["scalars"]["earlier"]
    assert run["scalars"]["series"]["norm_before"] == [[0, 2], [1, 2], [2, 2]]


def test_the_text_tab_shows_a_finding_as_text(board, logs):
    (tag,) = eventually(lambda: board.get("plugin/text/tags").get("markup"))
    (entry,) = board.get("plugin/text/text", run="markup", tag=tag)
    shown = re.search(r"<pre><code>(.*)</code></pre>", entry["text"], re.DOTALL)[1]
    assert "<" not in shown
    assert MARKUP in html.unescape(shown)
    assert html.unescape(shown).strip() == str(read_findings(logs / "markup")[0])


def test_the_users_custom_scalars_layout_survives(board):
    overview(board, "layout", lambda run: run["memory"])
    (category,) = board.get("plugin/custom_scalars/layout")["category"]
    assert category["title"] == "Mine"
    assert category["chart"][0]["multiline"]["tag"] == ["loss/a", "loss/b"]


def test_an_unchanged_run_is_not_sent_again(board):
    route = "plugin/lightning_guard/run"
    overview(board, "layout", lambda run: run["scalars"]["series"].get("norm_after"))
    with board.open(route, name="layout") as response:
        unchanged = [("If-None-Match", response.headers["ETag"])]
    with pytest.raises(HTTPError, match="304"):
        board.open(route, unchanged, name="layout")
    with board.open(route, unchanged, name="markup") as response:
        assert json.load(response)["findings"]


@pytest.mark.parametrize(
    ("name", "message"), [("missing", "No run named 'missing'"), ("future", "Upgrade lightning")]
)
def test_a_run_that_cannot_be_shown_says_why(board, name, message):
    with pytest.raises(HTTPError) as refusal:
        board.guard("run", name=name)
    assert message in refusal.value.read().decode()


def test_named_log_directories_find_the_findings_file(logs):
    spec = f"--logdir_spec=one:{logs / 'ranks'},same:{logs / 'markup'}"
    with tensorboard(spec, "--path_prefix=/behind/proxy") as board:
        eventually(lambda: len(board.guard("runs")) == 2)
        assert [f["rank"] for f in board.guard("run", name="one/two")["findings"]] == [0, 1]
        assert len(board.guard("run", name="same/.")["findings"]) == 1


def test_tensorboard_loads_the_plugin_without_torch():
    program = (
        "import sys; from tensorboard import default;"
        "print([plugin.__name__ for plugin in default.get_dynamic_plugins()]);"
        "print({'torch', 'lightning', 'pytorch_lightning'} & set(sys.modules))"
    )
    plugins, heavy = subprocess.check_output(
        [sys.executable, "-c", program], text=True
    ).splitlines()
    assert "GuardPlugin" in plugins
    assert heavy == "set()"
