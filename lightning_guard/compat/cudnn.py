"""The dropout of cuDNN's RNNs, whose random state no call can read or restore.

torch seeds it from the device's generator at first use, and again whenever that has been set.
"""

import torch
from torch import Tensor, nn


def rnns_with_dropout(module: nn.Module) -> list[nn.RNNBase]:
    """Return those that cuDNN runs. One of a single layer drops nothing, yet draws a seed."""
    rnns = (layer for layer in module.modules() if isinstance(layer, nn.RNNBase) and layer.dropout)
    return [rnn for rnn in rnns if any(map(_is_for_cudnn, rnn.parameters()))]


def reseed_dropout(rnn: nn.RNNBase) -> None:
    """Make the next masks follow from the device's generator, which stays as it is."""
    device = next(rnn.parameters()).device
    backend = torch.get_device_module(device)
    backend.set_rng_state(backend.get_rng_state(device), device)


def _is_for_cudnn(weight: Tensor) -> bool:
    return weight.is_cuda and torch.backends.cudnn.enabled
