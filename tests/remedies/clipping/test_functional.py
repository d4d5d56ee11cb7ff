import inspect
import math
import warnings

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_guard import clip_grad_norm_, clip_grad_value_
from lightning_guard.compat.tensors import stored_indices, stored_values
from lightning_guard.findings.errors import DegradedWarning
from lightning_guard.remedies.clipping import coalesce as duplicates
from tests.support import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta state")

NORM_TYPES = [2, 1, 0.5, 3, 0, -1, math.inf, -math.inf, "inf"]
both = pytest.mark.parametrize("norm_type", [None, 2], ids=["value", "norm"])


# Thresholds that send tiny gradients down the paths of large ones.
PATHS = {
    "copy": {},
    "fill holes": {"_SMALL_BYTES": 0, "_FEW_REPEATS": 1},
    "fold": {"_LARGE_BYTES": 0, "_FEW_REPEATS": -1, "_ROUND_BYTES": 40, "_ROUND_INPUT_BYTES": 200},
}


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    take(request.param, monkeypatch)


def take(path, monkeypatch):
    for name, threshold in PATHS[path].items():
        monkeypatch.setattr(duplicates, name, threshold)


def coo(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def densified(gradient):
    """Add the entries up plainly: torch 2.6's `to_dense` corrupts memory on some of these forms."""
    if not gradient.is_sparse:
        return gradient.to_dense()
    indices, values = tuple(stored_indices(gradient)), stored_values(gradient)
    dense = values.new_zeros(gradient.shape)
    return dense.index_put_(indices, values, accumulate=True) if indices else values.sum(dim=0)


def holding(gradient):
    parameter = torch.zeros_like(densified(gradient))
    parameter.grad = gradient
    return parameter


def check_against_dense(parameters, limit, norm_type, **tolerance):
    layouts = [p.grad.layout for p in parameters]
    twins = [holding(densified(p.grad.detach()).clone()) for p in parameters]
    if norm_type is None:
        assert clip_grad_value_(parameters, limit) is None
        nn.utils.clip_grad_value_(twins, limit)
    else:
        expected = nn.utils.clip_grad_norm_(twins, limit, norm_type)
        assert_close(clip_grad_norm_(parameters, limit, norm_type), expected, **tolerance)
    assert [p.grad.layout for p in parameters] == layouts
    for parameter, twin in zip(parameters, twins, strict=True):
        gradient = parameter.grad
        assert_close(densified(gradient), twin.grad, equal_nan=True, **tolerance)
        if gradient.is_sparse and gradient.is_coalesced() and gradient.sparse_dim():
            indices = list(map(tuple, gradient.indices().T.tolist()))
            assert indices == sorted(set(indices))


@st.composite
def gradients(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    kind = draw(st.sampled_from(["dense", "repeated", "repeated", "coalesced", "strided"]))
    if kind == "dense":
        return torch.randn(shape, dtype=dtype)
    sparse_dims, count = draw(st.integers(0, len(shape))), draw(st.integers(0, 30))
    indices = (torch.rand(sparse_dims, count) * torch.tensor(shape[:sparse_dims])[:, None]).long()
    # Eighths add up exactly, so a sum that cancels does so in any order.
    values = torch.randint(-20, 20, (2 * count, *shape[sparse_dims:])).to(dtype) / 8
    gradient = coo(indices, values[::2] if kind == "strided" else values[:count].clone(), shape)
    return gradient.coalesce() if kind == "coalesced" else gradient


@settings(max_examples=400)
@given(
    st.lists(gradients(), min_size=1, max_size=3),
    st.sampled_from([0, 0.3, 1, 1e4]),
    st.none() | st.sampled_from(NORM_TYPES),
    st.sampled_from(list(PATHS)),
)
def test_equals_torch_on_the_densified_gradients(grads, limit, norm_type, way):
    with pytest.MonkeyPatch.context() as monkeypatch:
        take(way, monkeypatch)
        check_against_dense(list(map(holding, grads)), limit, norm_type, rtol=1e-5, atol=1e-6)


@both
@pytest.mark.parametrize("skewed", [False, True])
def test_a_large_gradient_is_summed_in_its_own_buffer(skewed, norm_type):
    table = nn.Embedding(70_000, 64, sparse=True)
    ids = torch.from_numpy(np.random.default_rng(0).zipf(1.1, 66_000) % 70_000)
    ids = ids if skewed else torch.randint(70_000, (5_000,))
    ids_before = ids.clone()
    (table(ids) * torch.randn(len(ids), 64)).sum().backward()
    gradient = table.weight.grad
    address = stored_values(gradient).data_ptr()
    check_against_dense([table.weight], 1.0, norm_type, rtol=1e-3, atol=1e-6)
    assert table.weight.grad is gradient
    assert stored_values(gradient).data_ptr() == address
    assert len(stored_values(gradient)) == len(ids.unique())
    assert torch.equal(ids, ids_before)


def test_indices_beyond_32_bits_stay_apart():
    indices = torch.tensor([[1 << 19, 0, 1 << 19, 0], [5, 5, 5, (1 << 16) + 5]])
    sums = duplicates.summed(coo(indices, torch.ones(4), (1 << 20, 1 << 20)))
    assert sums.indices().tolist() == [[0, 0, 1 << 19], [5, (1 << 16) + 5, 5]]
    assert sums.values().tolist() == [1, 1, 2]


@both
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
def test_compressed_layouts(layout, norm_type):
    dense = 3 * torch.randn(4, 6) * (torch.rand(4, 6) > 0.6)
    blocks = (2, 2) if layout.startswith("b") else None
    gradient = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    parameter = gradient.clone().requires_grad_()
    parameter.grad = gradient
    check_against_dense([parameter, holding(torch.randn(3))], 1.0, norm_type)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_embeddings(kind, dtype, norm_type, path, accelerator):
    table = kind(9, 20, sparse=True, dtype=dtype, device=accelerator)
    output = table(torch.randint(0, 6, (5, 4), device=accelerator))
    (output * torch.randint_like(output, -4, 4)).sum().backward()
    check_against_dense([table.weight], 1.0, norm_type)


def test_complex_norm():
    values = torch.randn(3, 2, dtype=torch.complex64)
    check_against_dense([holding(coo([[1, 0, 1]], values, (3, 2)))], 1.0, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_inf_and_nan_end_as_in_torch(dtype, path):
    largest = torch.finfo(dtype).max
    column = torch.tensor([math.inf, 1, math.nan, 1, math.inf, -math.inf, largest, largest])

    def parameter(rows):
        indices = torch.arange(8)[None, rows] // 2
        return holding(coo(indices, column[rows, None].repeat(1, 20).to(dtype), (5, 20)))

    check_against_dense([parameter(slice(None))], 1.0, None)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(parameter(slice(6, 8)), 1.0, math.inf, error_if_nonfinite=True)


@both
@pytest.mark.parametrize("ids", [[1, 1, 3], [2]], ids=["repeated", "coalesced"])
def test_gradients_that_share_a_buffer(ids, norm_type, path):
    first, second = (nn.Embedding(4, 2, sparse=True) for _ in range(2))
    ids = torch.tensor(ids)
    (5 * (first(ids) + second(ids))).square().sum().backward()
    assert len({stored_values(t.weight.grad).data_ptr() for t in (first, second)}) == 1
    check_against_dense([first.weight, second.weight], 1.0, norm_type)


@both
@pytest.mark.parametrize("alias", [lambda g: g, torch.detach, stored_values])
def test_a_gradient_that_two_parameters_hold(alias, norm_type, path):
    gradient = coo([[1, 1, 0]], 4 * torch.randn(3, 2), (3, 2))
    check_against_dense([holding(gradient), holding(alias(gradient))], 1.0, norm_type)


@pytest.mark.parametrize("clip", [clip_grad_value_, clip_grad_norm_])
@pytest.mark.parametrize("flagged", [False, True])
@pytest.mark.parametrize("borrow", [lambda a: a, lambda a: torch.from_numpy(a.numpy())])
def test_memory_that_others_hold_is_left_alone(borrow, flagged, clip, path):
    theirs = torch.full((3, 2), 5.0)
    gradient = torch.sparse_coo_tensor(
        [[0, 1, 2]], borrow(theirs), (3, 2), is_coalesced=flagged, check_invariants=True
    )
    clip(parameter := holding(gradient), 1.0)
    assert parameter.grad.to_dense().max() <= 1
    assert (theirs == 5).all()


@both
def test_a_gradient_with_a_graph(norm_type, path):
    table = nn.Embedding(4, 2, sparse=True)
    loss = table(torch.tensor([1, 1, 3])).pow(3).sum()
    (table.weight.grad,) = torch.autograd.grad(loss, table.weight, create_graph=True)
    check_against_dense([table.weight], 0.1, norm_type)


@both
def test_accumulation_goes_on_after_clipping(norm_type, path):
    table = nn.Embedding(4, 2, sparse=True)
    for ids in ([3, 1, 3], [0, 3], [2, 1, 1]):
        before = 0 if table.weight.grad is None else table.weight.grad.to_dense()
        (2 * table(torch.tensor(ids))).sum().backward()
        added = 2.0 * torch.tensor(ids).bincount(minlength=4)[:, None].expand(4, 2)
        assert_close(table.weight.grad.to_dense(), before + added)
        check_against_dense([table.weight], 1.0, norm_type)


@pytest.mark.parametrize("norm_type", [None, *NORM_TYPES])
def test_dense_results_are_bit_identical(norm_type):
    dtypes = [torch.float32, torch.float32, torch.bfloat16, torch.float64]
    parameters = [holding(torch.randn(50, 7).to(dtype)) for dtype in dtypes]
    check_against_dense(parameters, 0.5, norm_type, rtol=0, atol=0)


def test_no_gradients():
    for parameters in ([], nn.Linear(2, 2).weight):
        assert clip_grad_value_(parameters, 1.0) is None
        assert_identical(clip_grad_norm_(parameters, 1.0), torch.tensor(0.0))


def test_an_empty_generator_warns_if_torch_does(recwarn):
    clip_grad_norm_(nn.ReLU().parameters(), 1.0)
    ours = len(recwarn)
    warnings.simplefilter("always")
    nn.utils.clip_grad_norm_(nn.ReLU().parameters(), 1.0)
    assert len(recwarn) == 2 * ours


@pytest.mark.parametrize("ours", [clip_grad_value_, clip_grad_norm_])
def test_signatures_are_torchs(ours):
    def outline(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert outline(ours) == outline(getattr(nn.utils, ours.__name__))


@pytest.mark.parametrize("clip", [clip_grad_value_, clip_grad_norm_])
@pytest.mark.parametrize("limit", [-1, math.nan])
def test_a_limit_that_would_fill_the_zeros_is_refused(clip, limit):
    with pytest.raises(ValueError, match="at least 0"):
        clip(holding(torch.eye(2).to_sparse()), limit)


@both
def test_a_device_without_sparse_kernels(norm_type, monkeypatch):
    gradient = coo([[2, 0, 2, 1], [1, 1, 1, 0]], 3 * torch.randn(4, 2, 3), (3, 2, 2, 3))

    def missing(*args):
        raise NotImplementedError

    monkeypatch.setattr(duplicates, "_BAG_DTYPES", ())
    monkeypatch.setattr(duplicates, "_coalesce", missing)
    monkeypatch.setattr(torch.Tensor, "coalesce", missing)
    check_against_dense([holding(gradient)], 1.0, norm_type)


def test_without_the_private_use_count_it_copies(monkeypatch):
    take("fold", monkeypatch)
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with pytest.warns(DegradedWarning, match="copies sparse gradients"):
        check_against_dense([holding(coo([[1, 1]], torch.ones(2, 2), (3, 2)))], 1.0, None)


def test_with_fabric():
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    table = nn.Embedding(4, 2, sparse=True)
    model, optimizer = fabric.setup(table, torch.optim.SGD(table.parameters(), lr=1.0))
    before = table.weight.detach().clone()
    fabric.backward(0.75 * model(torch.tensor([1, 1, 3])).sum())
    clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert_close((before - table.weight)[:, 0], torch.tensor([0, 1, 0, 0.75]))
