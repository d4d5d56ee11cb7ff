"""Healthy programs whose step reaches native objects, the outside, or another thread."""

import array
import collections
import concurrent.futures
import contextvars
import csv
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import os
import queue
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics import CatMetric

from tests.harmless.programs import (
    BATCH_SIZE,
    FEATURES,
    ROWS,
    Data,
    ManualRegression,
    Regression,
    Tally,
    program,
)


class Annealed(Regression):
    """`advance()` returns a number that weighs a penalty."""

    def loss(self, x, y, rows):
        return self.errors(x, y).mean() + self.advance() / 100 * self.penalty(x)


class Acting(Regression):
    """`act()` is called once in each step."""

    def loss(self, x, y, rows):
        self.act()
        return self.errors(x, y).mean()


def not_checked(reason):
    """Mark a program whose gradient cannot be checked, and what the note must say."""

    def mark(cls):
        cls.reason = reason
        return program(cls)

    return mark


# State in unusual places

SETTINGS = types.ModuleType("settings")
SETTINGS.calls = 0
VARIABLE = contextvars.ContextVar("calls", default=0)
LOCAL = threading.local()


@program
class ModuleAttribute(Annealed):
    def advance(self):
        SETTINGS.calls += 1
        return SETTINGS.calls


@program
class DefaultArgument(Annealed):
    def advance(self, seen=[]):  # noqa: B006
        seen.append(None)
        return len(seen)


def counting():
    counting.calls = getattr(counting, "calls", 0) + 1
    return counting.calls


@program
class FunctionAttribute(Annealed):
    def advance(self):
        return counting()


@program
class NewGlobal(Annealed):
    def advance(self):
        globals()["CALLS"] = globals().get("CALLS", 0) + 1
        return globals()["CALLS"]


@program
class ContextVariable(Annealed):
    def advance(self):
        VARIABLE.set(VARIABLE.get() + 1)
        return VARIABLE.get()


@program
class ThreadLocal(Annealed):
    def advance(self):
        LOCAL.calls = getattr(LOCAL, "calls", 0) + 1
        return LOCAL.calls


@program
class Count(Annealed):
    counter = itertools.count(3, 2)

    def advance(self):
        return next(self.counter)


@program
class Buffers(Annealed):
    def setup(self, stage):
        self.raw, self.numbers = bytearray(), array.array("d", [0.0])

    def advance(self):
        self.raw.append(1)
        self.numbers[0] += 1
        return len(self.raw) + self.numbers[0]


@program
class ComputedNameOfALongList(Annealed):
    def setup(self, stage):
        self.train_counts = [0] * 5000

    def advance(self):
        counts = getattr(self, f"{self.trainer.state.stage.value}_counts")
        counts[7] += 1
        return counts[7]


@program
class WeakReference(Annealed):
    def setup(self, stage):
        self.trainer.datamodule.tally = Tally()
        self.tally = weakref.proxy(self.trainer.datamodule.tally)

    def advance(self):
        self.tally.count += 1
        return self.tally.count


@program
class OwnQueue(Annealed):
    def setup(self, stage):
        self.weights = queue.Queue()
        for weight in range(100):
            self.weights.put(weight)

    def advance(self):
        return self.weights.get()


@program
class RotatedOrder(Annealed):
    def setup(self, stage):
        self.recent = collections.OrderedDict.fromkeys(range(5))

    def advance(self):
        self.recent.move_to_end(first := next(iter(self.recent)))
        return first


@program
class TensorEditedThroughNumpy(Annealed):
    def setup(self, stage):
        self.register_buffer("table", torch.zeros(100_000))

    def advance(self):
        self.table.numpy()[5] += 1
        return self.table[5].item()


@program
class LongMetric(Acting):
    def setup(self, stage):
        self.everything = CatMetric()
        for _ in range(1100):
            self.everything.update(0.0)

    def act(self):
        self.everything.update(1.0)

    def observed(self):
        return self.everything.compute().tolist()


