"""What the gradient check sends to the loggers."""

import math

from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.checks.gradient.verdict import GradientVerdict
from lightning_guard.engine.host import Host

_SMOOTHING = 0.9
"""One batch says little, and a ratio of noisy estimates is biased: each is smoothed first."""
_LEAST_SIGNAL = 1e-6
"""A share of the variance. It caps the noise scale where the true gradient is nearly zero."""


class GradientMetrics:
    def __init__(self) -> None:
        self.noise = NoiseEstimate(0.0, 0.0)

    def log(self, host: Host, verdict: GradientVerdict, *, is_periodic: bool) -> None:
        values = {"checked": float(verdict.cause != "not_checked"), "passed": float(verdict.passed)}
        for name, column in (("error_relative", "error"), ("spread_relative", "spread")):
            if measured := [row[column] for row in verdict.table if row[column] is not None]:
                values[name] = max(measured)
        if verdict.table:
            values["norm"] = verdict.table[-1]["gradient_norm"]
        if verdict.noise is not None and is_periodic:
            pairs = zip(self.noise, verdict.noise, strict=True)
            variance, signal = self.noise = NoiseEstimate(*(_SMOOTHING * a + b for a, b in pairs))
            values["noise_scale_samples"] = variance / max(signal, _LEAST_SIGNAL * variance, 1e-300)
        finite = {f"guard/gradient/{k}": v for k, v in values.items() if math.isfinite(v)}
        host.log(finite, urgent=is_periodic)
