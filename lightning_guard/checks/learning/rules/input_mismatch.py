"""Validation inputs are on another scale than training's, and their loss is far worse for it."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.batches.input_scale import InputScales

_WORSE = 1.5


@rule(on=InputScales)
def input_mismatch(seen: InputScales) -> Iterator[Diagnosis]:
    # Augmentation changes the scale too, but then validation does no worse than training.
    if not seen.loss > _WORSE * max(seen.training_loss, seen.rescaled_loss) > 0:
        return
    ours, theirs = seen.validation, seen.training
    yield Diagnosis(
        "input_mismatch",
        f"`{seen.place}` is on another scale in validation than in training: its mean and "
        f"standard deviation are {ours.mean:.3g} and {ours.deviation:.3g}, against "
        f"{theirs.mean:.3g} and {theirs.deviation:.3g}.",
        "Give validation the same normalisation as training, with the training set's statistics.",
        reason="scale",
        facts={
            "Loss": (
                f"A validation batch has a loss of {seen.loss:.3g}, where training has "
                f"{seen.training_loss:.3g}. Brought to training's scale, it has "
                f"{seen.rescaled_loss:.3g}."
            )
        },
        evidence={"input": seen.place, "training": list(theirs), "validation": list(ours)},
    )
