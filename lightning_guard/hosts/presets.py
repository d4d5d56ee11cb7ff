"""The configs that come with the package."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml

from lightning_guard.engine.options import one_of
from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.findings.render import listed

_PACKAGE = Path(__file__).parent.parent
# The wheel's build copies the folder into the package. A checkout has it beside the package.
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


@cache
def presets() -> dict[str, Path]:
    """Return the files that have a `guard:` section, by name."""
    paths = sorted(_FOLDER.glob("*.yaml"))
    return {path.stem: path for path in paths if "guard" in yaml.safe_load(path.read_bytes())}


def guard_section(name: str) -> dict[str, Any]:
    """Return a preset's options for each check, and warn of what it sets besides."""
    config = yaml.safe_load(presets()[one_of("preset", name, presets())].read_bytes())
    if unused := list(config.get("trainer", ())):
        warn(
            f"A Guard cannot set the Trainer's {listed(unused)}, as the preset {name!r} does on a "
            "command line.",
            GuardWarning,
        )
    return config["guard"]
