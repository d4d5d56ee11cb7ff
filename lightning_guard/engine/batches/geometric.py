"""PyTorch Geometric's graphs, known by their methods so that the library need not be installed."""

from collections.abc import Sequence
from typing import Any


def is_graph(node: Any) -> bool:
    """Say whether a node is one graph or a batch of them. `to_dict` gives its public members."""
    return hasattr(type(node), "edge_stores") and hasattr(type(node), "to_dict")


def is_graph_batch(node: Any) -> bool:
    """Say whether a node holds `num_graphs` graphs, joined into one.

    A dense batch has the same class but no count. It stacks its graphs as any other batch would.
    """
    try:
        return is_graph(node) and hasattr(node, "from_data_list") and node.num_graphs > 0
    except (AttributeError, ValueError):
        return False


def select_graphs(batch: Any, samples: Sequence[int]) -> Any:
    """Collate the chosen graphs anew, which renumbers their nodes."""
    keys = set(batch.keys())
    followed = sorted(key for key in keys if f"{key}_batch" in keys)
    # A batch's class is made at run time from `Batch` and the graphs' class.
    collator: Any = next(kind for kind in type(batch).__mro__ if "from_data_list" in vars(kind))
    graphs = [batch.get_example(sample) for sample in samples]
    return collator.from_data_list(graphs, follow_batch=followed)
