"""The value of LIGHTNING_GUARD and the options of `run`, as flags. This must not import torch."""

import os
import shlex
from pathlib import Path

from lightning_guard.hosts.presets import presets

CONFIG = "--config="
_ON = ("1", "true", "yes", "on")


def flags_of_variable(value: str) -> list[str]:
    """Return flags that mean the same in any directory.

    >>> flags_of_variable("1"), flags_of_variable("long_run")
    ([], ['--config=long_run'])
    """
    if not holds_flags(value):
        return [] if value.lower() in _ON else [CONFIG + _located(value)]
    flags, rest = leading_flags(shlex.split(value))
    if rest:
        raise ValueError(f"{rest[0]!r} is neither a --guard.* flag nor --config.")
    return flags


def holds_flags(value: str) -> bool:
    """Say whether the variable holds flags, the first of which a shell may need in quotes."""
    return value.lstrip("'\"").startswith("-")


def leading_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Return our flags, each as one word, and whatever follows them.

    >>> leading_flags(["--guard.memory", "false", "-c", "strict", "train.py", "-c", "mine.yaml"])
    (['--guard.memory=false', '--config=strict'], ['train.py', '-c', 'mine.yaml'])
    """
    flags, rest = [], list(words)
    while rest:
        name, has_value, value = rest[0].partition("=")
        if name not in ("-c", "--config", "--guard") and not name.startswith("--guard."):
            break
        del rest[0]
        if not has_value:
            if not rest:
                raise ValueError(f"{name} needs a value.")
            value = rest.pop(0)
        flags.append(f"{name}={value}" if "." in name else CONFIG + _located(value))
    return flags, rest


def _located(name: str) -> str:
    """Return a preset's name, or a file's absolute path."""
    if name in presets():
        return name
    # A script may have changed directory by now. The shell's PWD is where the name was typed.
    folders = (os.environ.get("PWD", "."), ".")
    places = dict.fromkeys(Path(each, os.path.expanduser(name)).absolute() for each in folders)
    found = [place for place in places if place.is_file()]
    if not found:
        raise ValueError(
            f"{name!r} is neither a preset ({', '.join(presets())}) nor a YAML file. "
            f"Looked for {' and '.join(map(str, places))}."
        )
    if found[0].read_bytes() != found[-1].read_bytes():
        raise ValueError(f"{name!r} could be {found[0]} or {found[-1]}. Give the absolute path.")
    return str(found[0])
