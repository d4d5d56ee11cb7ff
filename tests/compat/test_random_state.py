import random

import numpy as np
import torch

from lightning_guard.compat.devices import RandomState


def test_every_stream_is_restored_at_every_point(accelerator):
    def draw():
        # One normal deviate a call leaves a spare one every other time.
        return random.gauss(0, 1), np.random.randn(), torch.rand((), device=accelerator).item()

    for _ in range(5):
        state = RandomState.capture(torch.device(accelerator))
        first = draw()
        state.restore()
        assert draw() == first
