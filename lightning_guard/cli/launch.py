"""`lightning-guard fit` and its kin, under the Lightning namespace that the model uses."""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import yaml

from lightning_guard.cli.guard_cli import GuardCLI
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.render import render_line
from lightning_guard.hosts.trainer.namespaces import NAMESPACES, lightning_classes


def launch() -> int:
    """Run the Trainer as `sys.argv` says, and return the exit status."""
    cli_class: type = GuardCLI
    if _namespace(sys.argv[1:]) == "pytorch_lightning":
        from lightning_guard.cli.pytorch_lightning_cli import StandaloneGuardCLI

        cli_class = StandaloneGuardCLI
    try:
        cli_class()
    except GuardError as error:
        # The whole report is on the screen, and a traceback of our own frames would bury it.
        print(f"Stopped by {render_line(error.finding)}", file=sys.stderr)
        return 1
    return 0


def _namespace(arguments: list[str]) -> str:
    """Peek at the model, since each namespace's parser refuses the other's classes."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    peek.add_argument("-c", "--config", "--model", "--model.class_path", action="append")
    with suppress(Exception):  # whatever is wrong, the real parser is about to say it better
        sources = peek.parse_known_args(arguments)[0].config
        model = resolve_name(next(filter(None, map(_class_path, reversed(sources)))))
        for namespace, base in zip(NAMESPACES, lightning_classes("LightningModule"), strict=True):
            if issubclass(model, base):
                return namespace
    return NAMESPACES[0]


def _class_path(source: Any) -> str | None:
    """Find the model in a class path, a config, or the name or text of a config."""
    if isinstance(source, str):
        # A pipe is not a file, and could not be read a second time.
        source = yaml.safe_load(Path(source).read_bytes() if os.path.isfile(source) else source)
    if isinstance(source, dict):
        keys = ("class_path", "model", "model.class_path", "fit", "validate", "test", "predict")
        return next(filter(None, (_class_path(source.get(key)) for key in keys)), None)
    return source if isinstance(source, str) else None
