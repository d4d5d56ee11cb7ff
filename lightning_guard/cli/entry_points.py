"""What Lightning calls for every Trainer and Fabric, wherever this package is installed.

An error here would break them all, so nothing more is imported unless the variable is set.
"""

import os
from functools import partial, wraps
from typing import Any

from lightning_guard.hosts.imports import import_undisturbed

VARIABLE = "LIGHTNING_GUARD"
_OFF = ("", "0", "false", "no", "off")


def for_trainer() -> list[Any]:
    return _variable().trainer_callbacks(value) if (value := setting()) else []


def for_fabric() -> list[Any]:
    if setting():
        _variable().say_that_fabric_is_unguarded()
    return []


def for_transformers(trainer_class: Any) -> None:
    """Make `train` ask for a Guard. Only `lightning-guard run` leads here."""
    train = trainer_class.train

    @wraps(train)
    def guarded_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if value := setting():
            return _variable().train_guarded(value, trainer, partial(train, trainer), args, kwargs)
        return train(trainer, *args, **kwargs)

    trainer_class.train = guarded_train


def setting() -> str | None:
    """Return the variable's value, unless it means "off"."""
    value = os.environ.get(VARIABLE, "").strip()
    return None if value.lower() in _OFF else value


def _variable() -> Any:
    return import_undisturbed("lightning_guard.cli.variable")