@program
class CallbackOfTheTrainer(Acting):
    def configure_callbacks(self):
        return [Tally()]

    def tally(self):
        return next(each for each in self.trainer.callbacks if isinstance(each, Tally))

    def act(self):
        self.tally().count += 1

    def observed(self):
        return self.tally().count


class Prioritised(Data):
    def train_dataloader(self):
        self.sampler = WeightedRandomSampler(torch.ones(ROWS), ROWS)
        return DataLoader(self.rows, BATCH_SIZE, sampler=self.sampler)


@program
class SamplerWeights(Regression):
    datamodule_class = Prioritised

    def loss(self, x, y, rows):
        self.trainer.datamodule.sampler.weights[rows] *= 0.5
        return self.errors(x, y).mean()


@program
class HookAddedOnce(Acting):
    def act(self):
        if self.global_step == 0:
            self.net[0].weight.register_hook(lambda gradient: gradient / 2)
            self.net[0].register_forward_hook(lambda layer, inputs, output: 2 * output)


@program
class OwnLossWeight(ManualRegression):
    """A tensor outside the model is trained by an optimizer that Lightning does not know."""

    def setup(self, stage):
        weight = torch.zeros((), requires_grad=True)
        self.extras = {"weight": weight, "optimizer": torch.optim.Adam([weight], lr=0.1)}

    def loss(self, x, y, rows):
        return self.errors(x, y).mean() * self.extras["weight"].exp()

    def after_update(self):
        self.extras["optimizer"].step()
        self.extras["optimizer"].zero_grad()


@program
class KMeansCodebook(Regression):
    def setup(self, stage):
        self.codes, self.is_initialised = nn.Parameter(torch.zeros(2, FEATURES)), False

    def loss(self, x, y, rows):
        if not self.is_initialised:
            is_high = (x[:, :1] >= x[:, 0].median()).float()
            means = [(x * side).sum(0) / side.sum().clamp(min=1) for side in (is_high, 1 - is_high)]
            self.codes.data.copy_(torch.stack(means))
            self.is_initialised = True
        return self.errors(x + self.codes[torch.cdist(x, self.codes).argmin(1)], y).mean()


@functools.cache
def noise_for(size):
    return random.random()


@not_checked("cache of `noise_for`")
class CacheWithEntries(Regression):
    def on_train_start(self):
        noise_for(BATCH_SIZE)

    def loss(self, x, y, rows):
        return self.errors(x + noise_for(len(x)), y).mean()

    def observed(self):
        return noise_for.cache_info().currsize


@not_checked("`extra`, whose graph was built before the step")
class GraphFromAHook(Regression):
    def on_train_epoch_start(self):
        self.prepare()

    def on_train_batch_end(self, *args):
        self.prepare()

    def prepare(self):
        self.extra = self.net[0].weight.exp().mean()

    def loss(self, x, y, rows):
        return self.errors(x, y).mean() + self.extra


REGISTRY = {}


@program
class ImportsOnFirstUse(Annealed):
    def setup(self, stage):
        Path("plugin.py").write_text(f"from {__name__} import REGISTRY\nREGISTRY['weight'] = 3\n")
        sys.path.insert(0, os.getcwd())
        sys.dont_write_bytecode = True

    def advance(self):
        import plugin  # noqa: F401

        return REGISTRY["weight"]


@program
class CollectsGarbage(Acting):
    """The collector runs the finalizer of an object that has nothing to do with the step."""

    def on_train_start(self):
        gc.disable()
        garbage = Tally()
        garbage.cycle = garbage
        weakref.finalize(garbage, Path("collected").touch)

    def act(self):
        if self.global_step == 0:
            gc.collect(0)


# Output


@program
class PrintsAndLogs(Acting):
    def setup(self, stage):
        sys.stdout = open("printed.txt", "w", buffering=1)  # noqa: SIM115
        self.journal = logging.getLogger("journal")
        self.journal.addHandler(logging.FileHandler("logged.txt"))

    def act(self):
        print("step", self.global_step)
        self.journal.warning("step %d", self.global_step)


