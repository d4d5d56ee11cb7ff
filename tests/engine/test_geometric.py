"""Batches of graphs, on a small stand-in for PyTorch Geometric. tests/real has the real one."""

import weakref
from collections import UserDict

import pytest
import torch

from lightning_guard import replay, verify_gradients
from lightning_guard.engine.batches.tree import clone_batch
from tests.checks.anomaly.programs import Model, fault


class Store(UserDict):
    """Like the library's, it needs its graph and does not keep it alive."""

    def __init__(self, graph, members):
        super().__init__(members)
        self.graph = weakref.ref(graph)


class Graph:
    edge_stores = ()

    def __init__(self, **members):
        self._store = Store(self, members)

    def __copy__(self):
        return type(self)(**self._store)

    def __getitem__(self, key):
        return self._store.graph()._store[key]

    @property
    def stores(self):
        return [self._store]

    def keys(self):
        return list(self._store)

    def to(self, device, **options):
        return self

    def to_dict(self):
        return dict(self._store)


class Batch(Graph):
    @classmethod
    def from_data_list(cls, graphs, follow_batch=()):
        counts = torch.tensor([len(graph["x"]) for graph in graphs])
        return cls(
            x=torch.cat([graph["x"] for graph in graphs]),
            batch=torch.arange(len(graphs)).repeat_interleave(counts),
        )

    @property
    def num_graphs(self):
        return int(self["batch"].max()) + 1

    def get_example(self, position):
        return Graph(x=self["x"][self["batch"] == position])


def make_batch(bad=None):
    """There are as many graphs as features, so the wrong axis is as long as the batch."""
    graphs = [Graph(x=torch.rand(2 + n, 6)) for n in range(6)]
    if bad is not None:
        graphs[bad]["x"][0, 1] = float("nan")
    return Batch.from_data_list(graphs)


class Pooling(Model):
    def training_step(self, batch):
        owners = batch["batch"]
        sums = torch.zeros(int(owners.max()) + 1, 1).index_add(0, owners, self.net(batch["x"]))
        return self.loss(sums.square())


@pytest.mark.parametrize(
    ("reduce", "cause"), [(torch.mean, "verified"), (torch.sum, "sum_reduction")]
)
def test_the_gradient_check_splits_by_graph(reduce, cause):
    report = verify_gradients(Pooling(reduce), make_batch())
    assert (report.finding.cause, report.table[-1]["size"]) == (cause, 6)


def test_a_batch_that_was_edited_after_collation_is_not_split():
    batch = make_batch()
    batch.stores[0]["degree"] = torch.ones(len(batch["x"]))
    finding = verify_gradients(Pooling(torch.mean), batch).finding
    assert (finding.cause, "split_batch" in finding.hint) == ("not_checked", True)


def test_a_dense_batch_is_split_along_its_first_axis():
    class Dense(Batch):
        @property
        def num_graphs(self):
            raise ValueError("Can not infer the number of graphs")

    batch = Dense(x=torch.rand(4, 5, 6))
    report = verify_gradients(Model(), batch, lambda model, batch: model.net(batch["x"]).mean())
    assert (report.finding.cause, report.table[-1]["size"]) == ("verified", 4)


def test_a_copy_outlives_the_batch_and_shares_nothing():
    batch = make_batch()
    features, twin = batch["x"].clone(), clone_batch(batch)
    batch["x"].zero_()
    del batch
    assert torch.equal(twin["x"], features)


def test_a_bad_node_is_named_by_its_key_and_its_graph_and_replays():
    finding = fault(Pooling(torch.mean), iter([make_batch(bad=4)]))
    assert (finding.evidence["place"], finding.samples) == ('batch["x"]', [4])
    bundle = finding.evidence["bundle"]
    again = replay(bundle, Pooling(torch.mean), rebuild_batch=lambda fields: Batch(**fields))
    assert (again.cause, again.samples) == ("bad_input", [4])
