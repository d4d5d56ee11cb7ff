"""The record that every check produces."""

import html
import re
from dataclasses import dataclass

from lightning_guard.findings.fields import FindingFields
from lightning_guard.findings.render import EMPHASISED, render

# Legible on a light and on a dark page.
_COLOURS = {"verified": "#2a9d5f", "note": "#3b82f6", "warning": "#cc7a00", "error": "#e5484d"}
_COLUMNS = "font-family:monospace;white-space:pre;overflow-x:auto"  # a theme may set others


@dataclass(frozen=True, kw_only=True)
class Finding(FindingFields):
    """What happened, where, the evidence and what to do. `print` shows the whole report.

    A field that does not apply is `None`. `docs/findings.md` describes each one.
    """

    def __str__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        """Keep the whole report in `<pre>`, where a notebook does not read `$x$` as a formula."""
        colour = _COLOURS["verified" if self.cause == "verified" else self.severity]
        title, _, body = html.escape(render(self), quote=False).partition("\n")
        body = re.sub("|".join(EMPHASISED), r"<b>\g<0></b>", body, flags=re.MULTILINE)
        box = f"border-left:4px solid {colour};padding:8px 12px;{_COLUMNS}"
        return f'<pre style="{box}"><b style="color:{colour}">{title}</b>\n{body}</pre>'
