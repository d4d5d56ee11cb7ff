"""The gradient check's options."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

from lightning_guard.checks.gradient.batch_check import Settings
from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.checks.gradient.metrics import GradientMetrics
from lightning_guard.checks.gradient.monitor import GradientMonitor
from lightning_guard.checks.gradient.verdict import GradientCause
from lightning_guard.engine.check import Check, Reaction
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.options import at_least, one_of, some_of
from lightning_guard.engine.runner import Runner


class GradientOptions(Check):
    """Tests that the batch gradient is repeatable, finite and the mean of its samples' gradients.

    It reruns `training_step` on parts of the first batch, before that batch's own step, at a cost
    of about five steps. The probes leave no trace: a step that they would leave one on is not
    checked. Later steps cost nothing.

    Args:
        on_finding: What a failure does besides being reported: "warn", "stop" training after this
            batch, or "raise" a `GuardError`.
        ignore: Causes not to report, such as "sum_reduction" for a loss that is meant as a sum.
        batch_sizes: The sizes to test. By default that is the loader's, and on any doubt 1, 2, 4
            and so on up to it. Larger batches repeat the samples.
        every_n_steps: Repeat the check after this many optimizer steps, and log the gradient noise
            scale: the batch size beyond which more samples help little.
        split_batch: Takes a batch and a list of positions, which may repeat, and returns a batch
            of those samples. Only unusual batches need it.
        cpu_seconds: How long the comparison of an accelerator with the CPU may take. Zero
            switches the comparison off.
        max_seconds: How long one check may take in all, or `None` for no limit.
    """

    check = "gradient"
    causes = get_args(GradientCause)

    def __init__(
        self,
        *,
        on_finding: Reaction = "warn",
        ignore: Sequence[GradientCause] = (),
        batch_sizes: Sequence[int] | None = None,
        every_n_steps: int | None = None,
        split_batch: Callable[[Any, list[int]], Any] | None = None,
        cpu_seconds: float = 10.0,
        max_seconds: float | None = 60.0,
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Reaction),
            ignore=some_of("ignore", ignore, GradientCause),
        )
        settings = Settings.checked(batch_sizes, split_batch, cpu_seconds, max_seconds)
        self.batch_sizes, self.split_batch, self.cpu_seconds, _ = settings
        self.max_seconds = max_seconds
        if every_n_steps is not None:
            at_least("every_n_steps", every_n_steps, 1, whole=True)
        self.every_n_steps = every_n_steps

    def _reset(self) -> None:
        super()._reset()
        self._metrics = GradientMetrics()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise": list(self._metrics.noise)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._metrics.noise = NoiseEstimate(*state_dict["noise"])

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        settings = Settings.checked(
            self.batch_sizes, self.split_batch, self.cpu_seconds, self.max_seconds
        )
        yield GradientMonitor(runner, settings, self.every_n_steps, self._metrics)
