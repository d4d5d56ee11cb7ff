"""Find which input tokens a prediction depends on, by changing some of them in a rerun."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.observe.call_listener import Around, BatchRerun, CallHook
from lightning_guard.observe.losses.calls import LossCall, loss_arguments
from lightning_guard.observe.losses.steps import Lookup, StepLosses

_LONGEST_SHIFT, _FEWEST_TARGETS = 3, 20
_MOST_CHANGED_SAMPLES = 4
_ROUNDING, _ABOVE_CONTROL = 1e-3, 10
"""An effect counts above this share of the earlier tokens', and this many times the controls'."""


class Alignment(NamedTuple):
    """A loss whose targets are an embedding's own tokens, `shift` positions further on.

    Attributes:
        rows: By sample and position, the loss's row that counts there, or -1.
        time_axis: Of the tokens as the embedding is given them. `tokens` has it last.
    """

    call: LossCall
    lookup: Lookup
    tokens: Tensor
    time_axis: int
    shift: int
    rows: Tensor


class TokenFlow(NamedTuple):
    """How far some predictions move when input tokens are changed, as a root mean square.

    Attributes:
        past: For a change of all the tokens before the target. Noise counts as 0 in all three.
        target: For the target and all after it.
        neighbour: With a shift of 0, for the tokens after the target. With a shift of 2 or more,
            for the one token before it.
    """

    alignment: Alignment
    past: float
    target: float
    neighbour: float

    @property
    def predicts_next_token(self) -> bool:
        reads_last_token = self.alignment.shift < 2 or self.neighbour
        return bool(self.past and reads_last_token and not self.target)


class TokenFlows(NamedTuple):
    """The flows of one step. There are none if any loss predicts a next token as it should."""

    flows: list[TokenFlow]


def alignments(seen: StepLosses) -> list[Alignment]:
    """Return each pair of a loss and an embedding that only one shift explains."""
    found = []
    for call, lookup in product(seen.calls, seen.lookups):
        given = lookup.tokens.on_cpu()
        matches = [
            Alignment(call, lookup, tokens, axis, shift, rows)
            for axis, tokens in ((1, given), (0, given.T))
            for targets, rows in grids(call, seen, *tokens.shape)
            for shift in range(_LONGEST_SHIFT + 1)
            if _are_shifted(tokens, targets, rows >= 0, shift)
        ]
        if len({each.shift for each in matches}) == 1:
            found += matches
    return sorted(found, key=lambda each: each.shift != 1)


def grids(
    call: LossCall, seen: StepLosses, samples: int, length: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the ways to lay out a loss's classes by sample and position, each with its `rows`."""
    if "counted" not in call:
        return
    classes, rows = call["classes"], torch.arange(call.rows).where(call["counted"], -1)
    for matrix, mask in ((a.on_cpu(), b.on_cpu()) for a, b in seen.selections):
        if mask.shape == matrix.shape and matrix[mask].equal(classes):  # as in `targets[mask]`
            classes = matrix.flatten()
            rows = torch.full(mask.shape, -1).masked_scatter(mask, rows).flatten()
            break
    width, rest = divmod(len(classes), samples)
    if not rest and width > 1 and 0 <= length - width <= _LONGEST_SHIFT:
        yield classes.view(samples, width), rows.view(samples, width)
        if samples > 1:
            yield classes.view(width, samples).T, rows.view(width, samples).T


def _are_shifted(tokens: Tensor, targets: Tensor, counted: Tensor, shift: int) -> bool:
    # A sample's last target may be an end token that its input lacks.
    counted = counted & (counted.cumsum(1) < counted.sum(1, keepdim=True))
    later = tokens[:, shift : shift + targets.shape[1]]
    width = later.shape[1]
    are_equal = (later == targets[:, :width])[counted[:, :width]]
    # A model that corrects rare errors has nearly its inputs as its targets.
    least_share = 0.99 if shift else 1
    return len(are_equal) >= _FEWEST_TARGETS and are_equal.float().mean().item() >= least_share


