from contextlib import nullcontext

import pytest

from lightning_guard import AnomalyLocator, GuardError, read_findings, replay
from tests.support import Case, alarms, assert_identical, quiet_trainer, run_state

FOLLOW_THE_CPUS_DRAWS = ("random_timestep_zero_snr", "policy_std_goes_negative")
TAKE_CPU_POINTERS = ("fused_decay_kernel", "raw_kernel_carries_nan")


@pytest.mark.parametrize("case", Case.all("anomaly", healthy=False), ids=str)
def test_fault_is_located_stored_and_replayed(case, accelerator, tmp_path):
    truth, module, data, options = case.load()
    if accelerator != "cpu" and case.name in TAKE_CPU_POINTERS:
        pytest.skip("its kernel runs on the CPU")
    if accelerator != "cpu" and case.name in FOLLOW_THE_CPUS_DRAWS:
        truth |= {"batch": None, "samples": None}
    locator, ends = AnomalyLocator(), truth.get("ends", "guard")
    with nullcontext() if ends == "finishes" else pytest.raises(Exception) as caught:  # noqa: PT011
        quiet_trainer(locator, accelerator=accelerator, **options).fit(module, **data)
    assert ends == "finishes" or isinstance(caught.value, GuardError) is (ends == "guard")

    causes = truth["cause"]
    finding = next(f for f in locator.findings if f.cause != "spike" or "spike" in causes)
    assert finding.cause in causes
    if accelerator == "cpu":
        case.assert_as_pinned(finding)
    found = vars(finding) | {"batch": finding.total_batch_idx, "samples": finding.samples or []}
    wanted = {key: truth.get(key) for key in ("batch", "stage", "module", "samples")}
    wanted["line"] = case.culprit_line()
    stated = [key for key, value in wanted.items() if value is not None]
    assert {key: found[key] for key in stated} == {key: wanted[key] for key in stated}
    words = f"{finding.summary} {finding.hint}".lower()
    assert [text for text in truth.get("says", ()) if text not in words] == []
    assert [text for text in truth.get("never_says", ()) if text in words] == []
    assert finding.evidence.get("fix_verified", True) is truth.get("fix_verified", True)
    assert read_findings(tmp_path) == locator.findings
    assert len(str(finding).splitlines()) <= 30

    if ends == "guard" and finding.stage not in ("optimizer", "state"):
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
