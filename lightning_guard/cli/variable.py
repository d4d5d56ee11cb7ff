"""What a set LIGHTNING_GUARD does."""

import os
import shlex
from functools import cache, partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from lightning_guard.cli.entry_points import VARIABLE
from lightning_guard.cli.flags import CONFIG, flags_of_variable, holds_flags
from lightning_guard.cli.settings import read_settings
from lightning_guard.compat.patching import Method, replaced
from lightning_guard.findings import terminal
from lightning_guard.findings.render import listed
from lightning_guard.hosts.trainer.stand_in import StandInGuard, add_to_new_trainer
from lightning_guard.hosts.transformers.watch import WATCHED


def trainer_callbacks(value: str) -> list[StandInGuard]:
    return add_to_new_trainer(partial(_guard, value))


def train_guarded(value: str, trainer: Any, train: Method, args: Any, kwargs: Any) -> Any:
    """Call the `train` of transformers' Trainer, with a Guard unless the code has given it one."""
    if trainer in WATCHED:
        _say_once("This Trainer keeps its own Guard, and gets nothing from `lightning-guard run`.")
        return train(*args, **kwargs)
    with replaced(trainer, "train", train), _guard(value).watch(trainer):
        return trainer.train(*args, **kwargs)


def say_that_fabric_is_unguarded() -> None:
    _say_once(
        f"{VARIABLE} and `lightning-guard run` reach Trainers only. A Fabric loop is guarded by "
        "`with Guard().watch(model, optimizer, fabric=fabric)`."
    )


def _guard(value: str) -> StandInGuard:
    try:
        flags = flags_of_variable(value)
        arguments, unused = read_settings(flags)
        guard = StandInGuard(**arguments)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{VARIABLE}={value} cannot be used: {error}\n"
            f"{VARIABLE} takes 0, 1, a preset's name, a YAML file or --guard.* flags."
        ) from None
    is_flags = holds_flags(value)
    guard.silencing = "flag" if is_flags else "file"
    if unused:
        keys = listed([f"`{key}:`" for key in unused], 3)
        _say_once(f"Only the `guard:` section of {value} is used, and not {keys}.")
    # Later Trainers and other ranks find the same files, wherever the script has gone by then.
    if is_flags:
        os.environ[VARIABLE] = shlex.join(flags)
    elif flags:
        os.environ[VARIABLE] = flags[0].removeprefix(CONFIG)
    return guard


@cache
def _say_once(line: str) -> None:
    rank_zero_only(terminal.say)(line)
