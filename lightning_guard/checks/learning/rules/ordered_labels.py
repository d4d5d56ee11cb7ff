"""Batches come sorted by class, because the loader does not shuffle."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.findings.render import counted
from lightning_guard.observe.batches.label_order import LabelOrder

_FEWEST_BATCHES, _FEW_CHANGES = 8, 0.1


@rule(on=LabelOrder)
def ordered_labels(seen: LabelOrder) -> Iterator[Diagnosis]:
    labels = seen.labels
    shares = labels.unique(return_counts=True)[1] / len(labels)
    changes = int((labels[1:] != labels[:-1]).sum())
    expected = float(1 - shares.square().sum()) * (len(labels) - 1)
    # With fewer changes than batches, a run of one class is longer than a batch.
    if seen.batches >= _FEWEST_BATCHES and 0 < changes < min(_FEW_CHANGES * expected, seen.batches):
        order = "sorted by class" if changes < len(shares) else "in long runs of one class"
        yield Diagnosis(
            "ordered_labels",
            f"The training batches come {order}, so the model keeps fitting the latest class and "
            "forgetting the others.",
            "Pass `shuffle=True` to the training DataLoader.",
            reason="not_shuffled",
            facts={
                "Labels": (
                    f"Among {len(labels):,} labels of {len(shares):,} classes in `{seen.place}`, "
                    f"the class changed {counted(changes, 'time')}. In a random order it would "
                    f"change about {expected:,.0f} times."
                )
            },
            evidence={"changes": changes, "expected_changes": expected},
        )
