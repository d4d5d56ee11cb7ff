"""Refuse a key that a YAML file has twice. PyYAML would keep the last and say nothing."""

from collections.abc import Iterator
from pathlib import Path

import yaml


def refuse_repeated_keys(file: Path, within: str = "") -> None:
    """Raise a `ValueError` that names the key and both of its lines.

    Args:
        within: Look only at this key, and at those beneath it.
    """
    for name, first, second in _repeats(yaml.compose(file.read_bytes(), yaml.SafeLoader), ""):
        if not within or within in name.split("."):
            raise ValueError(
                f"{file} has `{name}` twice, in lines {first} and {second}. Merge the two."
            )


def _repeats(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int, int]]:
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        name, line = f"{prefix}{key.value}", key.start_mark.line + 1
        if name in lines and key.value != "<<":
            yield name, lines[name], line
        lines[name] = line
        yield from _repeats(value, f"{name}.")
