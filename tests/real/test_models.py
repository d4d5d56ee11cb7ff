"""`Guard()` as a new user meets it: silent on healthy runs, and plain about a realistic fault."""

import inspect
import linecache
from typing import NamedTuple

import lightning as L
import pytest

from lightning_guard import AnomalyLocator, Guard, GuardError, GuardWarning, UpdateCheck, replay
from tests.checks.anomaly.programs import half_precision, is_finite
from tests.real import programs
from tests.real.programs import BAD_ROW, BATCHES, SIZE
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = pytest.mark.real_models


def build(program, faulty=False):
    L.seed_everything(0, verbose=False)
    return program(faulty)


def trained(program, *callbacks):
    trainer = quiet_trainer(*callbacks)
    trainer.fit(*build(program))
    return run_state(trainer)


def raised(program):
    """Return the faulty module and its finding. The healthy runs cover the gradient check."""
    module, loader = build(program, faulty=True)
    with pytest.raises(GuardError) as caught:
        quiet_trainer(Guard(gradient=False)).fit(module, loader)
    assert is_finite(module)
    return module, caught.value.finding


def users_line(finding):
    evidence = finding.evidence
    file, line = evidence.get("own_file", finding.file), evidence.get("own_line", finding.line)
    assert file == inspect.getfile(programs)
    assert f"{file}:{line}" in str(finding)
    return linecache.getline(file, line)


@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        (programs.language_model, "verified"),
        (programs.text_classifier, "verified"),
        (programs.vision_model, "batch_coupled"),
        (programs.speech_model, "not_checked"),
        (programs.graph_model, "verified"),
        (programs.gan, "batch_coupled"),
    ],
)
def test_a_healthy_run_is_checked_silent_and_bit_identical(program, verdict):
    guard = Guard()
    assert_identical(trained(program, guard), trained(program))
    assert [(finding.severity, finding.cause) for finding in guard.findings] == [("note", verdict)]


@pytest.mark.parametrize(
    "program",
    [
        programs.language_model,
        programs.text_classifier,
        programs.vision_model,
        programs.speech_model,
        programs.graph_model,
        programs.gan,
    ],
)
def test_a_healthy_run_that_is_long_enough_to_judge_its_updates(program):
    quiet_trainer(check := UpdateCheck(), max_epochs=4).fit(*build(program))
    assert check.findings == []


class Truth(NamedTuple):
    cause: str
    op: str | None
    line: str
    advice: str
    rows: list[int] | None


FAULTS = {
    programs.language_model: Truth("empty_reduction", "nll_loss", "**batch", "ignored", None),
    programs.vision_model: Truth("bad_input", None, "self.network(", "Repair or drop", [BAD_ROW]),
    programs.speech_model: Truth("domain", "ctc_loss", "**batch", "zero_infinity", [BAD_ROW]),
}


@pytest.mark.parametrize("program", FAULTS)
def test_a_fault_inside_a_library_is_explained_and_replayed(program):
    truth, (module, finding) = FAULTS[program], raised(program)
    assert (finding.cause, finding.op, finding.batch_idx) == (truth.cause, truth.op, 1)
    assert finding.evidence.get("dataset_indices") == truth.rows
    assert truth.line in users_line(finding)
    assert truth.advice in finding.hint
    again = replay(finding.evidence["bundle"], module)
    assert (again.cause, again.line, again.samples) == (truth.cause, finding.line, finding.samples)
    if program is programs.speech_model:
        module.model.config.ctc_zero_infinity = True
        assert replay(finding.evidence["bundle"], module).cause == "resolved"


def test_a_float16_overflow_names_its_layer():
    guard = Guard(anomaly=AnomalyLocator(max_bundles=0), gradient=False)
    trainer = quiet_trainer(guard, plugins=[half_precision()], limit_train_batches=1)
    with pytest.warns(GuardWarning, match="overflowed float16"):
        trainer.fit(*build(programs.text_classifier, faulty=True))
    (finding,) = guard.findings
    assert finding.module == "model.distilbert.transformer.layer.3.ffn.lin2"
    assert "**batch" in users_line(finding)
    assert "bf16-mixed" in finding.hint


def test_an_isolated_node_is_traced_to_its_graph_and_replayed():
    from torch_geometric.data import Data

    module, finding = raised(programs.graph_model)
    assert (finding.cause, finding.evidence["dataset_indices"]) == ("division_by_zero", [BAD_ROW])
    assert "/ degree(" in users_line(finding)
    again = replay(finding.evidence["bundle"], module, rebuild_batch=Data.from_dict)
    assert (again.cause, again.line) == (finding.cause, finding.line)


def test_a_saturated_discriminator_is_explained_and_replayed():
    module, finding = raised(programs.gan)
    assert (finding.cause, finding.op) == ("domain", "log")
    assert "torch.log(1 - " in users_line(finding)
    assert "logsigmoid(-logits)" in finding.hint
    assert replay(finding.evidence["bundle"], module).line == finding.line


@pytest.mark.parametrize("program", [programs.vision_model, programs.graph_model])
def test_a_skip_equals_a_run_without_that_batch(program):
    guard = Guard(anomaly=AnomalyLocator(on_finding="skip", max_bundles=0))
    module, loader = build(program, faulty=True)
    with pytest.warns(GuardWarning):
        quiet_trainer(guard).fit(module, loader)
    assert guard.anomaly.dataset_indices == {"train": [BAD_ROW]}

    reference, loader = build(program, faulty=True)
    good = [row for row in range(SIZE * BATCHES) if row // SIZE != BAD_ROW // SIZE]
    quiet_trainer().fit(reference, type(loader)(loader.dataset, SIZE, sampler=good))
    assert_identical(module.state_dict(), reference.state_dict())