@program
class OpenFile(Acting):
    def setup(self, stage):
        self.file = open("steps.txt", "w", buffering=1)  # noqa: SIM115

    def act(self):
        print(self.global_step, file=self.file)
        self.file.write("done\n")


@program
class SavesBesideItsLogs(Acting):
    uses_logger = True

    def act(self):
        self.folder = os.path.relpath(self.logger.log_dir)
        self.logger.experiment.add_scalar("step", 1, self.global_step)
        if self.global_step == 0:
            torch.save(random.random(), f"{self.folder}/first.pt")

    def observed(self):
        return self.folder


@not_checked("`rows`")
class CsvWriter(Acting):
    def setup(self, stage):
        self.rows = csv.writer(open("rows.csv", "w", buffering=1))  # noqa: SIM115

    def act(self):
        self.rows.writerow([self.global_step])


@not_checked("`InMemoryFile.text`")
class InMemoryFile(Acting):
    text = io.StringIO()

    def act(self):
        self.text.write("step")

    def observed(self):
        return self.text.getvalue()


@not_checked("writes to steps.txt")
class AppendsAndSwallowsErrors(Acting):
    def act(self):
        try:
            with open("steps.txt", "a") as file:
                file.write("step\n")
        except BaseException:
            pass


@not_checked("file descriptor")
class RawDescriptor(Acting):
    def setup(self, stage):
        self.descriptor = os.open("steps.bin", os.O_WRONLY | os.O_CREAT)

    def act(self):
        os.write(self.descriptor, b"step")


@not_checked("`database`")
class Database(Acting):
    def setup(self, stage):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table steps (step)")

    def act(self):
        self.database.execute("insert into steps values (?)", [self.global_step])

    def observed(self):
        return self.database.execute("select * from steps").fetchall()


@program
class MappedArray(Acting):
    def setup(self, stage):
        self.visits = np.memmap("visits.bin", np.int64, "w+", shape=(4,))

    def act(self):
        self.visits[self.global_step % 4] += 1


@program
class ReadOnlyMappedBuffer(Acting):
    def setup(self, stage):
        np.save("table.npy", np.array([1, np.nan], np.float32))
        self.register_buffer("table", torch.from_numpy(np.load("table.npy", mmap_mode="r")))

    def act(self):
        assert self.table[0] == 1


@not_checked("starts a process")
class StartsAProcess(Acting):
    def act(self):
        subprocess.run("echo step >> steps.txt", shell=True, check=True)


@not_checked("`sender`")
class OpenSocket(Acting):
    def setup(self, stage):
        self.sender, self.receiver = socket.socketpair()

    def act(self):
        self.sender.sendall(b"step")

    def observed(self):
        return self.receiver.recv(4096)


@not_checked("file descriptor")
class PipeToAWorker(Acting):
    def setup(self, stage):
        self.near, self.far = multiprocessing.Pipe()

    def act(self):
        self.near.send(self.global_step)

    def observed(self):
        return [self.far.recv() for _ in iter(self.far.poll, False)]


# Threads


@not_checked("another thread uses")
class ThreadPool(Acting):
    def on_train_start(self):
        self.pool, self.done = concurrent.futures.ThreadPoolExecutor(1), []
        self.pool.submit(int).result()

    def act(self):
        self.pool.submit(self.done.append, self.global_step).result()

    def observed(self):
        return self.done


class WithProducer(Regression):
    """A thread appends to a list until training ends, and counts for itself what it has added."""

    def on_train_start(self):
        self.produced, self.is_running = [], True
        self.producer = threading.Thread(target=self.produce)
        self.producer.start()

    def produce(self):
        count = 0
        while self.is_running:
            self.produced.append(count)
            self.latest = count = count + 1
            threading.Event().wait(0.0005)

    def on_train_end(self):
        self.is_running = False
        self.producer.join()

    def observed(self):
        return self.produced == list(range(self.latest))


@program
class ThreadFillsAList(WithProducer):
    pass


@not_checked("`produced`, which another thread uses")
class StepReadsWhatAThreadFills(WithProducer):
    def loss(self, x, y, rows):
        return self.errors(x, y).mean() + 0 * len(self.produced)
