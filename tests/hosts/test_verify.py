"""`verify_gradients`, and the forms of batch that it accepts."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_guard import verify_gradients
from lightning_guard.checks.gradient.compare.projection import Sketcher
from tests.checks.gradient.models import Batch, Parts
from tests.support import Case, assert_identical


def classify(model, batch):
    return F.cross_entropy(model(batch.x), batch.label)


def test_the_table_matches_plain_backward_passes_and_prints():
    model, batch = Parts(), Batch(12)
    report = verify_gradients(model, batch, classify)
    assert report.passed
    assert [row["size"] for row in report.table] == [1, 2, 4, 8, 12]
    for row in report.table:
        model.zero_grad()
        F.cross_entropy(model(batch.x[: row["size"]]), batch.label[: row["size"]]).backward()
        norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        assert row["gradient_norm"] == pytest.approx(float(norm), rel=1e-5)
    header = str(report).splitlines()[-6]
    assert " ".join(header.split()) == "size gradient norm error spread tolerance"


def test_the_model_and_the_random_stream_are_left_alone():
    model, batch = Parts(), Batch()
    classify(model, batch).backward()

    def state():
        gradients = [p.grad for p in model.parameters()]
        return copy.deepcopy([model.state_dict(), gradients, vars(batch), torch.get_rng_state()])

    before = state()
    with torch.no_grad():
        assert verify_gradients(
            model, batch, lambda m, b: F.dropout(m(b.x.mul_(2))).square().mean()
        )
    assert_identical(state(), before)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("healthy_dict_batch_with_logging", "verified"),
        ("healthy_time_major", "verified"),
        ("healthy_dropout", "verified"),
        ("view_instead_of_permute", "sample_mixing"),
    ],
)
def test_a_lightning_module_needs_no_trainer(name, cause):
    _, module, data, _ = Case.named(f"gradient/{name}").load()
    assert verify_gradients(module, next(iter(data["train_dataloaders"]))).finding.cause == cause


def test_wrong_arguments_and_a_broken_step_raise():
    for loss_fn in (None, F.mse_loss, nn.MSELoss()):
        with pytest.raises(TypeError, match="must take the model and a batch"):
            verify_gradients(Parts(), Batch(), loss_fn)
    with pytest.raises(TypeError, match="must be a torch"):
        verify_gradients(classify, Batch())
    with pytest.raises(AttributeError, match="missing"):
        verify_gradients(Parts(), Batch(), lambda model, batch: batch.missing)


def test_time_major_inputs_with_as_many_steps_as_samples():
    def forecast(model, batch):
        return F.mse_loss(model.lstm(batch[0])[0][-1], batch[1])

    assert verify_gradients(Parts(), (torch.randn(8, 8, 12), torch.randn(8, 12)), forecast)


def test_time_major_inputs_and_targets():
    def predict(model, batch):
        return F.mse_loss(model.lstm(batch[0])[0], batch[1])

    report = verify_gradients(Parts(), (torch.randn(9, 4, 12), torch.randn(9, 4, 12)), predict)
    assert (report.passed, report.table[-1]["size"]) == (True, 4)


@pytest.mark.parametrize(("reduce", "cause"), [("mean", "verified"), ("sum", "sum_reduction")])
def test_a_shared_member_as_long_as_the_batch(reduce, cause):
    def loss(model, batch):
        return getattr(model(batch["x"] * batch["gains"]).square(), reduce)()

    batch = {"x": torch.randn(10, 10), "gains": torch.rand(10)}
    assert verify_gradients(Parts(), batch, loss).finding.cause == cause


@pytest.mark.parametrize(("reduce", "cause"), [("mean", "verified"), ("sum", "sum_reduction")])
def test_a_list_of_differently_sized_samples(reduce, cause):
    def loss(model, batch):
        pooled = torch.stack([model(points).amax(dim=0) for points in batch[0]])
        return F.cross_entropy(pooled, torch.tensor(batch[1]), reduction=reduce)

    batch = [torch.randn(n, 10) for n in (3, 6, 5, 10, 2, 4, 9)], [0, 1, 2, 3, 0, 1, 2]
    assert verify_gradients(Parts(), batch, loss).finding.cause == cause


def assert_needs_a_splitter(report):
    assert report.finding.cause == "not_checked"
    assert "split_batch" in report.finding.hint


@pytest.mark.parametrize("delimiter", ["offsets", "lengths"])
def test_samples_that_lie_end_to_end_need_a_splitter(delimiter):
    def loss(model, batch):
        ends = batch[delimiter]
        offsets = ends if delimiter == "offsets" else ends.cumsum(0) - ends
        return F.cross_entropy(model(batch["tokens"], offsets), batch["label"])

    ends = {"offsets": [0, 3, 4, 9], "lengths": [3, 1, 5, 5]}[delimiter]
    labels = torch.tensor([2, 0, 3, 1])
    batch = {"tokens": torch.arange(14), delimiter: torch.tensor(ends), "label": labels}
    assert_needs_a_splitter(verify_gradients(nn.EmbeddingBag(30, 4), batch, loss))


def test_time_major_inputs_with_flattened_targets_need_a_splitter():
    def loss(model, batch):
        states, _ = model.lstm(model.embed(batch[0]))
        return F.cross_entropy(model.words(states).flatten(0, 1), batch[1])

    report = verify_gradients(Parts(), (torch.randint(30, (7, 4)), torch.randint(30, (28,))), loss)
    assert_needs_a_splitter(report)


def test_members_that_index_each_other_out_of_order_need_a_splitter():
    def loss(model, batch):
        points, owners, labels = batch
        return F.cross_entropy(
            torch.zeros(len(labels), 3).index_add(0, owners, model(points)), labels
        )

    def split(batch, samples):
        points, owners, labels = batch
        places, rows = (torch.tensor(samples)[:, None] == owners).nonzero().T
        return points[rows], places, labels[samples]

    model = nn.Linear(2, 3)
    batch = torch.randn(9, 2), torch.tensor([0, 3, 0, 1, 2, 2, 3, 0, 3]), torch.randint(3, (4,))
    report = verify_gradients(model, batch, loss)
    assert (report.passed, report.finding.cause) == (False, "not_checked")
    assert "split_batch" in report.finding.hint
    report = verify_gradients(model, batch, loss, split_batch=split, batch_sizes=[1, 2, 4])
    assert report.finding.cause == "verified"


def test_graphs_that_lie_end_to_end_need_a_splitter():
    def loss(model, batch):
        nodes, (sources, targets), reverse = batch["nodes"], batch["edges"], batch["reverse"]
        messages = model(nodes)[sources] * batch["bonds"]
        hidden = torch.zeros(len(nodes), 3).index_add(0, targets, messages - messages[reverse] / 2)
        pooled = torch.zeros(batch["size"], 3).index_add(0, batch["owners"], hidden.tanh())
        return F.cross_entropy(pooled, batch["labels"])

    owners = torch.arange(6).repeat_interleave(torch.tensor([3, 2, 4, 1, 3, 2]))
    first = (owners.diff() == 0).nonzero().flatten()
    edges = torch.stack([first, first + 1, first + 1, first], 1).view(-1, 2).T
    batch = {"nodes": torch.randn(15, 2), "edges": edges, "bonds": torch.randn(18, 1), "size": 6}
    batch |= {"reverse": torch.arange(18) ^ 1, "owners": owners, "labels": torch.arange(6) % 3}
    assert_needs_a_splitter(verify_gradients(nn.Linear(2, 3), batch, loss))


def test_a_count_that_comes_with_the_batch_is_no_sum():
    def loss(model, batch):
        return model(batch["x"]).square().sum() / batch["count"]

    report = verify_gradients(Parts(), {"x": torch.randn(8, 10), "count": 8}, loss)
    assert (report.finding.cause, "split_batch" in report.finding.hint) == ("not_checked", True)


def test_a_count_that_is_clamped_to_one_is_no_sum():
    def loss(model, batch):
        return model(batch.x).square().sum() / (batch.value > 100).sum().clamp(min=1)

    assert verify_gradients(Parts(), Batch(), loss).finding.cause == "not_checked"


def test_a_batch_of_an_unknown_form():
    finding = verify_gradients(Parts(), object(), classify).finding
    assert (finding.cause, "split_batch" in finding.hint) == ("not_checked", True)


def test_a_batch_at_its_optimum_is_no_alarm():
    features, targets = torch.randn(16, 5), torch.randn(16, 4)
    model = nn.Linear(5, 4, bias=False)
    model.weight.data = torch.linalg.lstsq(features, targets).solution.T.contiguous()
    report = verify_gradients(model, (features, targets), lambda m, b: F.mse_loss(m(b[0]), b[1]))
    assert report.passed
    assert report.table[-1]["gradient_norm"] < 1e-5


def test_a_unit_that_rounding_flips_is_no_alarm():
    def loss(model, batch):
        hidden = model.body[0](batch.x)
        # Sample 0 has a unit at zero, and other kernels for other sizes round it either way.
        edge = model.body[0](first)[0, 0].detach() + (1e-8 if len(hidden) > 2 else -1e-8) * 12
        hidden = torch.cat([hidden[:, :1] - edge, hidden[:, 1:]], dim=1)
        return F.cross_entropy(model.head(model.body[1:](hidden)), batch.label)

    batch = Batch()
    first = batch.x[:1].clone()
    report = verify_gradients(Parts(), batch, loss)
    assert report.finding.cause == "verified", report
    assert 1e-3 < report.table[-1]["error"] <= report.table[-1]["tolerance"]


@settings(max_examples=25)
@given(shape=st.lists(st.integers(1, 40), max_size=3), seed=st.integers(0, 99))
def test_a_sketch_is_linear_and_sees_every_element(shape, seed):
    torch.manual_seed(seed)
    first, second, single = torch.randn(shape), torch.randn(shape), torch.zeros(shape)
    single.view(-1)[torch.randint(single.numel(), ())] = 1

    def sketch(gradient):
        return torch.from_numpy(Sketcher(["weight"])({"weight": gradient}))

    exactly = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close(
        sketch(first + 2 * second), sketch(first) + 2 * sketch(second), **exactly
    )
    assert 0.6 < sketch(single).norm() < 1.4
    assert 0.6 < sketch(first).norm() / first.norm() < 1.4


def test_a_sparse_sketch_sums_duplicates():
    indices, values = torch.tensor([[5, 70_000, 5]]), torch.randn(3, 8)
    gradient = torch.sparse_coo_tensor(indices, values, (10**9, 8), check_invariants=True)
    first, second = (Sketcher(["table"])({"table": g}) for g in (gradient, gradient.coalesce()))
    assert first.any()
    assert first == pytest.approx(second, abs=1e-5)


def test_it_does_not_advise_calling_itself():
    numbers = iter(range(100))
    report = verify_gradients(
        nn.Linear(2, 1), torch.rand(4, 2), lambda model, x: model(x).mean() * next(numbers)
    )
    assert report.finding.cause == "not_checked"
    assert "verify_gradients" not in str(report)


def test_a_step_that_reads_a_config_is_checked():
    config = pytest.importorskip("omegaconf").OmegaConf.create({"base": 0.1, "weight": "${base}"})
    assert verify_gradients(
        nn.Linear(2, 1), torch.rand(4, 2), lambda model, x: model(x).square().mean() * config.weight
    )


def test_a_step_gets_a_copy_of_a_tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))

    def reading(model, x):
        tokenizer.add_tokens(["c"])
        return model(x).square().mean() * tokenizer.token_to_id("b")

    def saving(model, x):
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        return model(x).square().mean()

    assert verify_gradients(nn.Linear(2, 1), torch.rand(4, 2), reading)
    assert (
        verify_gradients(nn.Linear(2, 1), torch.rand(4, 2), saving).finding.cause == "not_checked"
    )
    assert (tokenizer.get_vocab_size(), list(tmp_path.iterdir())) == (2, [])
