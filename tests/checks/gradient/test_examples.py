import runpy

import pytest

from tests.checks.gradient.models import blamed_code
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]()


def test_the_batch_size_four_story():
    small, larger, fixed = run("batch_size_four")
    assert [small.cause, larger.cause, fixed.cause] == ["verified", "not_repeatable", "verified"]
    assert (larger.module, larger.evidence["first_bad_size"]) == ("conv", 8)
    assert blamed_code(larger).startswith("grad_weight += uncleared_memory")
    assert larger.evidence["table"][-1]["gradient_norm"] > 1e35


def test_four_ways_of_training_agree_only_for_a_plain_mean():
    results = run("parallel_agreement")
    assert all(gap < 1e-6 and cause == "verified" for gap, cause in results["plain mean"].values())
    drifted = {name: cause for name, (gap, cause) in results["class weights"].items() if gap > 1e-4}
    assert drifted == {"accumulated": "uneven_weighting", "two processes": "uneven_weighting"}
