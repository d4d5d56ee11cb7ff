"""When the op lies in someone else's code, the report leads back to the user's line."""

import inspect
import runpy
import tempfile

import pytest
import torch

from lightning_guard import GuardError
from tests.checks.anomaly.programs import SIZE, Model, fault, make_loader

ROW = SIZE + 1
LIBRARY = """
import torch
from torch.utils.checkpoint import checkpoint

class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sqrt()

    @staticmethod
    def backward(context, gradient):
        return gradient / (2 * context.saved_tensors[0].sqrt())

def log(x):
    return x.log()

def custom_root(x):
    return Root.apply(x)

def recomputed_root(x):
    return checkpoint(lambda x: x.sqrt(), x, use_reentrant=True)

def call(function, x):
    return function(x)
"""


def load(path, source=LIBRARY, name="layers"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    return runpy.run_path(str(path), run_name=name)


def fault_in(function, value=0):
    def loss(module, features, targets):
        return function(module.net(features).square() * features[:, :1]).mean()

    line = inspect.getsourcelines(loss)[1] + 1
    return fault(Model(loss), make_loader(bad=[ROW], value=value)), (__file__, line)


def own_line(finding):
    return finding.evidence["own_file"], finding.evidence["own_line"]


@pytest.mark.parametrize("function", ["log", "custom_root", "recomputed_root"])
@pytest.mark.parametrize("folder", ["site-packages", ".cache/hub"])
def test_forward_and_backward(tmp_path, folder, function):
    path = tmp_path / folder / "layers.py"
    finding, expected = fault_in(load(path)[function])
    assert (finding.file, own_line(finding)) == (str(path), expected)


def test_code_that_a_library_generates_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    generated = load(tmp_path / "conv_propagate_x8k2.py", name="conv_propagate")
    library = load(tmp_path / "site-packages" / "layers.py")
    finding, _ = fault_in(torch.fx.symbolic_trace(lambda x: x.log()))
    assert finding.evidence["own_file"] == __file__
    finding, _ = fault_in(lambda x: generated["call"](library["log"], x))
    assert finding.evidence["own_file"] == __file__


def test_a_step_that_is_installed_too_is_not_called_the_users(tmp_path):
    source = "def step(self, batch):\n    return self.loss(self.net(batch[0]) * 0).mean()\n"
    project = tmp_path / "site-packages" / "project.py"
    installed = type("Installed", (Model,), {"training_step": load(project, source)["step"]})
    library = load(tmp_path / "site-packages" / "layers.py")
    finding = fault(installed(library["log"]), make_loader())
    assert f"Caller    {project}:2 return self.loss(" in str(finding)
    assert "own_file" not in finding.evidence
    assert "your" not in str(finding).lower()


def test_the_report_and_the_exception_show_the_line_whole(tmp_path):
    finding, (file, line) = fault_in(load(tmp_path / "site-packages" / "layers.py")["log"])
    text = f"{file}:{line} return function(module.net(features).square() * features[:, :1]).mean()"
    assert f"Your line {text}\n  Sample" in str(finding)
    assert text in str(GuardError(finding))
    assert "inside a library" in finding.hint


def test_a_line_that_only_reads_a_bad_input_is_not_blamed(tmp_path):
    log = load(tmp_path / "site-packages" / "layers.py")["log"]
    module = Model(lambda module, features, _: module.net(log(features)).mean())
    facts = fault(module, make_loader(bad=[ROW])).evidence["facts"]
    assert "Your line" not in facts
    assert f"called from {__file__}" in facts["First use"]


def test_an_infinity_that_the_code_masks_does_not_hide_the_nan_beside_it():
    def normalise(x):
        degrees = torch.cat([torch.zeros_like(x), x], dim=1).pow(-0.5)
        return degrees.masked_fill(degrees == torch.inf, 0)

    finding, _ = fault_in(normalise, value=-1)
    assert (finding.cause, finding.evidence["result"]) == ("domain", "NaN")


def test_a_linear_layers_operands_have_its_names():
    module = Model(lambda module, features, _: module.net[0](features).mean())
    module.net[0].weight.data.fill_(100)
    finding = fault(module, make_loader(bad=[ROW], value=3e38))
    operands = {name: text.split(" from")[0] for name, text in finding.evidence["operands"].items()}
    assert (operands["bias"], operands["input"]) == ("float32[8]", "float32[4, 6]")
