"""The rules on observations that are written by hand, with no Trainer."""

from types import SimpleNamespace

import pytest
from torch import nn

from lightning_guard.checks.update.rules.duplicate_samples import duplicate_samples
from lightning_guard.checks.update.rules.no_gradient import no_gradient
from lightning_guard.checks.update.rules.replicas_diverged import different_weights
from lightning_guard.checks.update.rules.stale_gradient import stale_gradient
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.backward_passes import BackwardLog, BackwardPass, OptimizerStep
from lightning_guard.observe.batches.fingerprints import Fingerprints
from lightning_guard.observe.batches.monitor import BatchSource, Deliveries
from lightning_guard.observe.gradient_flow.paths import Connection, GradientPath
from lightning_guard.observe.missing_gradients import MissingGradients
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.replicas import ReplicaGaps

BODY, GATE = "body.weight", "gate.weight"


@pytest.fixture
def model():
    module = nn.ModuleDict({"body": nn.Linear(100, 10, bias=False), "gate": nn.Linear(1, 1)})
    return ParameterIndex(SimpleNamespace(module=module, optimizers=[]))


@pytest.mark.parametrize(("gap", "is_found"), [(1e-7, False), (0.0, True), (0.1, True)])
def test_replicas_may_differ_by_rounding_alone(model, gap, is_found):
    found = different_weights(ReplicaGaps(model, {0: {}, 1: {BODY: gap}}))
    assert [each.evidence["ranks"] for each in found] == [[1]] * is_found


def updates(count, *, clears):
    events = []
    for number in range(count):
        kept = {BODY} if number and not clears else set()
        events += [BackwardPass(kept, [BODY], {0}), OptimizerStep(0, [BODY])]
    return events


@pytest.mark.parametrize(
    ("now", "earlier", "clears", "is_found"),
    [(3, 0, False, True), (2, 0, False, False), (2, 2, False, True), (9, 9, True, False)],
)
def test_a_stale_gradient_must_be_seen_twice(model, now, earlier, clears, is_found):
    log = BackwardLog(model, updates(now, clears=clears), updates(earlier, clears=clears))
    assert [each.reason for each in stale_gradient(log)] == ["earlier_update"] * is_found


@pytest.mark.parametrize(
    ("name", "reason", "is_undeclared", "passes_layers", "is_found"),
    [
        (BODY, "cut", True, False, True),
        (BODY, "cut", False, False, False),  # a teacher
        (BODY, "cut", False, True, True),  # a backbone that a library has left in eval mode
        (BODY, "flat", True, True, True),
        (GATE, "flat", True, True, False),  # too few weights to matter
        (BODY, None, True, True, False),  # a mask
    ],
)
def test_which_missing_gradients_are_faults(
    model, name, reason, is_undeclared, passes_layers, is_found
):
    path = GradientPath(Connection.CUT, reason, Site("detach"), passes_layers)
    seen = MissingGradients(model, [name], {name} if is_undeclared else set(), set(), {name: path})
    assert [each.parameters.names for each in no_gradient(seen)] == [[name]] * is_found


@pytest.mark.parametrize(
    ("second", "reasons"),
    [(range(8), ["same_batches"]), (range(7, -1, -1), ["same_samples"]), (range(8, 16), [])],
)
def test_what_two_ranks_deliver(second, reasons):
    def batches(numbers):
        return [Fingerprints(n, list(range(4 * n, 4 * n + 4)), {}) for n in numbers]

    delivered = {BatchSource(0, None): batches(range(8)), BatchSource(1, None): batches(second)}
    seen = Deliveries(delivered, False, True, True, 1, {})
    assert [each.reason for each in duplicate_samples(seen)] == reasons
