"""A large share of the validation samples were also trained on."""

import math
from collections.abc import Iterator

import numpy as np

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.batches.splits import SampleFingerprints, Splits

_LARGE_SHARE, _FEWEST_SAMPLES, _EXAMPLES = 0.2, 8, 3


@rule(on=Splits)
def validation_leak(seen: Splits) -> Iterator[Diagnosis]:
    training = seen.training
    # One loader of several may hold training samples on purpose, to measure the fit to them.
    validation = min(seen.validation, key=lambda each: _leaked_share(training, each))
    if (share := _leaked_share(training, validation)) < _LARGE_SHARE:
        return
    _, ours, theirs = np.intersect1d(
        validation.fingerprints, training.fingerprints, return_indices=True
    )
    pairs = sorted(zip(validation.rows[ours].tolist(), training.rows[theirs].tolist(), strict=True))
    pairs = [pair for pair in pairs if min(pair) >= 0][:_EXAMPLES]
    examples = "; ".join(f"validation row {own} is training row {other}" for own, other in pairs)
    yield Diagnosis(
        "validation_leak",
        f"About {share:.0%} of the validation samples were also trained on, so the validation "
        "metrics are better than the model will do on new data.",
        "Split the data first, and only then oversample, augment or cut it into windows. Remove "
        "duplicates before the split, and check that the two loaders get different datasets.",
        reason="same_samples",
        facts={"Examples": f"In the loaders' datasets, {examples}."} if pairs else {},
        evidence={"leaked_share": share, "rows": [list(pair) for pair in pairs]},
    )


def _leaked_share(training: SampleFingerprints, validation: SampleFingerprints) -> float:
    count, trained = len(validation.fingerprints), len(training.fingerprints)
    is_hit = np.isin(validation.fingerprints, training.fingerprints)
    if len(np.unique(validation.fingerprints[is_hit])) < _FEWEST_SAMPLES:  # such as blank images
        return 0.0
    if training.is_continuous and training.share == 1:  # then repeats mean oversampling
        return float(is_hit.mean())
    # A new sample matches by chance as often as a training sample matches another.
    repeats = np.unique(training.fingerprints, return_counts=True)[1]
    chance = 1 - float((repeats == 1).sum()) / trained
    noise = 3 * math.sqrt(chance * (1 - chance) * (1 / count + 2 / trained))
    return min((float(is_hit.mean()) - chance - noise) / training.share, 1.0)