def trace_tokens(rerun: BatchRerun, seen: StepLosses) -> TokenFlows | None:
    """Return `None` if the predictions depend on no token yet, as after a zero initialisation."""
    seen.record(rerun)
    found, flows = alignments(seen), []
    if len({each.call for each in found}) > 1 and len({each.shift for each in found}) > 1:
        return TokenFlows([])  # heads for several distances
    for alignment in found[:4]:
        flows.append(flow := _flow(rerun, alignment))
        if flow.predicts_next_token:
            return TokenFlows([])
    return TokenFlows(flows) if any(flow.past for flow in flows) else None


def _flow(rerun: BatchRerun, alignment: Alignment) -> TokenFlow:
    tokens, shift, rows = alignment.tokens, alignment.shift, alignment.rows
    length = tokens.shape[1]
    is_usable = rows[:, : length - max(shift, 1)] >= 0
    is_usable[:, 0] = False
    samples = is_usable.sum(1).argsort(descending=True, stable=True).tolist()
    samples = [n for n in samples if is_usable[n].any()][: 2 * _MOST_CHANGED_SAMPLES]
    # Neighbouring positions, since a leak may stop at the end of a block.
    choices = [is_usable[n].nonzero()[:, 0] for n in samples]
    places = [int(each[(len(each) // 2 + n) % len(each)]) for n, each in enumerate(choices)]
    # The others are controls, which show what BatchNorm or a kernel's noise does. Without a shift
    # the time axis is a guess, and then the changes to several samples could reach each other.
    changed = (len(samples) + 1) // 2 if shift else 1

    def predictions(is_changed: Callable[[Tensor], Tensor]) -> Tensor:
        others = tokens.clone()
        for n, place in zip(samples[:changed], places, strict=False):
            where = is_changed(torch.arange(length) - place - shift)
            # One token for all, so that their effects add up. It is valid, because it was there.
            others[n, where] = tokens[tokens != tokens[n, place + shift]][0]
        given = others if alignment.time_axis else others.T
        return _predictions(rerun, alignment, given, rows[samples, places])

    def effect(is_changed: Callable[[Tensor], Tensor], floor: float) -> float:
        moves = (predictions(is_changed) - plain).nan_to_num(0, 0, 0).square().mean(1).sqrt()
        own, control = float(moves[:changed].max()), max(moves[changed:].tolist(), default=0)
        return own if own > max(floor, _ABOVE_CONTROL * control) else 0.0

    plain = predictions(lambda distance: distance > length)
    if not (past := effect(lambda distance: distance < 0, 0)):
        return TokenFlow(alignment, 0, 0, 0)
    target, neighbour = effect(lambda distance: distance >= 0, _ROUNDING * past), 0.0
    if shift != 1:
        neighbour = effect(lambda d: d == -1 if shift else d > 0, _ROUNDING * past)
    return TokenFlow(alignment, past, target, neighbour)


def _predictions(rerun: BatchRerun, alignment: Alignment, tokens: Tensor, rows: Tensor) -> Tensor:
    """Hand the embedding other tokens, and return some rows of what the loss is then given."""
    lookup, loss, found = alignment.lookup, alignment.call, list[Tensor]()

    def swap_tokens(call: FunctionCall, site_of: Callable[[str], Site]) -> Around:
        given, site = call.argument(0, "input"), site_of(call.name)
        if site == lookup.site and given.cpu().equal(lookup.tokens.on_cpu()):
            yield call._replace(args=(tokens.to(given.device).contiguous(), *call.args[1:]))
        elif site == loss.site and not found and (both := loss_arguments(call)):
            prediction, shape = both[0].detach(), both[0].shape[:-1]
            if shape.numel() == loss.rows:
                places = torch.unravel_index(rows.to(given.device), shape)
                found.append(prediction[places].float().cpu())

    rerun.run(CallHook(rerun.step.module, swap_tokens, {lookup.site.op, loss.site.op}))
    if not found:
        raise CannotRerun("the step makes other calls each time")
    return found[0]
