"""The CPU twin of `benchmarks/hardware.py`, so that it still runs when a GPU comes."""

import os
import time
from functools import partial

import pytest

from tests.support import ROOT, Case


@pytest.fixture
def hardware(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    import hardware

    return hardware


def test_the_twin_passes_and_prints_one_table(hardware, capsys):
    status = hardware.main(["--device", "cpu", "--size", "tiny"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    rows = [line.split(" | ") for line in printed.splitlines()[4:]]
    assert len(rows) == 10
    assert {row[2] for row in rows} == {"1 of 1", "2 of 2", "3 of 3"}, printed
    assert "left out" not in printed
    assert "detect_anomaly" in rows[-1][3]


def test_a_trial_that_raises_dies_or_hangs_costs_only_itself(hardware, monkeypatch):
    from trials import workers

    monkeypatch.setattr(workers, "START_METHOD", "fork")
    monkeypatch.setattr(workers, "SECONDS_FOR_A_TRIAL", 3)
    passing = partial(workers.Outcome, workers.Status.PASSED)
    works = {
        "raises": partial(int, "a|b"),
        "dies": partial(os._exit, 7),
        "hangs": partial(time.sleep, 600),
        "passes": passing,
    }
    trials = [workers.Trial("row", "32-true", *each) for each in works.items()]
    late = workers.Trial("other", "32-true", "late", passing)
    outcomes = workers.run_all([(trials, 1, time.monotonic() + 200), ([late], 1, 0)], "cpu", True)
    assert hardware.table(zip([*trials, late], outcomes, strict=True)).splitlines()[2:] == [
        "| row | 32-true | **1 of 4** | raises FAILED: ValueError: invalid literal for int() with "
        r"base 10: 'a\|b'; dies FAILED: its process died (7); hangs FAILED: it was still running "
        "when its time was up |",
        "| other | 32-true | **0 of 1** | 1 not reached in time |",
    ]


def test_a_wrong_answer_fails_its_trial(hardware):
    from trials.judging import judge_faulty, judge_healthy

    case = Case.named("anomaly/sqrt_of_zero_distance")
    line = case.culprit_line()

    def build():
        return case.load()[1:]

    outcomes = [judge_faulty(build, ["singular_gradient"], each) for each in (line, line + 1)]
    outcomes += [judge_faulty(build, ["overflow"], line), judge_healthy(build)]
    assert [outcome.status.value for outcome in outcomes] == ["passed", *3 * ["FAILED"]]
