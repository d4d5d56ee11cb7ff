"""Output to the terminal, a notebook or a redirected log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import StringIO
from threading import Event, Thread
from time import monotonic
from typing import Any

from rich.console import Console
from rich.text import Text

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import EMPHASISED, printable, render, render_line

_COLOURS = {"note": "green", "warning": "bold yellow", "error": "bold red"}
FIRST_PROGRESS_SECONDS = 5.0
PROGRESS_SECONDS = 15.0


def show(finding: Finding) -> None:
    """Print a note as one line, and anything else as the whole report."""
    if finding.severity == "note":
        hint = finding.hint if finding.cause == "not_checked" else None
        text = Text(f"{render_line(finding)} {printable(hint or '')}".rstrip())
    else:
        text = Text(render(finding) + "\n")
        for pattern in EMPHASISED:
            text.highlight_regex(f"(?m){pattern}", "bold")
    text.highlight_regex(r"\Alightning_guard \w+: \S+", _COLOURS[finding.severity])
    _print(text)


def say(*lines: str) -> None:
    """Print lines that are not a finding."""
    _print(Text("lightning_guard: " + "\n".join(map(printable, lines))))


@contextmanager
def progress(task: str) -> Iterator[None]:
    """Say now and then that a long task is still running. A short one prints nothing."""
    done, began = Event(), monotonic()

    def tick() -> None:
        wait = FIRST_PROGRESS_SECONDS
        while not done.wait(wait):
            say(f"{task} ({monotonic() - began:.0f} s so far)")
            wait = PROGRESS_SECONDS

    ticker = Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _print(text: Text) -> None:
    # Plain lines rather than a live display, which would fight with Lightning's progress bar.
    with suppress(OSError, ValueError):  # a closed or full stream
        # rich only adds the colours: on a broken pipe it would exit the process.
        real, styled = Console(stderr=True, force_jupyter=False), StringIO()
        colours: Any = None if real.legacy_windows else real.color_system
        Console(file=styled, color_system=colours, force_jupyter=False, soft_wrap=True).print(text)
        tqdm = sys.modules.get("tqdm")
        with tqdm.tqdm.external_write_mode(file=sys.stderr) if tqdm else nullcontext():
            _write(styled.getvalue(), real.encoding)


def _write(text: str, encoding: str) -> None:
    stream: Any = sys.stderr
    original: Any = sys.__stderr__
    if stream is None:
        return
    stream.flush()
    if stream is original:
        # Text that is stuck in the stream's own buffer would turn the exit status into 120.
        options: dict[str, Any] = {"encoding": encoding, "errors": "backslashreplace"}
        with open(stream.fileno(), "w", closefd=False, **options) as direct:
            direct.write(text)
    else:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
