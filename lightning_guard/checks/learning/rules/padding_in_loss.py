"""Positions that the batch's own mask marks as padding count in the loss."""

from collections.abc import Iterator
from itertools import product

import torch.nn.functional as F
from torch import Tensor

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.losses.calls import LossCall
from lightning_guard.observe.losses.steps import StepLosses
from lightning_guard.observe.losses.tokens import grids

_FEWEST_PADDED = 8


@rule(on=StepLosses)
def padding_in_loss(seen: StepLosses) -> Iterator[Diagnosis]:
    # One batch may hold something that only looks like a mask.
    before = {call.site for call, *_ in _counted_padding(seen.earlier)} if seen.earlier else set()
    for call, place, value, share in _counted_padding(seen):
        if call.site in before:
            yield Diagnosis(
                "padding_in_loss",
                f"Positions that `{place}` marks as padding count in the loss. They are "
                f"{share:.0%} of this batch's targets, all with the value {value}, so the loss "
                "looks better than it is and depends on the longest sample.",
                "Set the padded targets to -100, pass their value as `ignore_index` if no real "
                "target has it, or multiply the unreduced loss by the mask.",
                reason="counted",
                site=call.site,
                evidence={"padding_share": share, "mask": place},
            )


def _counted_padding(seen: StepLosses) -> Iterator[tuple[LossCall, str, int, float]]:
    for (place, padding), call in product(_paddings(seen), seen.calls):
        for targets, rows in grids(call, seen, *padding.shape):
            counts, is_padded = rows >= 0, padding[:, : targets.shape[1]]
            values = targets[is_padded & counts]
            is_most = len(values) >= max(_FEWEST_PADDED, int(is_padded.sum()) / 2)
            if is_most and len(values.unique()) == 1 and len(targets[counts].unique()) > 1:
                yield call, place, int(values[0]), len(values) / int(counts.sum())


def _paddings(seen: StepLosses) -> Iterator[tuple[str, Tensor]]:
    """Yield each mask that switches once in a row, as the side where some tokens are constant."""
    masks, tokens = {}, []
    for place, copy in seen.members.items():
        if (member := copy.on_cpu()).ndim == 2 and ((member == 0) | (member == 1)).all():
            masks[place] = member == 1
        elif member.ndim == 2 and not member.is_floating_point():
            tokens.append(member)
    for (place, mask), is_time_major in product(masks.items(), (False, True)):
        for side in (mask, ~mask):
            rows = side.T if is_time_major else side
            alike = (each for each in tokens if each.shape == side.shape)
            is_constant = any(len(each[side].unique()) == 1 for each in alike)
            if is_constant and (rows.diff(dim=1).sum(1) <= 1).all():
                # The first padded position may be an end token, and targets may be shifted by one.
                wide = F.pad(rows, (1, 1), value=True)
                yield place, rows & wide[:, :-2] & wide[:, 2:]
