"""The record that every check produces."""

from dataclasses import dataclass

from lightning_guard.findings.fields import FindingFields
from lightning_guard.findings.notebook import as_html
from lightning_guard.findings.render import render


@dataclass(frozen=True, kw_only=True)
class Finding(FindingFields):
    """What happened, where, the evidence and what to do. `print` shows the whole report.

    A field that does not apply is `None`. `docs/findings.md` describes each one.
    """

    def __str__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        return as_html(self)
