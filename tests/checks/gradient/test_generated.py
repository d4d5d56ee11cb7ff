import pytest

from lightning_guard import GradientMeanCheck
from tests.checks.gradient.generated import FAULTS, Program
from tests.support import alarms, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_a_generated_program(seed, faulty):
    program, check = Program(seed, faulty), GradientMeanCheck()
    quiet_trainer(check, **program.trainer_options).fit(program)
    causes = [finding.cause for finding in alarms(check.findings)]
    assert causes[:1] == ([FAULTS[program.fault]] if faulty else []), str(program)
    for finding in alarms(check.findings):
        rows = {row["size"]: row for row in finding.evidence["table"]}
        if row := rows.get(finding.evidence["first_bad_size"]):
            worst = row["spread" if finding.cause == "not_repeatable" else "error"]
            assert worst > row["tolerance"]
            assert f"by {worst:.3g} of" in finding.evidence["facts"]["Worst"]


def test_half_precision_does_not_hide_a_broadcast_at_the_real_size():
    test_a_generated_program(368, faulty=True)
