"""The same faults under each host, precision and strategy."""

import math
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy

from lightning_guard import Guard, GuardError, LearningCheck, read_findings
from tests.checks.learning.programs import (
    Model,
    Validated,
    assert_passes,
    attention,
    fit,
    found,
    loader,
    next_token,
    padded_text,
    points,
    quiet,
    text,
    unrelated,
)
from tests.checks.update.programs import half
from tests.support import assert_identical, quiet_trainer, run_state

pytestmark = quiet
SETTINGS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "bf16": lambda: {"precision": "bf16-true"},
    "scaler": half,
}


def leaking():
    return Model(next_token, lambda: attention(2))


@pytest.mark.parametrize("name", SETTINGS)
def test_faults_are_found_and_a_healthy_run_is_unchanged(name):
    causes = [
        c
        for c, _ in found(
            leaking(), loader(*padded_text(), size=8), max_steps=20, **SETTINGS[name]()
        )
    ]
    assert sorted(causes) == ["padding_in_loss", "target_leak"]
    states = []
    for checks in ([LearningCheck()], []):
        trainer = quiet_trainer(*checks, max_steps=14, **SETTINGS[name]())
        trainer.fit(Model(next_token, attention), loader(text(), size=8))
        states.append(run_state(trainer))
    assert_identical(*states)
    assert_passes(Model(), **SETTINGS[name]())


class Manual(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self, *batch))
        self.optimizers().step()


def test_manual_optimization():
    assert_passes(Manual())
    model = Manual(next_token, lambda: attention(2))
    assert found(model, loader(text(), size=8), max_steps=8) == [("target_leak", "sees_target")]


def test_a_compiled_model_is_rerun_and_not_compiled_again():
    graphs = []
    torch.compiler.reset()
    for model, data, causes in (
        (leaking(), loader(text(), size=8), ["target_leak"]),
        (Model(), None, []),
    ):
        graphs.clear()
        model.net = torch.compile(model.net, backend=lambda graph, _: graphs.append(graph) or graph)
        check, coverage = fit(model, data, max_steps=40)
        assert ([each.cause for each in check.findings], len(graphs)) == (causes, 1)
    assert coverage.has_judged


def on_two(model, *data, **options):
    fit(model, *data, strategy=DDPStrategy(start_method="fork"), devices=2, **options)
    return read_findings(Path.cwd())


def test_two_ranks_raise_together():
    with pytest.raises(Exception, match=GuardError.__name__):
        on_two(leaking(), loader(text(), size=8), check=LearningCheck(on_finding="raise"))
    [finding] = read_findings(Path.cwd())
    assert finding.cause == "target_leak"
    assert finding.global_step < 20


def test_a_sample_that_one_rank_trains_on_and_another_validates():
    x, y = points()
    val = loader(x[1:257], y[1:257], shuffle=False)
    [finding] = on_two(Validated(), loader(x, y), val, max_steps=17)
    assert (finding.cause, finding.evidence["leaked_share"]) == ("validation_leak", 1)


def watched(model, train, val=None, epochs=1, **plan):
    guard, optimizer = (
        Guard(gradient=False, update=False, memory=False),
        model.configure_optimizers(),
    )
    with guard.watch(model, optimizer, **plan) as watch:
        for _ in range(epochs):
            for batch in watch.loader(train):
                watch.step(lambda batch: model.loss(model, *batch), batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for batch in watch.loader(val, "validation") if val else ():
                    watch.evaluate(lambda batch: model.loss(model, *batch), batch)
    return [each.cause for each in guard.findings]


def test_a_plain_loop(capsys):
    assert watched(leaking(), loader(text(), size=16)) == ["target_leak"]
    assert watched(Model(), loader(*unrelated())) == ["not_learning"]
    assert watched(Model(), loader(*points()), loader(*points())) == ["validation_leak"]
    x, y = points(64, seed=1)
    assert watched(Model(), loader(*points()), loader(x + 9 * x[0], y), epochs=2) == [
        "input_mismatch"
    ]
    capsys.readouterr()
    assert watched(Model(), loader(*points()), loader(x, y), epochs=2) == []
    assert "no problems found by 3 checks. The loss fell from 1." in capsys.readouterr().err


def test_a_healthy_run_prints_one_line_with_its_evidence(capsys):
    guard = Guard(memory=False)
    quiet_trainer(guard, max_steps=60).fit(Model(), loader(*points()))
    assert [each.cause for each in guard.findings] == ["verified"]
    [line] = [each for each in capsys.readouterr().err.splitlines() if "lightning_guard" in each]
    numbers = re.fullmatch(
        r"lightning_guard: no problems found by 5 checks\. "
        r"The loss fell from (.+) to (.+); guessing gives (.+)\.",
        line,
    )
    first, last, guess = map(float, numbers.groups())
    assert last < first / 2
    assert guess == pytest.approx(math.log(3), abs=0.02)
