"""One run as a single HTML file, drawn by the tab's own modules."""

import base64
import hashlib
import html
import json
import posixpath
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_guard.board import views
from lightning_guard.board.assets import assets
from lightning_guard.board.event_files import EventFiles
from lightning_guard.board.heat_map_tiles import HEAT_MAPS
from lightning_guard.findings import store
from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.fields import json_safe
from lightning_guard.findings.render import printable
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.stored_run import read_run

_IMPORT = re.compile(r'\bfrom "(\.\.?/[^"]+)"')
_STYLE_IMPORT = re.compile(r'@import "([^"]+)";')
_START = 'import "guard/page.js";'
_TEMPLATE = """\
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Guard: {title}</title>
<style>{style}</style>
<script type="importmap">{modules}</script>
<script type="application/json" id="data">{data}</script>
<script type="module">{start}</script>
<body><noscript>This page needs JavaScript.</noscript></body>
</html>
"""


def page(directory: str, runs: Sequence[Mapping[str, Any]] = ()) -> str:
    """Return a page that shows a directory's latest run, and needs no network and no other file.

    What could not be read is named at the top of the page.

    Args:
        directory: One run's log directory, as a path or an fsspec URL.
        runs: For a table of several runs, the `views.row` of each.

    Raises:
        FileNotFoundError: No guarded run has left anything there.
        ValueError: A later release of lightning_guard wrote it.
    """
    data, files = page_data(directory), assets()
    data["runs"] = runs
    modules = json.dumps({"imports": _modules(files)})
    scripts = f"data: {_digest(modules)} {_digest(_START)}"
    return _TEMPLATE.format(
        policy=f"default-src 'none'; style-src 'unsafe-inline'; script-src {scripts}",
        title=html.escape(printable(posixpath.basename(data["directory"]))),
        style=_STYLE_IMPORT.sub(lambda match: files[match[1]], files["style.css"]),
        modules=modules,
        # Without a `<`, no text of the user's can end the element.
        data=json.dumps(json_safe(data), allow_nan=False).replace("<", "\\u003c"),
        start=_START,
    )


def page_data(directory: str) -> dict[str, Any]:
    """Read what TensorBoard would serve to the tab straight from a run's directory."""
    files, (_, path) = EventFiles(directory), store.locate(directory)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GuardWarning)
        scalars, logged = files.read(), files.records()
        run = read_run(directory, [RunStatus.from_record(logged["run"])] if "run" in logged else [])
        if run.status is None:
            raise FileNotFoundError(f"{path} holds no findings and no guarded run.")
        records = logged | {"run": run.status.to_record()}
        overview = views.overview(records, scalars, [directory])
    warned = (str(each.message) for each in caught if each.category is GuardWarning)
    return {
        "directory": path,
        "has_events": bool(logged),
        "skipped": list(dict.fromkeys([*run.unreadable, *warned])),
        "views": {"run": overview} | {name: views.heat_map(name, records) for name in HEAT_MAPS},
    }


def _modules(files: Mapping[str, str]) -> dict[str, str]:
    return {
        f"guard/{path}": f"data:text/javascript;base64,{_base64(_linked(path, text).encode())}"
        for path, text in files.items()
        if path.endswith(".js")
    }


def _linked(path: str, script: str) -> str:
    """Name a module's imports as the import map does: a `data:` URL has nothing relative to it."""

    def mapped(match: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[1]))
        return f'from "guard/{target}"'

    return _IMPORT.sub(mapped, script)


def _digest(script: str) -> str:
    return f"'sha256-{_base64(hashlib.sha256(script.encode()).digest())}'"


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
