"""A LightningCLI that adds a `Guard` to its Trainer."""

from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI

from lightning_guard.cli.config_section import SectionError, add_guard_arguments, build_guard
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
        try:
            super().parse_arguments(parser, args)
        except UnicodeDecodeError as error:
            parser.error(f"A config file is not {error.encoding} text; save it as that ({error}).")

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self.subcommand] if self.subcommand else self.config_init
        try:
            self.guard = build_guard(config.get("guard", Namespace()))
        except SectionError as error:
            self.parser.error(str(error))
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
