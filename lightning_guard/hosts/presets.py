"""The configs that come with the package."""

from pathlib import Path
from typing import Any

import yaml

_PACKAGE = Path(__file__).parent.parent
# The wheel's build copies the folder into the package. A checkout has it beside the package.
_FOLDER = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def presets() -> dict[str, Path]:
    """Return the files that have a `guard:` section, by name."""
    paths = sorted(_FOLDER.glob("*.yaml"))
    return {path.stem: path for path in paths if "guard" in yaml.safe_load(path.read_bytes())}


def read_preset(name: str) -> dict[str, Any]:
    """Return a preset's whole config."""
    return yaml.safe_load(presets()[name].read_bytes())
