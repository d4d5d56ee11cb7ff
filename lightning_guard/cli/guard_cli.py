"""A LightningCLI that adds a `Guard` to its Trainer."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lightning_guard.cli.config_section import add_guard_arguments, guard_arguments
from lightning_guard.cli.repeated_keys import refuse_repeated_keys
from lightning_guard.compat.patching import replaced
from lightning_guard.hosts.presets import presets
from lightning_guard.hosts.trainer.guard import TWO_GUARDS, Guard

if TYPE_CHECKING:
    _Base = LightningCLI
else:
    _Base = object


class WithGuard(_Base):
    """What `GuardCLI` adds, for the LightningCLI of either namespace."""

    guard: Guard

    # Not `add_arguments_to_parser`, which subclasses override without calling `super()`.
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        add_guard_arguments(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        args = _with_preset_paths(args) if isinstance(args, list) else args
        try:
            with replaced(sys, "argv", _with_preset_paths(sys.argv)):
                super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            parser.error(f"A config file is not {error.encoding} text; save it as that ({error}).")
        section = self.config.get(self.config.get("subcommand") or "subcommand") or {}
        for file in [*(self.config.get("config") or ()), *(section.get("config") or ())]:
            try:
                if os.path.isfile(str(file)):
                    refuse_repeated_keys(Path(str(file)), within="guard")
            except ValueError as error:
                parser.error(str(error))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self.subcommand] if self.subcommand else self.config_init
        try:
            self.guard = Guard(**guard_arguments(config.get("guard", Namespace())))
        except (TypeError, ValueError) as error:
            self.parser.error(str(error))
        self.guard.silencing = "flag"
        options = dict(vars(config.get("trainer", Namespace()))) | kwargs
        if "callbacks" in options:  # Lightning warns about a `trainer_class` that takes none
            given = options["callbacks"] or []
            kwargs["callbacks"] = [*(given if isinstance(given, list) else [given]), self.guard]
        trainer = super().instantiate_trainer(**kwargs)
        if sum(isinstance(callback, Guard) for callback in trainer.callbacks) > 1:  # type: ignore[attr-defined]
            self.parser.error(TWO_GUARDS)
        return trainer


class GuardCLI(WithGuard, LightningCLI):
    """A drop-in `LightningCLI` whose Trainer has a `Guard`, configured by `--guard.*` flags.

    It takes LightningCLI's arguments and has its hooks. The settings live in a `guard:` section of
    their own, so they neither replace `trainer.callbacks` nor are replaced with it.

    Attributes:
        guard: The callback of the latest Trainer; `cli.guard.findings` is what it found.
    """


def _with_preset_paths(arguments: list[str]) -> list[str]:
    """Let `--config` take a preset's name, where no file has that name."""
    paths = {name: str(path) for name, path in presets().items() if not os.path.isfile(name)}
    joined = {f"--config={name}": f"--config={path}" for name, path in paths.items()}
    return [
        (paths if before in ("-c", "--config") else joined).get(argument, argument)
        for before, argument in zip(["", *arguments], arguments, strict=False)
    ]
