"""Hold BatchNorm at the statistics of the whole batch, so that other coupling shows behind it.

Both functions edit modules, and rely on a sandbox to undo that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

Statistics = dict[nn.Module, tuple[Tensor, Tensor]]


@contextmanager
def recording(root: nn.Module, device: torch.device, statistics: Statistics) -> Iterator[None]:
    """Add the mean and variance of each layer that normalises by the batch in the body."""
    watched = []
    for layer in root.modules():
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
            known = (t for t in (layer.running_mean, layer.weight) if t is not None)
            like = next(known, torch.empty(0, device=device))
            # With a momentum of one, the layer's own kernel leaves them in its running averages.
            layer.training, layer.track_running_stats, layer.momentum = True, True, 1.0
            layer.running_mean = mean = like.new_zeros(layer.num_features)
            layer.running_var = variance = like.new_ones(layer.num_features)
            layer.num_batches_tracked = calls = torch.zeros((), dtype=torch.long, device="cpu")
            watched.append((layer, calls, (mean, variance)))
    yield
    statistics.update({layer: moments for layer, calls, moments in watched if calls})


def freeze(statistics: Statistics) -> None:
    for layer, (mean, variance) in statistics.items():
        # This bypasses the slow `Module.__setattr__`, and shadows the buffers of the same names.
        vars(layer).update(training=False, running_mean=mean, running_var=variance)
