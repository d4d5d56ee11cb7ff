"""torch's two clipping functions, for any mix of dense and sparse gradients.

Both end in torch's own, so that results on dense gradients are torch's to the bit.
"""

from collections.abc import Iterable
from types import GeneratorType

import torch
from torch import Tensor

from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.options import at_least
from lightning_guard.remedies.clipping.sparse import has_sparse_gradient, stand_in, sum_duplicates_


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp every entry of the gradients in place, like `torch.nn.utils.clip_grad_value_`.

    Values that a sparse gradient stores under one index are summed first. It stays sparse.

    Args:
        parameters: A tensor or tensors whose `.grad` is clipped.
        clip_value: The largest magnitude that an entry may keep.
        foreach: As in torch, for the dense gradients.

    Example:
        >>> table = torch.nn.Embedding(3, 1, sparse=True)
        >>> (0.75 * table(torch.tensor([0, 2, 2]))).sum().backward()
        >>> clip_grad_value_(table.parameters(), 1.0)
        >>> table.weight.grad.to_dense().flatten()
        tensor([0.7500, 0.0000, 1.0000])
    """
    dense = parameters = _as_list(parameters)
    if any(map(has_sparse_gradient, parameters)):
        sum_duplicates_(parameters, limit=at_least("clip_value", float(clip_value), 0))
        dense = [parameter for parameter in parameters if not has_sparse_gradient(parameter)]
    if any(parameter.grad is not None for parameter in dense):  # torch fails without gradients
        torch.nn.utils.clip_grad_value_(dense, clip_value=clip_value, foreach=foreach)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place to a total norm, like `torch.nn.utils.clip_grad_norm_`.

    Values that a sparse gradient stores under one index are summed first. It stays sparse.

    Args:
        parameters: A tensor or tensors whose `.grad` is clipped.
        max_norm: The largest norm that the gradients, seen as one vector, may keep.
        norm_type: The order of the norm; `"inf"` for the largest magnitude.
        error_if_nonfinite: Raise if the norm is Inf or NaN.
        foreach: As in torch.

    Returns:
        The total norm before clipping.

    Example:
        >>> table = torch.nn.Embedding(3, 1, sparse=True)
        >>> table(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
        >>> clip_grad_norm_(table.parameters(), 1.0)
        tensor(5.)
        >>> table.weight.grad.to_dense().flatten()
        tensor([0.6000, 0.0000, 0.8000])
    """
    listed = _as_list(parameters)
    if any(map(has_sparse_gradient, listed)):
        at_least("max_norm", float(max_norm), 0)
        sum_duplicates_(listed)
        listed = [part for parameter in listed for part in _dense_parts(parameter, norm_type)]
    # torch warns about an exhausted generator, so let it see one.
    if listed or not isinstance(parameters, GeneratorType):
        parameters = listed
    return torch.nn.utils.clip_grad_norm_(
        parameters, max_norm, norm_type, error_if_nonfinite, foreach
    )


def _as_list(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _dense_parts(parameter: Tensor, norm_type: float) -> list[Tensor]:
    """Return parameters with dense gradients that have this one's norm."""
    if parameter.grad is None or not has_sparse_gradient(parameter):
        return [parameter]
    values = stored_values(parameter.grad)
    parts = [values] if values.numel() else []
    if values.numel() < parameter.numel() and (float(norm_type) < 0 or not parts):
        parts.append(values.new_zeros(1))  # what is not stored decides a norm of negative order
    return list(map(stand_in, parts))
