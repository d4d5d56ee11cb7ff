"""The scripts and style sheets, which the tab serves and the page holds."""

import json
from pathlib import Path

from lightning_guard.registry import CHECKS

_STATIC = Path(__file__).with_name("static")
# Spelled out, because `mimetypes` reads the Windows registry, which can call JavaScript plain text.
CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css"}


def assets() -> dict[str, str]:
    """Return each file's text by its path inside `static/`."""
    files = {
        path.relative_to(_STATIC).as_posix(): path.read_text(encoding="utf-8")
        for path in sorted(_STATIC.rglob("*"))
        if path.suffix in CONTENT_TYPES
    }
    checks = json.dumps({name: CHECKS[name]._asdict() for name in sorted(CHECKS)})
    return files | {"checks.js": f"export const CHECKS = {checks};"}
