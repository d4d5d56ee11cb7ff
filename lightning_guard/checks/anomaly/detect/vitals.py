"""Bring one step's readings to the host, in one sync and at most one collective."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ranks import AllRanksKnow, Ranks
from lightning_guard.engine.tensors.finite import stacked, to_host


class Vitals(NamedTuple):
    """This rank's values by section, and figures that are the same on every rank.

    Attributes:
        loss: The last one, and with several ranks the largest; `gradient_norm` likewise.
        flag: Set if any rank set it.
    """

    sections: dict[str, list[float]]
    all_finite: bool
    loss: float
    gradient_norm: float
    flag: bool


def read_vitals(
    sections: Mapping[str, list[Tensor]], flag: bool, device: torch.device, ranks: Ranks
) -> Vitals:
    """Read scalars. The sections `losses` and `gradients` also give the shared figures."""
    scalars = [value for section in sections.values() for value in section]
    if ranks.world_size > 1:
        with torch.no_grad():
            vector = stacked(scalars, device)
            vector = torch.cat([vector, ranks.maximum(_digest(vector, sections, [False, flag]))])
        values = vector.cpu().tolist()
    else:
        values = to_host(scalars, device)
    local, start = {}, 0
    for name, section in sections.items():
        local[name] = values[start : start + len(section)]
        start += len(section)
    if ranks.world_size > 1:
        any_bad, loss, norm, has_failed, raised = values[start:]
        if has_failed:
            raise AllRanksKnow(ranks.failure() or "on another rank")
        return Vitals(local, not any_bad, loss, norm, bool(raised))
    loss = (local.get("losses") or [-math.inf])[-1]
    norm = math.hypot(*local.get("gradients", ()))
    return Vitals(local, math.isfinite(sum(values)), loss, norm, flag)


def announce_failure(device: torch.device, ranks: Ranks) -> None:
    """Take this rank's place in the others' `read_vitals`, for the last time."""
    ranks.maximum(_digest(torch.zeros(0, device=device), {}, [True, False]))


def _digest(vector: Tensor, sections: Mapping[str, list[Tensor]], flags: list[bool]) -> Tensor:
    """Reduce a rank's readings to a size that all ranks share, whatever each of them measured."""
    losses = sections.get("losses") or [vector.new_full((), -math.inf)]
    norm = stacked(sections.get("gradients", []), vector.device).norm()
    parts = [~vector.isfinite().all(), losses[-1].to(vector.device), norm]
    parts += [vector.new_full((), flag) for flag in flags]
    return torch.stack([part.float() for part in parts])
