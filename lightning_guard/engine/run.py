"""A run from its start to its end: its marker, who is told of its findings, and its verdict."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from lightning_guard.engine.mailbox import Mailbox
from lightning_guard.findings import store, terminal
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.finding import Finding, utc_now
from lightning_guard.findings.marker import Coverage, Marker, State, this_machine
from lightning_guard.findings.render import Silencing
from lightning_guard.findings.run_verdict import judge
from lightning_guard.findings.stored_run import read_run

if TYPE_CHECKING:
    from lightning_guard.engine.host import Host
    from lightning_guard.engine.monitor import Monitor

_FIRST_PULSE_SECONDS, _LONGEST_PULSE_SECONDS = 5.0, 120.0
_SECONDS_FOR_OTHER_RANKS = 20.0
_LONGEST_ERROR = 300


class Guarding(NamedTuple):
    """What a `Guard` adds to its checks. A lone check has none, and prints no closing line."""

    checks: Sequence[str]
    silencing: Silencing = "code"
    notify: Callable[[Finding], object] | None = None


class Run:
    """Spans all the calls of one host, such as a `fit` and then a `test`. Rank zero keeps it.

    A host calls `announce` once it knows its log directory, stays in `call` while its checks are
    at work, and calls `pulse` at each batch.
    """

    def __init__(self, host: "Host") -> None:
        self._host, self._outputs = host, host.outputs
        self._coverages: dict[str, Coverage] = {}
        self._marker = Marker(host.outputs.run_id, host.outputs.began, has_trained=False)
        self._findings: list[Finding] = []
        self._monitors: list[Monitor] = []
        self._mailbox = Mailbox(host.rank, host.world_size, f"{host.outputs.run_id}/run")
        self._guarding: Guarding | None = None
        self._ending: tuple[State, str | None] | None = None
        self._has_failed_earlier = False
        self._users, self._announced_in = 0, ""
        self._pause, self._pulse_at = _FIRST_PULSE_SECONDS, 0.0

    def announce(self) -> None:
        """Mark this run as its directory's latest, so that a clean run hides older findings."""
        if self._host.rank or self._announced_in == self._outputs.log_dir:
            return
        self._announced_in = self._outputs.log_dir
        if self._host.first_phase != "train" and not self._marker.has_trained:
            with suppress(Exception):  # a directory that cannot be read holds no training
                if earlier := read_run(self._outputs.log_dir).marker:
                    self._marker.follows = earlier if earlier.has_trained else earlier.follows
        self._publish()

    @contextmanager
    def call(self, guarding: Guarding | None = None) -> Iterator[None]:
        """Span one call of the host. Each part may enter; the last to leave ends it."""
        self._users += 1
        self._guarding = guarding or self._guarding
        if self._users == 1:
            self._begin()
        known = len(self._findings)
        try:
            yield
        except BaseException as error:
            self.note_error(error)
            raise
        finally:
            self._users -= 1
            if not self._users:
                with self._outputs.tolerating("could not conclude the run"):
                    self._end(has_news=len(self._findings) > known)

    def follow(self, monitor: "Monitor") -> None:
        """Count a check as in use."""
        check = monitor.reporter.check
        self.coverage(check.check).ignores = list(check.ignore)
        self._monitors.append(monitor)

    def pulse(self) -> None:
        """Now and then, show that the run is alive and take in what other ranks have found."""
        if (now := monotonic()) >= self._pulse_at:
            self._pulse_at = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PULSE_SECONDS)
            with self._outputs.tolerating("could not record how the run is doing"):
                self._read_mail()
                self._publish()

    def coverage(self, check: str) -> Coverage:
        return self._coverages.setdefault(check, Coverage())

    def silencing(self, check: str) -> Silencing:
        guarding = self._guarding
        return guarding.silencing if guarding and check in guarding.checks else "callback"

    def add(self, finding: Finding) -> None:
        """Take a finding that this rank has stored."""
        if self._host.rank:
            self._mailbox.post(finding)
        else:
            self._tell(finding)
            self._publish()

    def note_stop(self) -> None:
        """A finding ends the call early, without an exception."""
        self._ending = self._ending or ("stopped", None)

    def note_error(self, error: BaseException) -> None:
        """Record at once what ends the call: a spawned rank may get no further."""
        is_wanted = isinstance(error, GuardError) or not isinstance(error, Exception)
        self._ending = "stopped" if is_wanted else "died", _described(error)
        self._publish()

    def _begin(self) -> None:
        marker, self._monitors = self._marker, []
        if self._host.first_phase == "train":
            marker.has_trained, marker.follows = True, None
        # An evaluation does not make good the way in which training has ended.
        has_failed = marker.has_trained and marker.state in ("stopped", "died")
        self._has_failed_earlier = has_failed and self._host.first_phase != "train"
        self._ending, marker.logs = None, None
        marker.machine, marker.pid = this_machine(), os.getpid()
        self._pause, self._pulse_at = _FIRST_PULSE_SECONDS, 0.0
        self._publish()

    def _end(self, *, has_news: bool) -> None:
        guarding, marker = self._guarding, self._marker
        try:
            is_orderly = self._ending is None or self._ending[1] is None
            self._ending = self._ending or ("finished", None)
            # After an exception the other ranks may be stuck, or gone.
            silent = self._mailbox.meet(_SECONDS_FOR_OTHER_RANKS) if is_orderly else 0
            if self._host.rank:
                return
            has_news |= self._read_mail() or self._ending[0] != "finished"
            marker.silent_ranks = silent
            with suppress(Exception):  # as with any failure to write the marker
                marker.logs = self._host.log_files()
            self._publish()
        finally:
            self._monitors, self._guarding = [], None
        if guarding and (has_news or self._host.first_phase == "train"):
            self._say_verdict()

    def _say_verdict(self) -> None:
        findings, log_dir = self._findings, self._outputs.log_dir
        if follows := self._marker.follows:
            with suppress(Exception):
                earlier = read_run(log_dir).findings
                findings = [*(f for f in earlier if f.run_id == follows.run_id), *findings]
        has_alarms = any(finding.severity != "note" for finding in findings)
        stored_in = f"{log_dir}/{store.FINDINGS_FILE}" if has_alarms else None
        line = judge(self._marker, findings).in_words(stored_in)
        terminal.say(line[0].lower() + line[1:])

    def _read_mail(self) -> bool:
        letters = self._mailbox.collect()
        for finding in letters:
            self._tell(finding)
        return bool(letters)

    def _tell(self, finding: Finding) -> None:
        self._findings.append(finding)
        self._host.show(finding)
        if finding.severity != "note" and self._guarding and (notify := self._guarding.notify):
            with self._outputs.tolerating("could not call `notify`"):
                notify(finding)

    def _publish(self) -> None:
        if self._host.rank:
            return
        marker = self._marker
        for monitor in self._monitors:
            self.coverage(monitor.reporter.check.check).has_judged |= monitor.has_judged
        if (self._users or self._ending) and not self._has_failed_earlier:
            marker.state, marker.error = self._ending or ("live", None)
            marker.global_step = self._host.global_step
        marker.heard, marker.checks = utc_now(), self._coverages
        self._outputs.mark(replace(marker), is_own_folder=self._host.has_loggers)


def _described(error: BaseException) -> str:
    name, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, GuardError) or not text:  # the finding speaks for itself
        return name
    return f"{name}: {text[:_LONGEST_ERROR]}"
