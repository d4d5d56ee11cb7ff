"""Well into the run, predictions fit their own targets no better than other samples' targets."""

from collections.abc import Iterator

import numpy as np

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.losses.collapse import spread_of
from lightning_guard.observe.losses.fit import WINDOW, Fit
from lightning_guard.observe.losses.progress import Progress

_KEY, _BELOW_ZERO = ("not_learning", "fit"), ("not_learning", "below_zero")
_STILL, _GROWN, _SAME = 0.01, 10, 1e-3
_RUNAWAY, _STILL_GROWING, _FEWEST_STEPS = 100, 1.8, 64


@rule(on=Progress)
def no_gain(seen: Progress) -> Iterator[Diagnosis]:
    fit = seen.main_fit
    if fit is None:
        return
    if seen.is_learning:
        summary = f"The model is learning now: its loss is {seen.level:.3g}."
        yield Diagnosis("resolved", summary, identity=_KEY)
    elif (seen.is_due and seen.is_failing) or _is_maximised(seen, fit):
        (reason, why, fix), gain = _explain(seen, fit), float(fit.gain()[0])
        collapse = seen.collapse.site if seen.collapse and reason == "collapsed" else None
        pairs = list(fit.comparisons)[-WINDOW:]
        own, other, *_ = np.mean(pairs, axis=0)
        if seen.learned_loss is None:
            summary = (
                "The model is not learning: its predictions fit their own targets no better than "
                "other samples' targets."
            )
        else:
            summary = (
                "The model has lost what it had learned: its loss has risen from "
                f"{seen.learned_loss:.3g} to {seen.level:.3g}."
            )
        yield Diagnosis(
            "not_learning",
            f"{summary} {why}",
            fix,
            reason=reason,
            site=collapse or (fit.call.site if fit.call else None),
            facts={
                "Fit": (
                    f"Over {len(pairs)} batches the loss was {own:.3g} with their own "
                    f"targets, and {other:.3g} with other samples'."
                ),
                "Loss": seen.in_words(),
            },
            evidence={"gain": gain, "loss": seen.level, "guess": fit.guess},
            identity=_KEY,
        )


@rule(on=Progress)
def below_zero(seen: Progress) -> Iterator[Diagnosis]:
    """Find a loss that falls ever faster. A likelihood may be negative too, but it slows down."""
    (start, first), (now, _) = seen.losses[0], seen.losses[-1]
    if now - start < _FEWEST_STEPS or seen.level > -_RUNAWAY * max(abs(first), 1):
        return
    fit, steps = seen.main_fit, [start + (now - start) / parts for parts in (4, 2, 1)]
    quarter, half, whole = np.interp(steps, *np.array(seen.losses).T)
    is_speeding_up = whole < _STILL_GROWING * half < _STILL_GROWING**2 * quarter < 0
    if is_speeding_up and not (fit and _is_maximised(seen, fit)):
        yield Diagnosis(
            "not_learning",
            f"The loss is running away below zero: it went from {first:.3g} to {half:.3g} and "
            f"then {whole:.3g}, and does not slow down. The model lowers it by making its outputs "
            "larger.",
            "Check the sign of each term, and that every term has a lower bound. Binary targets "
            "must lie between 0 and 1.",
            reason="below_zero",
            evidence={"loss": seen.level},
            identity=_BELOW_ZERO,
        )


def _is_maximised(seen: Progress, fit: Fit) -> bool:
    """Say whether training makes the fit worse. Unlearning does too, but starts from a good fit."""
    if any(each.signs != {-1} for each in seen.fits.values()) or len(fit.comparisons) < 5:
        return False
    first = fit.comparisons[0]
    return fit.own(3) > 2 * first.own > 1.6 * first.other and seen.level < min(seen.first, 0)


def _explain(seen: Progress, fit: Fit) -> tuple[str, str, str]:
    """Return the reason, a sentence on it, and the fix."""
    constant_input, site = seen.collapse or (None, None)
    change, rate = seen.weight_change, f"the learning rate is {seen.rate:.3g}"
    moved = f"The weights have moved by {100 * (change or 0):.3g}% of their first size, and {rate}."
    if fit.signs == {-1}:
        return (
            "maximised",
            "The step's loss falls while the fit gets worse, because this call enters it with a "
            "minus sign.",
            "Return the loss itself, and not its negative: optimizers minimise.",
        )
    if constant_input:
        return (
            "constant_inputs",
            f"All samples are equal in `{constant_input}`.",
            "Look at a batch as the model gets it. A cast to integers before scaling, or a "
            "reused buffer, makes all inputs alike.",
        )
    if site and (fit.call is None or spread_of(fit.call["prediction"]) < _SAME):
        return (
            "collapsed",
            "All samples get the same prediction, because their differences vanish in "
            f"`{site.op}`. {moved}",
            "Lower the learning rate and normalise the inputs, so that activations do not "
            "saturate or die.",
        )
    if seen.learned_loss is not None:
        return (
            "lost",
            f"It is not coming down again, and {rate}.",
            "Look at what changed when the loss rose: the learning rate, the data or the "
            "objective. Resume from a checkpoint before that.",
        )
    if change is not None and change < _STILL:
        return "rate_too_small", moved, "Raise the learning rate, and check its schedule."
    if fit.is_worse_than_guessing or (change or 0) > _GROWN:
        return "rate_too_large", moved, "Lower the learning rate, or warm it up."
    return (
        "no_signal",
        "The weights move and the inputs differ, so the inputs may say nothing about the targets.",
        "Check that each target still belongs to its input after shuffling, sorting and "
        "augmentation. Then try to overfit one batch.",
    )
