"""The programs in `tests/cases/gradient`, run as a user would run them."""

import pytest

from lightning_guard import GradientMeanCheck
from tests.support import Case, alarms, assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


def fit(case, accelerator, *callbacks):
    truth, module, data, options = case.load()
    if options.get("strategy") == "ddp":
        if accelerator != "cpu":
            pytest.skip("its ranks are forked, and run on the CPU")
        options["strategy"] = "ddp_fork"
    trainer = quiet_trainer(*callbacks, accelerator=accelerator, **options)
    trainer.fit(module, **data)
    return truth, trainer


@pytest.mark.parametrize("case", Case.all("gradient", healthy=False), ids=str)
def test_a_fault_is_found(case, accelerator):
    truth, _ = fit(case, accelerator, check := GradientMeanCheck())
    [finding] = alarms(check.findings)
    assert finding.cause in truth["cause"]
    assert truth.get("module") in (None, finding.module)
    assert truth.get("first_bad_size") in (None, finding.evidence["first_bad_size"])
    assert case.culprit_line() in (None, finding.line)
    assert finding.hint
    if accelerator == "cpu":
        case.assert_as_pinned(finding)
    assert finding.evidence["table"] or finding.cause == "short_window"


@pytest.mark.parametrize("case", Case.all("gradient", healthy=True), ids=str)
def test_a_healthy_run_passes_and_is_unchanged(case, accelerator):
    expected = run_state(fit(case, accelerator)[1])
    truth, trainer = fit(case, accelerator, check := GradientMeanCheck())
    [finding] = check.findings
    assert finding.cause in truth.get("verdicts", ["verified", "batch_coupled"])
    if accelerator == "cpu":  # other devices differ from run to run by themselves
        assert_identical(run_state(trainer), expected)


@pytest.mark.parametrize(
    "case", Case.all("anomaly", healthy=True) + Case.all("anomaly", healthy=False), ids=str
)
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_nan_that_does_not_depend_on_the_size_is_no_alarm(case):
    _, module, data, options = case.load()
    check = GradientMeanCheck()
    quiet_trainer(check, **options | {"max_steps": 2}).fit(module, **data)
    assert len(check.findings) == 1
    assert not alarms(check.findings)
