import pytest
import torch

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import SIZE, Model, fault, make_loader, root_loss
from tests.support import quiet_trainer


class Backend:
    """Counts compilations and calls, and can break a graph's result as a faulty compiler would."""

    def __init__(self, spoil=lambda inputs, result: result):
        torch.compiler.reset()
        self.compilations = self.calls = 0
        self.spoil = spoil

    def __call__(self, graph, example_inputs):
        self.compilations += 1

        def run(*inputs):
            self.calls += 1
            return self.spoil(inputs, graph(*inputs))

        return run


def test_a_compiled_model_stays_compiled_after_a_rerun(recwarn):
    backend, locator = Backend(), AnomalyLocator(on_finding="skip")
    module = torch.compile(Model(root_loss, norm=True), backend=backend, fullgraph=True)
    quiet_trainer(locator).fit(module, make_loader(bad=[2 * SIZE + 1], value=0))
    assert [(f.op, f.samples) for f in locator.findings] == [("sqrt", [1])]
    assert (backend.compilations, backend.calls) == (1, 8)


def test_a_fault_of_compiled_code_alone_is_reported_as_that():
    def spoil(inputs, result):
        has_zero = any(tensor.shape == (SIZE, 6) and (tensor == 0).any() for tensor in inputs)
        return [value / 0 for value in result] if has_zero else result

    module = Model()
    module.net = torch.compile(module.net, backend=Backend(spoil))
    finding = fault(module, make_loader(bad=[2 * SIZE + 1], value=0))
    assert (finding.cause, finding.evidence["compiled_only"]) == ("not_reproducible", True)
    assert "only in compiled code" in finding.summary


class OtherDraws(Backend):
    """Takes other numbers from the same stream, as Inductor does."""

    def __call__(self, graph, example_inputs):
        def run(*inputs):
            torch.rand(7)
            return graph(*inputs)

        return run


@pytest.mark.parametrize(
    "draw",
    [lambda y: y / torch.randint(200, y.shape), lambda y: y / (torch.randn_like(y) < 2.7)],
)
def test_a_fault_that_follows_a_draw_is_not_the_compilers(draw):
    compiled = torch.compile(draw, backend=OtherDraws())
    module = Model(lambda module, x, y: compiled(module.net(x)).mean())
    finding = fault(module, make_loader(400))
    assert finding.cause == "not_reproducible"
    assert "fallback_random" in finding.hint
    assert not finding.evidence.get("compiled_only")
    assert "PyTorch" not in finding.hint
