"""The `guard` section of a config, derived from the constructors' signatures and docstrings."""

import argparse
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from lightning_guard.engine.check import Check
from lightning_guard.hosts.trainer.callbacks import PARTS
from lightning_guard.hosts.trainer.guard import Guard


class SectionError(argparse.ArgumentTypeError, ValueError):
    """A mistake in the section. argparse and jsonargparse each show only one of these bases."""


def add_guard_arguments(parser: ArgumentParser) -> None:
    # A preset is given with `--config`, where its place among the other files and flags counts.
    parser.add_class_arguments(Guard, "guard", skip={*PARTS, "preset"}, instantiate=False)
    for name, kind in sorted(PARTS.items()):
        key = f"guard.{name}"
        title = (inspect.getdoc(kind) or key).partition("\n\n")[0].rstrip(".")
        group = parser.add_argument_group(title)
        group.add_argument(
            f"--{key}",
            type=_PartReader(key, kind, parser.parser_mode),
            action=_MergeOptions,
            owner=parser,
            metavar="{true,false}",
            help=f"Short for --{key}.enabled.",
        )
        _add_options(group, key, kind)


def guard_arguments(section: object) -> dict[str, Any]:
    """Return the arguments of `Guard` that a parsed and instantiated section describes."""
    arguments = _mapping("guard", section)
    for name, kind in sorted(PARTS.items()):
        options = _mapping(f"guard.{name}", arguments.get(name, {}))
        try:
            arguments[name] = kind.from_choice(options, {}) or False
        except (TypeError, ValueError) as error:
            raise SectionError(f"In guard.{name}, {error}") from error
    return arguments


class _PartReader:
    """Reads a part's value as a mapping of options, so `memory: false` as `enabled: false`.

    jsonargparse merges mappings key by key. A switch thus loses no option and an option flips no
    switch, whatever the order of flags and files.
    """

    def __init__(self, key: str, kind: type[Check], parser_mode: str) -> None:
        self._key = key
        # jsonargparse does not look inside a key that has an action, so a second parser does.
        self._parser = ArgumentParser(exit_on_error=False, parser_mode=parser_mode)
        self._names = _add_options(self._parser, key, kind)

    def __repr__(self) -> str:
        return "bool or mapping"  # the type that `--help` shows

    def __call__(self, value: Any) -> Namespace:
        if isinstance(value, str):
            with suppress(yaml.YAMLError):
                value = yaml.safe_load(value)
        options = {"enabled": value} if isinstance(value, bool) else _mapping(self._key, value)
        for name in options:
            if str(name).removesuffix("+") not in self._names:
                valid = ", ".join(self._names)
                raise SectionError(f"{self._key} has no option {name!r}; it has {valid}.")
        config = {self._key: options}
        try:
            if any(name.endswith("+") for name in options):
                # Only `parse_string` appends to what the earlier flags and files have set.
                parsed = self._parser.parse_string(json.dumps(config), env=False, defaults=False)
            else:
                parsed = self._parser.parse_object(config, env=False, defaults=False)
        except argparse.ArgumentError as error:
            raise SectionError(str(error)) from error
        return parsed.get(self._key, Namespace())


class _MergeOptions(argparse.Action):
    """Stores what a `_PartReader` returns under the options' own keys, and nothing of its own."""

    type: _PartReader

    def __init__(self, *, owner: ArgumentParser, **kwargs: Any) -> None:
        self._owner = owner
        super().__init__(default=argparse.SUPPRESS, **kwargs)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.update(values, self.dest)

    @property
    def default(self) -> Any:
        return argparse.SUPPRESS

    @default.setter
    def default(self, value: Any) -> None:
        """Serve `parser.set_defaults({"guard.memory": False})`."""
        if value is not argparse.SUPPRESS:
            self._owner.set_defaults({f"{self.dest}.{k}": v for k, v in self.type(value).items()})


def _add_options(container: Any, key: str, kind: type[Check]) -> list[str]:
    """Add a part's options to a parser or a group, and return their names."""
    container.add_argument(
        f"--{key}.enabled",
        type=bool,
        default=True,
        help="Whether this check runs. Setting its other options does not switch it back on.",
    )
    added = container.add_class_arguments(kind, key, as_group=False)
    return ["enabled", *(name.removeprefix(f"{key}.") for name in added)]


def _mapping(key: str, value: object) -> dict[str, Any]:
    if isinstance(value, Namespace):
        return value.as_dict()  # `vars` has a marked name for `update`, which is also a method
    if isinstance(value, Mapping):
        return dict(value)
    valid = "true, false or a mapping of options" if "." in key else "a mapping of options"
    found = "it is empty" if value is None else f"got {value!r}"
    raise SectionError(f"{key} must be {valid}; {found}.")
