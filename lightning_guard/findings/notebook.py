"""A finding's report as HTML, for a notebook's output."""

import html
import re

from lightning_guard.findings.fields import FindingFields
from lightning_guard.findings.render import EMPHASISED, render

# Legible on a light and on a dark page.
_COLOURS = {"verified": "#2a9d5f", "note": "#3b82f6", "warning": "#cc7a00", "error": "#e5484d"}
_COLUMNS = "font-family:monospace;white-space:pre;overflow-x:auto"  # a theme may set others
_EMPHASISED = re.compile("|".join(EMPHASISED), re.MULTILINE)


def as_html(finding: FindingFields) -> str:
    """All of it stays in `<pre>`, where a notebook does not read `$x$` as a formula."""
    colour = _COLOURS["verified" if finding.cause == "verified" else finding.severity]
    title, _, body = html.escape(render(finding), quote=False).partition("\n")
    body = _EMPHASISED.sub(r"<b>\g<0></b>", body)
    box = f"border-left:4px solid {colour};padding:8px 12px;{_COLUMNS}"
    return f'<pre style="{box}"><b style="color:{colour}">{title}</b>\n{body}</pre>'
