from pathlib import Path

import pytest

from lightning_guard import Guard, UpdateCheck, read_findings
from tests.checks.update.programs import quiet
from tests.support import ROOT, Case, alarms, assert_identical, quiet_trainer, run_state

pytestmark = quiet


def fit(case, *callbacks):
    truth, module, data, options = case.load()
    options |= {"strategy": "ddp_fork"} if "strategy" in options else {}
    options.setdefault("max_steps", 72)  # benchmarks/scorecard.py runs them to their ends
    trainer = quiet_trainer(*options.pop("callbacks", ()), *callbacks, **options)
    trainer.fit(module, **data)
    return truth, trainer


@pytest.mark.parametrize("case", Case.all("update", healthy=False), ids=str)
def test_a_fault_is_found_in_time_and_once(case):
    truth, _ = fit(case, guard := Guard(gradient=False, memory=False))
    [finding] = [each for each in guard.findings if each.check == "update"]
    assert finding.cause in truth["cause"]
    case.assert_as_pinned(finding)
    assert f"`{finding.evidence['reason']}`" in (ROOT / "docs" / "updates.md").read_text()
    assert finding in read_findings(Path.cwd())
    assert case.culprit_line() in (None, finding.line)
    for text in truth.get("parameters", ()):
        assert any(text in name for name in finding.evidence["parameters"])


@pytest.mark.parametrize("case", Case.all("update", healthy=True), ids=str)
def test_a_healthy_run_is_silent_and_bit_identical(case):
    check = UpdateCheck()
    assert_identical(run_state(fit(case, check)[1]), run_state(fit(case)[1]))
    assert [each.cause for each in check.findings] == ["wrong_mode"] * ("monte_carlo" in case.name)
    assert not alarms(check.findings)
