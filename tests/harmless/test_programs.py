"""Each program leaves exactly the same with and without a Guard."""

import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_guard import Guard
from tests.harmless import awkward_programs, one_time_programs, programs
from tests.support import in_fork, quiet_trainer

PROGRAMS = [
    value
    for module in (programs, awkward_programs, one_time_programs)
    for value in vars(module).values()
    if isinstance(value, type) and vars(value).get("is_program")
]

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler|Lazy|deprecated|reduce_range)")


def train(program, guards, folder):
    os.mkdir(folder)
    os.chdir(folder)
    L.seed_everything(0, verbose=False)
    module = program()
    logger = TensorBoardLogger(os.getcwd()) if program.uses_logger else False
    trainer = quiet_trainer(*guards, max_epochs=2, logger=logger)
    trainer.fit(module, datamodule=program.datamodule_class())
    paths = [p for p in Path().rglob("*") if "guard" not in p.parts and "tfevents" not in p.name]
    left = {
        "random": (torch.rand(1).item(), np.random.random(), random.random()),
        "weights": {name: t.numpy().tobytes() for name, t in module.state_dict().items()},
        "observed": module.observed(),
        "files": {str(path): path.is_file() and path.read_bytes() for path in paths},
    }
    return left, [finding for guard in guards for finding in guard.findings]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_healthy_program_is_unharmed(program):
    plain, _ = in_fork(train, program, [], "plain")
    guarded, [note] = in_fork(train, program, [Guard()], "guarded")
    assert guarded == plain
    if program.reason is None:
        assert note.cause in ("verified", "batch_coupled"), note
    else:
        assert note.cause == "not_checked"
        assert program.reason in note.summary
