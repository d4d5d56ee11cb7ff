"""A loss gets probabilities in place of logits, or logits in place of log-probabilities."""

import math
from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.losses.steps import StepLosses

_TAKES_LOGITS = ("cross_entropy", "log_softmax", "binary_cross_entropy_with_logits")
_TAKES_LOGARITHMS = ("nll_loss", "kl_div")
_ROUNDING = 0.02
"""How far a sum of probabilities may be from 1 in bfloat16."""


@rule(on=StepLosses)
def probabilities_as_logits(seen: StepLosses) -> Iterator[Diagnosis]:
    for call in seen.calls:
        name, values = call.site.op, call["prediction"]
        if name not in _TAKES_LOGITS or not (values.min() >= 0 and values.max() <= 1):
            continue
        # Logits may lie between 0 and 1 too, but they do not add up to 1.
        classes, sums_to_one = values.shape[1], (values.sum(1) - 1).abs().max() < _ROUNDING
        is_softmax = call.kind == "classes" and classes > 1 and sums_to_one
        if not (producer := call.producer or ("softmax" if is_softmax else None)):
            continue
        if call.kind == "classes":
            floor, for_targets = math.log(math.e + classes - 1) - 1, ""
        else:
            floor, for_targets = math.log(1 + 1 / math.e), " for a target of 1, or 0.69 for a 0"
        yield Diagnosis(
            "wrong_loss_input",
            f"`{name}` expects logits, but is given the probabilities from a {producer}. With "
            f"these probabilities the loss cannot fall below {floor:.2f}{for_targets}.",
            f"Remove the {producer} before the loss, and apply it only where you need "
            "probabilities.",
            reason="probabilities",
            site=call.site,
            evidence={"lowest_loss": floor},
        )


@rule(on=StepLosses)
def no_logarithms(seen: StepLosses) -> Iterator[Diagnosis]:
    for call in seen.calls:
        name, largest = call.site.op, float(call["prediction"].max())
        if name not in _TAKES_LOGARITHMS or not largest > 1e-3:
            continue
        if call.producer and largest <= 1 and call["prediction"].min() >= 0:
            kind, effect = "probabilities", "Wrong answers then get next to no gradient."
            fix = "Pass their logarithms, for example from `log_softmax`."
        else:
            kind = "logits"
            effect = "The loss can then fall without end, whatever the model predicts."
            other_way = ", or use `cross_entropy`" if name == "nll_loss" else ""
            fix = f"Apply `log_softmax` first{other_way}."
        yield Diagnosis(
            "wrong_loss_input",
            f"`{name}` expects log-probabilities, which are never positive, but is given {kind} "
            f"of up to {largest:.2g}. {effect}",
            fix,
            reason="no_logarithms",
            site=call.site,
            evidence={"largest_input": largest},
        )
