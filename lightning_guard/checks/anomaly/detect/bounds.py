"""The bounds within which an update's test would find nothing, for the device to apply."""

import math

from lightning_guard.checks.anomaly.detect.climb import Climb
from lightning_guard.checks.anomaly.detect.spikes import SpikeDetector
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.detect.weight_scan import violent_norm
from lightning_guard.engine.readback import Bounds

_SLACK = 0.01
"""The device rounds otherwise than the host."""


def ordinary_bounds(spikes: SpikeDetector, climb: Climb, batches: int) -> Bounds:
    """Return bounds for the batches of one update. They may be too tight, but never too wide."""
    if climb.diverged or math.isnan(high := climb.curve.high_level):
        return Bounds(-math.inf, -math.inf)
    loss = min(spikes.lowest_limit("loss", 0, batches), high)
    violent = violent_norm(climb.optimizer.param_groups)
    norm = min(spikes.lowest_limit("gradient norm", 0, batches), violent)
    return Bounds(loss - _SLACK * abs(loss), norm - _SLACK * abs(norm))


def is_ordinary(scan: Scan, bounds: Bounds) -> bool:
    """Judge by what all ranks share. After an update that was not, the next is read at once."""
    is_within = scan.loss <= bounds.loss and 0 < scan.gradient_norm <= bounds.gradient_norm
    return scan.all_finite and is_within and scan.loss != 0
