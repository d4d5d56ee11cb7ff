"""The forms that PyTorch Geometric's batches take."""

import pytest
import torch

from lightning_guard import GradientMeanCheck, Guard
from lightning_guard.engine.batches.layout import layouts
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from tests.real import programs
from tests.support import assert_identical, quiet_trainer

pytestmark = pytest.mark.real_models


def plain_graph(row):
    return programs.graph_model()[1].dataset[row]


def typed_graph(row):
    from torch_geometric.data import HeteroData

    graph = HeteroData(y=torch.tensor([row]))
    graph["user"].x, graph["item"].x = torch.randn(3 + row, 4), torch.randn(5, 4)
    graph["user", "buys", "item"].edge_index = torch.tensor([[0, 1, 2], [4, row, 0]])
    return graph


def verdict(module, loader, **options):
    guard = Guard(gradient=GradientMeanCheck(**options))
    quiet_trainer(guard).fit(module, loader)
    (finding,) = guard.findings
    return finding


@pytest.mark.parametrize("make", [plain_graph, typed_graph])
def test_selecting_equals_collating_those_graphs(make):
    from torch_geometric.data import Batch

    graphs, samples = [make(row) for row in range(4)], [3, 1, 1]
    batch = clone_batch(Batch.from_data_list(graphs, follow_batch=["x"]))
    expected = Batch.from_data_list([graphs[n] for n in samples], follow_batch=["x"])
    selected = clone_batch(layouts(batch)[0].select(batch, samples))
    assert (type(selected), selected.num_nodes) == (type(expected), expected.num_nodes)
    assert_identical(tensor_leaves(selected), tensor_leaves(expected))


def test_a_dense_batch_is_split_along_its_first_axis():
    from torch_geometric.data import Data
    from torch_geometric.loader import DenseDataLoader

    graphs = [Data(x=torch.randn(5, 3), adj=torch.rand(5, 5)) for _ in range(4)]
    (batch,) = DenseDataLoader(graphs, batch_size=4)
    assert_identical(layouts(batch, 4)[0].select(batch, [2]).adj, graphs[2].adj[None])


def test_one_graph_a_batch_is_checked_alone_or_with_copies():
    module, loader = programs.graph_model()
    loader = type(loader)(loader.dataset, batch_size=1)
    assert "no larger one was tried" in verdict(module, loader).summary
    assert verdict(module, loader, batch_sizes=[2, 4]).cause == "verified"


def test_a_batch_edited_after_collation_is_checked_with_what_the_note_asks_for():
    def with_positions(batch, dataloader_idx=0):
        batch.position = torch.arange(batch.num_nodes) - batch.ptr[batch.batch]
        return batch

    def split_batch(batch, samples):
        return with_positions(batch.from_data_list(batch[samples]))

    module, loader = programs.graph_model()
    module.on_after_batch_transfer = with_positions
    assert "`split_batch`" in verdict(module, loader).hint
    assert verdict(module, loader, split_batch=split_batch).cause == "verified"
