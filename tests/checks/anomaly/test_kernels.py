"""Code that a dispatch mode cannot see into."""

import ctypes
import math

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import SIZE, Model, fault, make_loader, source_of
from tests.support import quiet_trainer

ROW = 2 * SIZE + 1

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard ", "ignore:flex_attention called")


def raw(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def kernel(function, x):
    x, out = x.contiguous(), torch.empty(x.shape)
    with np.errstate(all="ignore"):
        function(raw(x), out=raw(out))
    return out


@pytest.fixture(params=["old NaNs", "as it comes"])
def memory(request):
    torch.use_deterministic_algorithms(request.param == "old NaNs")  # which fills `empty` with NaN
    yield
    torch.use_deterministic_algorithms(False)


def through_numpy(function, x):
    return torch.from_numpy(function(x.numpy()))


@pytest.mark.usefixtures("memory")
def test_a_kernel_that_makes_the_nan():
    module = Model(lambda module, x, y: module.net(kernel(np.sqrt, x)).mean())
    finding = fault(module, make_loader(bad=[ROW], value=-1))
    assert (finding.cause, finding.op, finding.samples) == ("unknown", "custom kernel", [1])
    assert "torch.empty" in source_of(finding)


@pytest.mark.usefixtures("memory")
@pytest.mark.parametrize("outside", [kernel, through_numpy])
@pytest.mark.parametrize(("value", "cause"), [(-1, "domain"), (math.nan, "bad_input")])
def test_a_kernel_that_passes_a_nan_on(outside, value, cause):
    module = Model(lambda module, x, y: module.net(outside(np.tanh, x.sqrt())).mean())
    finding = fault(module, make_loader(bad=[ROW], value=value))
    assert (finding.cause, finding.samples) == (cause, [1])


def test_a_nan_that_was_masked_earlier_does_not_take_the_kernels_blame():
    def loss(module, x, y):
        return module.net(kernel(np.sqrt, x) + x.log().nan_to_num()).mean()

    assert fault(Model(loss), make_loader(bad=[ROW], value=-1)).op == "custom kernel"


@pytest.mark.usefixtures("memory")
def test_a_kernels_nan_in_validation():
    class Validating(Model):
        def validation_step(self, batch):
            self.log("error", self.net(kernel(np.sqrt, batch[0])).mean())

    locator = AnomalyLocator()
    quiet_trainer(locator).validate(Validating(), make_loader(bad=[ROW], value=-1))
    assert [(f.op, f.samples) for f in locator.findings] == [("custom kernel", [1])]


LIBRARY = torch.library.Library("guard_tests", "DEF")
LIBRARY.define("attend(Tensor x) -> (Tensor output, Tensor log_sumexp)")
LIBRARY.define("attend_backward(Tensor gradient, Tensor x, Tensor log_sumexp) -> Tensor")
LIBRARY.impl("attend", lambda x: (x.clone(), torch.tensor([0.5, math.inf])), "CPU")
LIBRARY.impl("attend_backward", lambda gradient, x, _: gradient / (x != 0), "CPU")


class Attend(torch.autograd.Function):
    """Pads its statistics with Inf, as memory-efficient attention does."""

    @staticmethod
    def forward(ctx, x: Tensor):
        output, statistics = torch.ops.guard_tests.attend(x)
        ctx.save_for_backward(x, statistics)
        return output

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.guard_tests.attend_backward(gradient, *ctx.saved_tensors)


def test_the_padding_of_attentions_statistics_is_no_origin():
    module = Model(lambda module, x, y: Attend.apply(module.net(x) * x[:, :1]).mean())
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert (finding.op, finding.stage) == ("attend_backward", "backward")


def attended(x):
    heads = x[:, None, :, None].expand(-1, 1, -1, 16).contiguous()
    return flex.flex_attention(heads, heads, heads, lambda score, b, h, i, j: score + (i - j))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="no mode can take a higher-order op")
def test_flex_attention_does_not_break_the_trail(accelerator):
    module = Model(lambda module, x, y: module.net(attended(x.log())[:, 0, :, 0]).mean())
    finding = fault(module, make_loader(bad=[ROW], value=-1), accelerator=accelerator)
    assert (finding.op, finding.samples, finding.evidence["fix_verified"]) == ("log", [1], True)


def test_a_complex_overflow_is_measured():
    def loss(module, x, y):
        return (module.net(x) * torch.complex(x[:, :1], y).square()).abs().mean()

    finding = fault(Model(loss), make_loader(bad=[ROW], value=1e25))
    assert (finding.cause, finding.evidence["dtype"]) == ("overflow", "complex64")
    assert finding.evidence["true_magnitude"] == pytest.approx(1e50, rel=1e-3)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="no mode can take a higher-order op")
def test_nor_does_its_backward(accelerator, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses to train on a CPU

    def loss(module, x, y):
        return (attended(module.net[0](x))[:, 0, :, 0].square() * x[:, :1]).sqrt().mean()

    finding = fault(Model(loss), make_loader(bad=[ROW], value=0), accelerator=accelerator)
    assert (finding.op, finding.samples) == ("sqrt", [1])
    assert "flex_attention" in finding.evidence["facts"]["Path"]
