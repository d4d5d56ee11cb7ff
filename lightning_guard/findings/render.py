"""A finding as plain text that fits one screen.

Four `evidence` keys are meant for readers, and are shown here and in the TensorBoard tab:

- `facts`: label to sentence, in order.
- `source`: `{"first_line": int, "lines": [str]}`, the code around `Finding.line`.
- `table`: a list of rows, each a dict from column name to value.
- `silence`: what the user would type to ignore the cause.
"""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from lightning_guard.findings.fields import FindingFields
from lightning_guard.registry import CHECKS

Silencing = Literal["callback", "code", "flag", "file"]
"""Where a check got its options: alone, in a `Guard(...)`, by flags, or from a YAML file."""

WIDTH = 100
MOST_LISTED = 12
MOST_ROWS = 14
OWN_LINE = "Your line"
"""The fact that leads from a line in a library back to the user's code."""
CALLER = "Caller"
"""Takes its place where the step itself is a library's."""
EMPHASISED = (r"^  [A-Z][\w ]{1,8}?(?=  )", r"^ +(?:>|&gt;) +\d+ \|.*")
"""Match a report's labels and its culprit line, also once it is escaped for HTML."""
_LABEL_WIDTH = 10


def render(finding: FindingFields) -> str:
    """Return the whole report."""
    lines = [_title(finding), *_wrap(finding.summary, "  ", "  "), ""]
    lines += _row("When", _when(finding))
    lines += _where(finding)
    facts = dict(finding.evidence.get("facts", {}))
    for label in (OWN_LINE, CALLER):
        if code := facts.pop(label, None):
            lines.append(_label(label) + printable(code))  # code is not wrapped
    if finding.samples is not None:
        s = "s" * (len(finding.samples) != 1)
        lines += _row(f"Sample{s}", f"at position{s} {listed(finding.samples)} in the batch")
    for label, text in facts.items():
        lines += _row(label, str(text))
    if table := finding.evidence.get("table"):
        lines += ["", *(f"  {line}" for line in render_table(table).splitlines()), ""]
    lines += _row("Fix", finding.hint)
    if finding.severity != "note" and finding.check in CHECKS:
        silence = finding.evidence.get("silence") or silencer(finding.check, [finding.cause])
        lines.append(_label("Silence") + printable(silence))
    return "\n".join(lines).rstrip()


def render_line(finding: FindingFields) -> str:
    """Return the title and the summary on one line."""
    return f"{_title(finding)}: {printable(finding.summary)}"


def render_briefly(finding: FindingFields) -> str:
    """Return what, when, where and the fix, as an exception or a warning carries them."""
    lines = [f"{finding.check}/{finding.cause}: {finding.summary}"]
    if when := _when(finding):
        lines.append(f"  When: {when}")
    if finding.file:
        lines.append(f"  Where: {finding.file}:{finding.line}")
    if own_line := finding.evidence.get("facts", {}).get(OWN_LINE):
        lines.append(f"  {OWN_LINE}: {own_line}")
    if finding.hint:
        lines.append(f"  Fix: {finding.hint}")
    return "\n".join(map(printable, lines))


def render_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return aligned columns.

    >>> print(render_table([{"size": 4, "gradient_norm": 0.123456}, {"size": 16}]))
    size  gradient norm
       4          0.123
      16              -
    """
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[printable(column.replace("_", " ")) for column in columns]]
    cells += [[_cell(row.get(column)) for column in columns] for row in rows[-MOST_ROWS:]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def silencer(check: str, causes: Sequence[str], silencing: Silencing = "callback") -> str:
    """Return what makes a check ignore the last of these causes as well as the others.

    >>> silencer("memory", ["native"], "code")
    'Guard(ignore=["native"])'
    """
    argument, in_file = f"ignore={json.dumps(list(causes))}", f"ignore: [{', '.join(causes)}]"
    return {
        "callback": f"{CHECKS[check].callback}({argument})",
        "code": f"Guard({argument})",
        "flag": f"--guard.ignore+={causes[-1]}",
        "file": f"guard: {{{in_file}}} in a YAML file, with LIGHTNING_GUARD set to its path",
    }[silencing]


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'s' * (amount != 1)}"


def listed(items: Sequence[object], most: int = MOST_LISTED) -> str:
    """Join items, and count those beyond `most`.

    >>> listed(range(5), most=2)
    '0, 1 and 3 more'
    """
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def printable(text: str) -> str:
    r"""Spell out control characters, so that a user's string cannot steer the terminal.

    >>> print(printable("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _title(finding: FindingFields) -> str:
    return printable(f"lightning_guard {finding.severity}: {finding.check}/{finding.cause}")


def _when(finding: FindingFields) -> str:
    counters = {
        "epoch": finding.epoch,
        "batch": finding.batch_idx,
        "global step": finding.global_step,
        "rank": finding.rank,
        "stage": finding.stage,
    }
    parts = [f"{name} {value}" for name, value in counters.items() if value is not None]
    return ", ".join([finding.phase, *parts] if finding.phase else parts)


def _where(finding: FindingFields) -> Iterator[str]:
    place = [finding.op] if finding.op else []
    if finding.module is not None:
        place.append(f"module {finding.module}" if finding.module else "the model's own code")
    lines = [" in ".join(place)] if place else []
    if finding.file:
        lines.append(f"{finding.file}:{finding.line}")
    if source := finding.evidence.get("source"):
        code = textwrap.dedent("\n".join(source["lines"]).expandtabs(4)).split("\n")
        for number, text in enumerate(code, source["first_line"]):
            marker = ">" if number == finding.line else " "
            lines.append(f"{marker} {number:>4} | {text[: 2 * WIDTH]}".rstrip())
    # Not wrapped: terminals and editors link `path:line` only when it is whole.
    for index, line in enumerate(lines):
        yield _label("" if index else "Where") + printable(line)


def _row(label: str, text: str | None) -> list[str]:
    return _wrap(text, _label(label), _label("")) if text else []


def _label(label: str) -> str:
    return f"  {printable(label):<{_LABEL_WIDTH - 1}} "


def _wrap(text: str, first_indent: str, indent: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if isinstance(value, float) else printable(str(value))
