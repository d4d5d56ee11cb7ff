"""Hold BatchNorm at the statistics of the whole batch, so that other coupling shows behind it.

Both functions edit modules, and rely on a sandbox to undo that.
"""

import torch
from torch import Tensor, nn

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

Statistics = dict[nn.Module, tuple[Tensor, Tensor]]


def record_statistics(root: nn.Module, device: torch.device) -> Statistics:
    """Return tensors in which the next forward pass leaves each layer's mean and variance."""
    statistics: Statistics = {}
    for layer in root.modules():
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None):
            known = (t for t in (layer.running_mean, layer.weight) if t is not None)
            like = next(known, torch.empty(0, device=device))
            layer.running_mean = like.new_zeros(layer.num_features)
            layer.running_var = like.new_ones(layer.num_features)
            layer.training, layer.track_running_stats, layer.momentum = True, True, 1.0
            statistics[layer] = layer.running_mean, layer.running_var
    return statistics


def freeze(statistics: Statistics) -> None:
    for layer, (mean, variance) in statistics.items():
        layer.training = False
        layer.running_mean, layer.running_var = mean, variance
