"""Some of the cases, with no Trainer. `benchmarks/loop_cases.py` runs them all."""

import pytest
import torch

from lightning_guard import Guard
from tests.hosts.loop.adapter import mistakes
from tests.hosts.loop.programs import loader, network, quiet, regression, train
from tests.support import Case

pytestmark = quiet


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("anomaly/accumulated_negative_power", "fabric"),
        ("anomaly/adam_eps_underflow", "plain"),
        ("anomaly/step_raises_on_nan_loss", "plain"),
        ("gradient/token_mean_accumulation", "fabric"),
        ("update/functional_dropout_in_validation", "plain"),
        ("update/losses_gathered_in_new_tensor", "fabric"),
    ],
)
def test_a_case_is_judged_as_under_a_trainer(name, host):
    assert mistakes(Case.named(name), host) == []


def leak():
    guard, model, history = Guard(anomaly=False, gradient=False, update=False), network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with guard.watch(model, optimizer) as watch:
        for batch in list(loader(1)) * 700:
            train(watch, regression(model), optimizer, [batch])
            history.append(torch.ones(50_000))
    return guard.findings


def test_a_list_that_the_loop_fills_is_named(isolate):
    [finding] = isolate(leak)
    assert finding.cause == "retained_objects"
    assert "leak().history" in finding.evidence["holder"]
