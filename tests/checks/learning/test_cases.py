from pathlib import Path

import pytest

from lightning_guard import Guard, LearningCheck, read_findings
from lightning_guard.hosts.trainer.host import TrainerHost
from tests.checks.learning.programs import quiet
from tests.support import ROOT, Case, assert_identical, quiet_trainer, run_state

pytestmark = quiet
IN_THE_OBJECTIVE = ("wrong_loss_input", "misaligned_targets", "target_leak", "padding_in_loss")


def fit(case, *callbacks, **more):
    truth, module, data, options = case.load()
    if truth.get("cause", [""])[0] in IN_THE_OBJECTIVE:
        more["max_steps"] = 20
    trainer = quiet_trainer(*callbacks, **options | more)
    trainer.fit(module, **data)
    return truth, trainer


@pytest.mark.parametrize("case", Case.all("learning", healthy=False), ids=str)
def test_a_fault_is_found_in_time_and_once(case, capsys):
    truth, _ = fit(case, guard := Guard(gradient=False, memory=False))
    [finding] = guard.learning.findings
    assert finding.cause in truth["cause"]
    assert case.culprit_line() in (None, finding.line)
    assert f"`{finding.evidence['reason']}`" in (ROOT / "docs" / "learning.md").read_text()
    assert finding in read_findings(Path.cwd())
    assert "no problems found" not in capsys.readouterr().err


@pytest.mark.parametrize("case", Case.all("learning", healthy=True), ids=str)
def test_a_healthy_run_is_silent(case):
    trainer = fit(case, check := LearningCheck())[1]
    assert check.findings == []
    assert TrainerHost.of(trainer).run.coverage("learning").has_judged != ("gan" in case.name)


@pytest.mark.parametrize("case", Case.all("learning", healthy=True), ids=str)
def test_a_healthy_run_is_bit_identical(case):
    guarded, plain = fit(case, LearningCheck(), max_steps=40), fit(case, max_steps=40)
    assert_identical(run_state(guarded[1]), run_state(plain[1]))
