import pytest

from lightning_guard import AnomalyLocator, GuardError, read_findings, replay
from tests.support import Case, alarms, assert_identical, quiet_trainer, run_state


@pytest.mark.parametrize("case", Case.all("anomaly", healthy=False), ids=str)
def test_fault_is_located_stored_and_replayed(case, accelerator, tmp_path):
    truth, module, data, options = case.load()
    if accelerator != "cpu" and case.name == "random_timestep_zero_snr":
        truth |= {"batch": None, "samples": None}  # they follow the CPU's random numbers
    locator = AnomalyLocator()
    with pytest.raises(GuardError) as caught:
        quiet_trainer(locator, accelerator=accelerator, **options).fit(module, **data)

    finding = caught.value.finding
    assert finding.cause in truth["cause"]
    found = vars(finding) | {"batch": finding.total_batch_idx}
    wanted = {key: truth[key] for key in ("batch", "stage", "module", "samples")}
    wanted["line"] = case.culprit_line()
    stated = [key for key, value in wanted.items() if value is not None]
    assert {key: found[key] for key in stated} == {key: wanted[key] for key in stated}
    assert read_findings(tmp_path) == locator.findings
    assert len(str(finding).splitlines()) <= 26

    if finding.stage not in ("optimizer", "state"):
        assert all(parameter.isfinite().all() for parameter in module.parameters())
        again = replay(finding.evidence["bundle"], case.load()[1].to(accelerator))
        for field in ("cause", "stage", "module", "op", "line", "samples", "total_batch_idx"):
            assert getattr(again, field) == getattr(finding, field)


@pytest.mark.parametrize("case", Case.all("anomaly", healthy=True), ids=str)
def test_healthy_run_is_silent_and_bit_identical(case, accelerator):
    locator = AnomalyLocator()
    states = []
    for callbacks in ([locator], []):
        _, module, data, options = case.load()
        trainer = quiet_trainer(*callbacks, accelerator=accelerator, **options)
        trainer.fit(module, **data)
        states.append(run_state(trainer))
    assert alarms(locator.findings) == []
    assert_identical(*states)
