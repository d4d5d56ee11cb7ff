"""`lightning-guard run`: set LIGHTNING_GUARD to the flags, and become the script's interpreter."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from lightning_guard.cli.entry_points import VARIABLE, setting
from lightning_guard.cli.flags import CONFIG, flags_of_variable, leading_flags

USAGE = "lightning-guard run [-c CONFIG] [--guard.* flags] (SCRIPT | -m MODULE) [its arguments]"
_LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
}


def run(words: list[str]) -> int:
    """Return only where no script has taken this process's place."""
    environment = dict(os.environ)  # importing torch to check the flags may add to it
    try:
        flags, command = leading_flags(words)
        if command[:1] in (["-h"], ["--help"]):
            return _help()
        if command and not os.path.exists(command[0]) and command[0] in _LAUNCHERS:
            command[:1] = ["-m", _LAUNCHERS[command[0]]]
        folder = _first_import_path(command)
        flags = flags_of_variable(setting() or "1") + flags
        if flags:
            _check(flags, folder)
    except (OSError, TypeError, ValueError) as error:
        print(f"usage: {USAGE}\nlightning-guard run: error: {error}", file=sys.stderr)
        return 2
    environment[VARIABLE] = shlex.join(flags or [f"{CONFIG}everyday"])
    paths = [str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return _become([sys.executable, *command], environment)


def _first_import_path(command: list[str]) -> str:
    """Return the folder that Python will put first on `sys.path` for this command."""
    match command:
        case ["-m", _, *_]:
            return os.getcwd()
        case ["--", script, *_]:
            pass
        case [] | ["-m" | "--"]:
            raise ValueError("Name a script, or -m and a module.")
        case [script, *_] if script.startswith("-"):
            raise ValueError(f"{script} is not one of our flags. Put the script's own after it.")
        case _:
            script = command[0]
    if not os.path.exists(script):
        raise ValueError(f"There is no script {script}.")
    return script if os.path.isdir(script) else os.path.dirname(os.path.realpath(script))


def _check(flags: list[str], import_path: str) -> None:
    """Refuse a mistake now, and not after the script has spent an hour on its data."""
    from lightning_guard.cli.settings import read_settings
    from lightning_guard.hosts.trainer.guard import Guard

    sys.path.insert(0, import_path)  # for the functions that flags name
    Guard(**read_settings(flags)[0])


def _help() -> int:
    from lightning_guard.cli.settings import guard_parser

    description = "Run a Python script or module with a Guard in every Trainer that has none."
    guard_parser(usage=USAGE, description=description, print_config=None).print_help()
    return 0


def _become(command: list[str], environment: dict[str, str]) -> int:
    """Keep the process's id, so that signals and the exit status need no forwarding."""
    if os.name != "nt":
        os.execve(command[0], command, environment)
    # There `exec` would end this process at once. The console sends Ctrl+C to the child too.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environment)
