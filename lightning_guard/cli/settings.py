"""A Guard's settings where there is no LightningCLI, from flags, presets and files."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentParser

from lightning_guard.cli.config_section import add_guard_arguments, guard_arguments
from lightning_guard.cli.flags import CONFIG
from lightning_guard.cli.repeated_keys import refuse_repeated_keys
from lightning_guard.hosts.presets import presets
from lightning_guard.hosts.trainer.guard import Guard

_OPTIONS = tuple(inspect.signature(Guard).parameters)
_SUBCOMMANDS = ("fit", "validate", "test", "predict")


def read_settings(flags: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments of a `Guard`, and the keys in the files that are not about it."""
    if not flags:
        return {}, []
    parser, arguments, unused = guard_parser(), [], []
    for flag in flags:
        if flag.startswith(CONFIG):
            name = flag.removeprefix(CONFIG)
            ours, others = _read(presets().get(name, Path(name)))
            flag = CONFIG + yaml.safe_dump(ours, sort_keys=False)
            unused += others
        arguments.append(flag)
    # jsonargparse 4.49 renamed the method, and warns about the old name.
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    try:
        config = instantiate(parser.parse_args(arguments))
    except argparse.ArgumentError as error:
        raise ValueError(str(error)) from None
    return guard_arguments(config.guard), list(dict.fromkeys(unused))


def guard_parser(**options: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, **options)
    parser.add_argument(
        "-c",
        "--config",
        action="config",
        help=f"A YAML file with a `guard:` section, or a preset: {', '.join(presets())}.",
    )
    add_guard_arguments(parser)
    return parser


def _read(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Split a file, which may be a whole LightningCLI config, into our part and the other keys."""
    try:
        config = yaml.safe_load(path.read_bytes())  # given bytes, PyYAML tells UTF-8 from UTF-16
        refuse_repeated_keys(path)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not YAML in UTF-8 or UTF-16: {error}") from None
    config = config if isinstance(config, dict) else {}
    if not _under(("guard",), config) and _under(_OPTIONS, config):
        return {"guard": config}, []
    levels = [config, *(config[key] for key in _SUBCOMMANDS if isinstance(config.get(key), dict))]
    levels = [level for level in levels if _under(("guard",), level)]
    if not levels:
        raise ValueError(f"{path} has no `guard:` section.")
    ours = _under(("guard",), levels[0])
    if any(_under(("guard",), level) != ours for level in levels):
        raise ValueError(f"{path} has several `guard:` sections that differ; keep one.")
    if strays := list(_under(_OPTIONS, levels[0])):
        raise ValueError(f"{path} has `{strays[0]}` beside `guard:`; indent it under `guard:`.")
    return ours, [str(key) for key in levels[0] if key not in ours]


def _under(names: tuple[str, ...], config: dict[Any, Any]) -> dict[str, Any]:
    """Return the items of some sections, whose keys may be dotted."""
    return {key: value for key, value in config.items() if str(key).partition(".")[0] in names}
