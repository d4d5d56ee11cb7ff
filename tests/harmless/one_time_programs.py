"""Healthy programs that do something once, or keep state where Python's containers do not."""

import functools
import logging
import signal
import time

import numpy as np
import torch
from torch import nn
from torch.ao import quantization

from tests.harmless.awkward_programs import Acting, not_checked
from tests.harmless.programs import FEATURES, Regression, program

SAID = []


@functools.cache
def say_once(message):
    SAID.append(message)


@program
class SaysOnce(Acting):
    def __init__(self):
        super().__init__()
        say_once("built")

    def act(self):
        say_once("stepped")

    def observed(self):
        return SAID


class Projection:
    def __init__(self, width):
        self.matrix = torch.randn(width, width) / 3


@functools.cache
def projection(width):
    return Projection(width)


@program
class CachesAnObject(Regression):
    def __init__(self):
        super().__init__()
        projection(2)

    def loss(self, x, y, rows):
        return self.errors(x @ projection(FEATURES).matrix, y).mean()


@program
class AddsALogHandler(Acting):
    is_ready = False

    def act(self):
        if not self.is_ready:
            logging.getLogger("experiment").addHandler(logging.NullHandler())
            self.is_ready = True

    def observed(self):
        return len(logging.getLogger("experiment").handlers)


@program
class HooksAllModules(Acting):
    handle, calls = None, 0

    def count(self, *arguments):
        self.calls += 1

    def act(self):
        self.handle = self.handle or nn.modules.module.register_module_forward_hook(self.count)

    def observed(self):
        return self.calls


@not_checked("sets a timer")
class TimesOutItsReward(Acting):
    timeouts = 0

    def on_train_start(self):
        signal.signal(signal.SIGALRM, self.time_out)

    def time_out(self, number, frame):
        raise TimeoutError

    def act(self):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            time.sleep(1)
        except TimeoutError:
            self.timeouts += 1

    def observed(self):
        return self.timeouts


class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * min(1.0, self.calls / 10)


class ScriptedWarmUp(Regression):
    is_program = hasattr(torch.jit, "script")

    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(nn.Sequential(WarmUp(), *self.net))


@program
class BufferWithAStrideOfZero(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.from_numpy(np.zeros(FEATURES, "f")[None]))

    def loss(self, x, y, rows):
        loss = self.errors(x - self.mean, y).mean()
        self.mean.lerp_(x.mean(0, keepdim=True), 0.1)
        return loss


@program
class QuantizationAware(Regression):
    def __init__(self):
        super().__init__()
        self.net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(self.net, inplace=True)
