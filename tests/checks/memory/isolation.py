"""Run one measurement in a process of its own."""

import logging
import multiprocessing
import os
import traceback
import warnings

import lightning as L
import torch
import torch._dynamo  # the first optimizer imports it: once here, not in every fork

from lightning_guard.findings.errors import DegradedWarning


def in_fork(folder, function, args, kwargs):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(theirs, folder, function, args, kwargs))
    process.start()
    theirs.close()
    try:
        assert ours.poll(240), "the run hung"
        failure, result = ours.recv()
    finally:
        process.join(10)
        process.kill()
    assert failure is None, failure
    return result


def _main(pipe, folder, function, args, kwargs):
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    L.seed_everything(0, verbose=False)
    for namespace in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(namespace).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", DegradedWarning)
    try:
        pipe.send((None, function(*args, **kwargs)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
