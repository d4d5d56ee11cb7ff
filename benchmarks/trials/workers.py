"""Run trials in other processes, so that a crash, a hang or a broken device costs only one."""

import multiprocessing
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable
from enum import Enum
from multiprocessing.connection import wait
from time import monotonic
from typing import NamedTuple

import torch

SECONDS_FOR_A_TRIAL = 150
START_METHOD = "spawn"  # CUDA does not survive a fork


class Status(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    MOOT = "left out"
    LATE = "not reached in time"


class Outcome(NamedTuple):
    status: Status
    remark: str = ""


class Trial(NamedTuple):
    """One line of a row. `work` must pickle, and returns an `Outcome`."""

    row: str
    precision: str
    name: str
    work: Callable[[], Outcome]
    needs_new_process: bool = False


class Worker:
    def __init__(self, device, verbose):
        context = multiprocessing.get_context(START_METHOD)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, device, verbose))
        self.process.start()
        theirs.close()

    def begin(self, number, trial, deadline):
        self.number, self.deadline = number, min(deadline, monotonic() + SECONDS_FOR_A_TRIAL)
        self.pipe.send(trial.work)

    def result(self):
        """Return the outcome, and whether this worker can take another trial."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            return Outcome(Status.FAILED, f"its process died ({self.process.exitcode})"), False
        return Outcome(Status.FAILED, "it was still running when its time was up"), False

    def end(self):
        self.process.kill()
        self.process.join()


def run_all(phases, device, verbose=False):
    """Return the outcomes of each phase's trials, which so many workers run until a deadline."""
    idle, busy, outcomes = [], [], []
    try:
        for trials, most_workers, deadline in phases:
            waiting = deque(enumerate(trials, len(outcomes)))
            outcomes += [Outcome(Status.LATE)] * len(trials)
            while len(idle) > most_workers:
                idle.pop().end()
            while busy or (waiting and monotonic() < deadline):
                while waiting and len(busy) < most_workers and monotonic() < deadline:
                    number, trial = waiting.popleft()
                    if idle and trial.needs_new_process:
                        idle.pop().end()
                    busy.append(idle.pop() if idle else Worker(device, verbose))
                    busy[-1].begin(number, trial, deadline)
                for worker in finished(busy):
                    outcomes[worker.number], is_sound = worker.result()
                    busy.remove(worker)
                    idle.append(worker) if is_sound else worker.end()
    finally:
        for worker in idle + busy:
            worker.end()
    return outcomes


def finished(workers):
    """Wait until some have answered, died or used up their time."""
    soonest = min((worker.deadline for worker in workers), default=0)
    ready = wait([worker.pipe for worker in workers], max(soonest - monotonic(), 0))
    return [each for each in workers if each.pipe in ready or monotonic() >= each.deadline]


def serve(pipe, device, verbose):
    if not verbose:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    multiprocessing.set_start_method(None, force=True)  # loaders start workers as in a script
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each of us starts a pool
    while True:
        work = pipe.recv()
        try:
            outcome = work()
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(Status.FAILED, f"{type(error).__name__}: {error}")
        pipe.send((outcome, is_usable(device)))


def is_usable(device):
    """After an illegal access or a device-side assert, every later call fails."""
    try:
        return torch.ones(1, device=device).item() == 1
    except RuntimeError:
        return False
