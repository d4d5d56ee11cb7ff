"""Where the trials run, and how large they are."""

from typing import NamedTuple

import torch
from lightning.pytorch.plugins import MixedPrecision


class Size(NamedTuple):
    """The defaults are the real thing.

    Attributes:
        cases: How many faulty cases of each check are run, and how many healthy ones.
        shrink: What the widths and inputs of the timed models are divided by.
        depth: The most blocks in a stage of theirs.
        settling: Steps before a guarded run is timed. The first hundred get further looks.
    """

    precisions: tuple[str, ...] = ("32-true", "bf16-mixed", "16-mixed")
    checks: tuple[str, ...] = ("anomaly", "gradient", "update", "learning", "memory")
    cases: int | None = None
    compiler: str = "inductor"
    shrink: int = 1
    depth: int = 12
    settling: int = 110
    timed_steps: int = 150


SIZES = {
    "full": Size(),
    "small": Size(shrink=8, depth=2, timed_steps=40),
    "tiny": Size(("16-mixed",), ("anomaly",), 1, "eager", 32, 1, 1, 2),
}


class Settings(NamedTuple):
    device: str
    size: Size

    def trainer_options(self, precision, initial_scale=None):
        """Lightning's own flag would turn 16-mixed into bf16-mixed on a CPU."""
        if precision != "16-mixed" or (self.device != "cpu" and initial_scale is None):
            return {"accelerator": self.device, "precision": precision}
        scaler = torch.amp.GradScaler(self.device, initial_scale or 2.0**16)
        return {
            "accelerator": self.device,
            "plugins": [MixedPrecision(precision, self.device, scaler)],
        }

    def synchronize(self):
        torch.get_device_module(self.device).synchronize()
