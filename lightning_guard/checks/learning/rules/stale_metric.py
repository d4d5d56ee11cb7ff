"""A torchmetrics object is never reset, or is shared by training and validation."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.findings.render import counted
from lightning_guard.observe.metric_counts import CarriedOver, SharedMetric


@rule(on=CarriedOver)
def never_reset(seen: CarriedOver) -> Iterator[Diagnosis]:
    yield _stale(
        seen.name,
        "never_reset",
        f"The metric `{seen.name}` is computed but never reset, so its value covers all epochs so "
        f"far. It held {counted(seen.earlier, 'update')} before, and holds {seen.updates:,} "
        "now.",
        "Call its `reset()` after `compute()`, or pass the metric object itself to `self.log`, "
        "which resets it.",
    )


@rule(on=SharedMetric)
def shared(seen: SharedMetric) -> Iterator[Diagnosis]:
    yield _stale(
        seen.name,
        "shared",
        f"The metric `{seen.name}` still held {counted(seen.updates, 'update')} from training "
        "when validation began to update it, so its value mixes the two.",
        "Use one metric object for training and another for validation, for example from "
        "`clone()`.",
    )


def _stale(name: str, reason: str, summary: str, hint: str) -> Diagnosis:
    # The members of a collection share their fault, so one of them speaks for all.
    identity = "stale_metric", name.partition(".")[0]
    return Diagnosis(
        "stale_metric", summary, hint, reason, fields={"module": name}, identity=identity
    )
