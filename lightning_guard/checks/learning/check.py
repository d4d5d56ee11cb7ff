"""The learning check's causes, options and monitors."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from lightning_guard.engine.check import Check, Reaction
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.options import one_of, some_of
from lightning_guard.engine.runner import Runner
from lightning_guard.observe.batches.input_scale import ScaleMonitor
from lightning_guard.observe.batches.label_order import LabelMonitor
from lightning_guard.observe.batches.splits import SplitMonitor
from lightning_guard.observe.losses.monitor import LossMonitor
from lightning_guard.observe.metric_counts import MetricMonitor

LearningCause = Literal[
    "wrong_loss_input",
    "misaligned_targets",
    "target_leak",
    "padding_in_loss",
    "not_learning",
    "validation_leak",
    "input_mismatch",
    "ordered_labels",
    "stale_metric",
    "resolved",
]


class LearningOptions(Check):
    """Tests that the model learns, and that its loss, data and metrics mean what they should.

    It needs no reference run and no declarations. A run that passes gets no finding.

    Args:
        on_finding: What a failure does besides being reported: "warn", "stop" training after this
            batch, or "raise" a `GuardError`.
        ignore: Causes not to report, such as "padding_in_loss" for a model that is meant to
            predict its padding.
    """

    check, rules = "learning", f"{__package__}.rules"
    causes = get_args(LearningCause)

    def __init__(
        self, *, on_finding: Reaction = "warn", ignore: Sequence[LearningCause] = ()
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Reaction),
            ignore=some_of("ignore", ignore, LearningCause),
        )

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        if runner.host.first_phase != "train":
            return
        losses = LossMonitor(runner)
        yield SplitMonitor(runner, losses)
        if runner.host.rank == 0:  # all ranks train one model, so one of them can judge it
            yield from (losses, ScaleMonitor(runner, losses), LabelMonitor(runner, losses))
            yield MetricMonitor(runner)
