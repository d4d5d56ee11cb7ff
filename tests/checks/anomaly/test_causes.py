"""Each kind of birth gets its cause, its line and its samples, among harmless look-alikes."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_guard import AnomalyLocator
from tests.checks.anomaly.programs import SIZE, Model, fault, make_loader, plain_loss, source_of
from tests.support import in_rerun, quiet_trainer

ROW = 2 * SIZE + 1
INF = math.inf
MISSING = torch.tensor([math.nan])


def masked(x):
    """Return four scores a sample, all -inf where its `x` is 0."""
    return x.expand(-1, 4).masked_fill(x == 0, -INF)


def by_hand_softmax(scores):
    return (scores - scores.amax(dim=1, keepdim=True)).exp()


def spread(x):
    return x[: 1 if (x == 0).any() else SIZE].var()


# `x` is a column that depends on the weights, exactly 0 in one sample and positive elsewhere.
BIRTHS = [
    (lambda x: x.log(), "domain", "log", "forward"),
    (lambda x: (x - 1e-6).sqrt(), "domain", "sqrt", "forward"),
    (lambda x: torch.acos(1.000001 - x.tanh()), "domain", "acos", "forward"),
    (lambda x: torch.logit(x.tanh() / 2), "domain", "logit", "forward"),
    (lambda x: 1 / x, "division_by_zero", "reciprocal", "forward"),
    (lambda x: x / x.abs(), "division_by_zero", "div", "forward"),
    (lambda x: x.rsqrt(), "division_by_zero", "rsqrt", "forward"),
    (lambda x: x**-1.5, "division_by_zero", "pow", "forward"),
    (lambda x: (x + 100 * (x == 0)).exp(), "overflow", "exp", "forward"),
    (lambda x: (x + 1e4 * (x == 0)).exp(), "overflow", "exp", "forward"),
    (lambda x: (x + 1e5 * (x == 0)).half().float(), "overflow", "to", "forward"),
    (lambda x: (x + 1e30 * (x == 0)) @ torch.full((1, 3), 1e9), "overflow", "matmul", "forward"),
    (lambda x: masked(x).softmax(1), "empty_reduction", "softmax", "forward"),
    (lambda x: masked(x).log_softmax(1), "empty_reduction", "log_softmax", "forward"),
    (lambda x: by_hand_softmax(masked(x)), "empty_reduction", "sub", "forward"),
    (lambda x: masked(x) * (x != 0), "domain", "mul", "forward"),
    (
        lambda x: F.cross_entropy(masked(x).add(torch.zeros(4)), torch.zeros(SIZE).long()),
        "empty_reduction",
        "log_softmax",
        "forward",
    ),
    (lambda x: masked(x).amax(1) @ torch.randn(SIZE), "empty_reduction", "amax", "forward"),
    (lambda x: masked(x).logsumexp(1), "empty_reduction", "logsumexp", "forward"),
    (lambda x: x.sqrt(), "singular_gradient", "sqrt", "backward"),
    (lambda x: torch.acos(1 - x.tanh()), "singular_gradient", "acos", "backward"),
    (lambda x: torch.where(x > 0, x.log(), 0), "singular_gradient", "log", "backward"),
    (lambda x: x**0.3, "singular_gradient", "pow", "backward"),
]


def through(function):
    def loss(module, features, targets):
        return function((module.net(features).square() + 0.1) * features[:, :1]).mean()

    return loss


@pytest.mark.parametrize(("function", "cause", "op", "stage"), BIRTHS)
def test_birth(function, cause, op, stage):
    finding = fault(Model(through(function)), make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.op, finding.stage) == (cause, op, stage)
    assert (finding.batch_idx, finding.samples, finding.file) == (2, [1], __file__)
    assert finding.evidence["dataset_indices"] == [ROW]


@pytest.mark.parametrize(
    ("function", "op"),
    [(lambda x: x[: SIZE * int(x.min() > 0)].mean(), "mean"), (spread, "var")],
)
def test_reduction_over_too_few(function, op):
    finding = fault(Model(through(function)), make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.op, finding.samples) == ("empty_reduction", op, [1])


@pytest.mark.parametrize(
    ("exponent", "precision", "wider"),
    [(20, "16-true", "float32"), (100, "32-true", "float64"), (1e4, "32-true", None)],
)
def test_overflow_says_which_dtype_would_hold_it(exponent, precision, wider):
    module = Model(through(lambda x: (x + exponent * (x == 0)).exp()), torch.optim.SGD)
    finding = fault(module, make_loader(bad=[ROW], value=0), precision=precision)
    assert finding.evidence["wider_dtype"] == wider
    assert "not memory corruption" in str(finding)


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed"])
def test_every_precision(precision):
    finding = fault(Model(through(torch.log)), make_loader(bad=[ROW], value=0), precision=precision)
    assert (finding.cause, finding.samples) == ("domain", [1])
    assert finding.evidence["operands"] == {"input": "0"}


def test_masked_missing_targets_are_not_blamed_for_another_fault():
    def loss(module, features, targets):
        targets[0] = math.nan
        errors = module.net(features.log()) - targets  # culprit
        return errors[~targets.isnan()].square().mean()

    finding = fault(Model(loss), make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.op, finding.samples) == ("domain", "log", [1])


def test_the_harmful_one_of_two_bad_inputs_is_named():
    def loss(module, features, targets):
        errors = targets - module.net(features)
        return errors[~targets.isnan()].square().mean()

    loader = make_loader(bad=[ROW])
    loader.dataset.tensors[1][::SIZE] = math.nan
    finding = fault(Model(loss), loader)
    assert (finding.evidence["place"], finding.batch_idx, finding.samples) == ("batch[0]", 2, [1])


def test_a_logarithm_used_as_a_mask_is_not_blamed():
    def loss(module, features, targets):
        mask = torch.ones(SIZE, 6).tril().log()
        scores = mask + module.net(features) / features[:, :1]
        return scores.softmax(dim=1)[:, 0].mean()

    finding = fault(Model(loss), make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.op) == ("division_by_zero", "div")


def test_fully_padded_row_in_attention():
    def loss(module, features, targets):
        tokens = features.view(SIZE, 3, 2)
        padding = (features[:, :1] == 0).expand(-1, 3)
        return module.attention(tokens, tokens, tokens, key_padding_mask=padding)[0].mean()

    module = Model(loss)
    module.attention = nn.MultiheadAttention(2, 2, batch_first=True)
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert (finding.cause, finding.module, finding.samples) == ("empty_reduction", "attention", [1])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.t(),
        lambda x: x.flatten(),
        lambda x: x.t().flatten(),
        lambda x: x[:, :SIZE].t(),
        lambda x: x.flip(0),
        lambda x: x[x < 1],
    ],
)
def test_samples_survive_any_rearrangement(arrange):
    def loss(module, features, targets):
        return plain_loss(module, features, targets) + arrange(features).log().mean()

    assert fault(Model(loss), make_loader(bad=[ROW], value=0)).samples == [1]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(("function", "stage"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_activation_checkpointing(reentrant, function, stage):
    def block(x):
        return function(x * 2).tanh() * x

    module = Model(
        through(
            lambda x: (
                checkpoint(block, x, use_reentrant=reentrant)
                + (function(x) if stage == "forward" else 0)
            )
        )
    )
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert (finding.op, finding.stage, finding.samples) == (function.__name__, stage, [1])


def test_uninitialised_memory_is_named():
    def loss(module, features, targets):
        torch.use_deterministic_algorithms(True)  # fills new memory with NaN
        scratch = torch.empty(SIZE, 1)
        torch.use_deterministic_algorithms(False)
        scratch[:3] = module.net(features)[:3]
        return scratch.mean()

    finding = fault(Model(loss), make_loader())
    assert (finding.cause, finding.op) == ("not_reproducible", "empty")
    assert "Uninitialised" in finding.summary


def test_uninitialised_memory_that_was_overwritten_is_not_blamed():
    def loss(module, features, targets):
        torch.use_deterministic_algorithms(True)
        scratch = torch.empty(SIZE, 1)
        torch.use_deterministic_algorithms(False)
        scratch[:3] = module.net(features)[:3]
        scratch[3:] = MISSING
        return scratch.mean()

    assert "Uninitialised" not in fault(Model(loss), make_loader()).summary


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_a_value_from_numpy_is_blamed_where_it_enters():
    def loss(module, features, targets):
        weights = torch.tensor(1 / np.asarray(features[:, :1].tolist(), dtype=np.float32))
        return (weights * module.net(features)).mean()

    finding = fault(Model(loss), make_loader(bad=[ROW], value=0))
    assert "torch.tensor(1 / np" in source_of(finding)
    assert finding.samples == [1]


def test_a_fault_that_vanishes_on_a_rerun():
    def glitch(module, features, targets):
        is_due = module.global_step == 2 and not in_rerun()
        return module.net(features * (math.nan if is_due else 1.0)).mean()

    finding = fault(Model(glitch), make_loader())
    assert (finding.cause, finding.batch_idx, finding.line) == ("not_reproducible", 2, None)
    assert all(word in finding.hint for word in ("kernel", "uninitialised", "hardware"))


def test_the_nan_behind_an_exception_is_reported_and_the_exception_kept():
    locator = AnomalyLocator()
    module = Model(through(lambda x: torch.distributions.Normal(x / x, 1, True).log_prob(x)))
    with pytest.warns(UserWarning, match="division"), pytest.raises(ValueError, match="loc"):
        quiet_trainer(locator).fit(module, make_loader(bad=[ROW], value=0))
    (finding,) = locator.findings
    assert (finding.cause, finding.op, finding.samples) == ("division_by_zero", "div", [1])


def test_an_unrelated_exception_is_not_blamed_on_a_masked_nan():
    def loss(module, features, targets):
        return features.nan_to_num() @ features

    locator = AnomalyLocator()
    with pytest.raises(RuntimeError, match="shapes"):
        quiet_trainer(locator).fit(Model(loss), make_loader(bad=[0]))
    assert [(each.cause, each.samples) for each in locator.findings] == [("exception", None)]


def test_an_op_inside_a_library_also_shows_the_users_line():
    from torchmetrics.functional import cosine_similarity

    module = Model(through(lambda x: cosine_similarity(x.expand(-1, 2), torch.ones(SIZE, 2))))
    finding = fault(module, make_loader(bad=[ROW], value=0))
    assert "torchmetrics" in finding.file
    assert finding.evidence["own_file"] == __file__
    assert "cosine_similarity(x.expand" in str(finding)
