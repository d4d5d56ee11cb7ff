"""A run from its start to its end: its marker, who is told of its findings, and its verdict."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from lightning_guard.engine.mailbox import Mailbox
from lightning_guard.findings import store, terminal
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.finding import Finding, utc_now
from lightning_guard.findings.marker import Coverage, Marker, State, this_machine
from lightning_guard.findings.render import Silencing
from lightning_guard.findings.run_verdict import judge
from lightning_guard.findings.stored_run import log_files, read_run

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


@dataclass
class _Call:
    """One call of a host, such as a `fit`.

    Attributes:
        findings_before: How many the run had when it began.
        judged: For each check, its monitor's last `has_judged`.
        users: How many parts have entered it and not left.
    """

    is_training: bool
    findings_before: int
    guarding: Guarding | None = None
    state: State = "live"
    error: str | None = None
    global_step: int = 0
    monitors: "list[Monitor]" = field(default_factory=list)
    judged: dict[str, bool] = field(default_factory=dict)
    users: int = 0


class Run:
    """Spans all the calls of one host, such as a `fit` and then a `test`. Rank zero keeps it.

    A host calls `announce` once it knows its log directory, stays in `call` while its checks are
    at work, and calls `pulse` once the clock has passed `next_pulse`.
    """

    def __init__(self, host: "Host") -> None:
        self._host, self._outputs = host, host.outputs
        self._coverages: dict[str, Coverage] = {}
        self._marker = Marker(host.outputs.run_id, host.outputs.began, has_trained=False)
        self._findings: list[Finding] = []
        self._mailbox = Mailbox(host.rank, host.world_size, f"{host.outputs.run_id}/run")
        self._call = _Call(False, 0, state="unknown")
        self._training: _Call | None = None
        self._announced_in = ""
        self._pause, self.next_pulse = _FIRST_PULSE_SECONDS, 0.0

    def announce(self) -> None:
        """Mark this run as its directory's latest, so that a clean run hides older findings."""
        if self._host.rank or self._announced_in == self._outputs.log_dir:
            return
        self._announced_in = self._outputs.log_dir
        if self._host.first_phase != "train" and self._training is None:
            with suppress(Exception):  # a directory that cannot be read holds no training
                self._marker.follows = self._earlier_training()
        self._publish()

    @contextmanager
    def call(self, guarding: Guarding | None = None) -> Iterator[None]:
        """Span one call of the host. Each part may enter; the last to leave ends it."""
        call = self._call if self._call.users else self._begin()
        call.users += 1
        call.guarding = guarding or call.guarding
        try:
            yield
        except BaseException as error:
            self.note_error(error)
            raise
        finally:
            call.users -= 1
            if not call.users:
                with self._outputs.tolerating("could not conclude the run"):
                    self._end(call)

    def follow(self, monitor: "Monitor") -> None:
        """Count a check as in use."""
        check = monitor.reporter.check
        self.coverage(check.check).ignores = list(check.ignore)
        self._call.monitors.append(monitor)

    def pulse(self) -> None:
        """Now and then, show that the run is alive and take in what other ranks have found."""
        if (now := monotonic()) >= self.next_pulse:
            self.next_pulse = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PULSE_SECONDS)
            with self._outputs.tolerating("could not record how the run is doing"):
                self._read_mail()
                self._publish()

    def coverage(self, check: str) -> Coverage:
        return self._coverages.setdefault(check, Coverage())

    def alarms_of(self, check: str) -> int:
        """Return on rank zero how many warnings and errors all ranks have had from a check."""
        self._read_mail()
        return sum(each.check == check and each.severity != "note" for each in self._findings)

    def silencing(self, check: str) -> Silencing:
        guarding = self._call.guarding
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
        if self._call.state == "live":
            self._call.state = "stopped"

    def note_error(self, error: BaseException) -> None:
        """Record at once what ends the call: a spawned rank may get no further."""
        call = self._call
        is_wanted = isinstance(error, GuardError) or not isinstance(error, Exception)
        if call.error != (described := _described(error)):
            call.state, call.error = "stopped" if is_wanted else "died", described
            with self._outputs.tolerating("could not record how the run is doing"):
                self._publish()

    def _earlier_training(self) -> Marker | None:
        earlier = read_run(self._outputs.log_dir).marker
        if earlier is None:
            return None
        added = set(log_files(self._outputs.log_dir)).difference(earlier.logs or ())
        if earlier.logs is not None and len(added) > self._outputs.has_board:
            return None  # these weights may be those of a run without a Guard
        return earlier if earlier.has_trained else earlier.follows

    def _begin(self) -> _Call:
        marker, is_training = self._marker, self._host.first_phase == "train"
        call = self._call = _Call(is_training, len(self._findings))
        if is_training:
            # A call that fails before its checks begin says nothing new of them.
            call.judged = dict(self._training.judged) if self._training else {}
            self._training, marker.has_trained, marker.follows = call, True, None
        marker.machine, marker.pid, marker.logs = this_machine(), os.getpid(), None
        self._pause, self.next_pulse = _FIRST_PULSE_SECONDS, 0.0
        self._mailbox.open()
        self._publish()
        return call

    def _end(self, call: _Call) -> None:
        try:
            # After an exception the other ranks may be stuck, or gone.
            silent = 0 if call.error else self._mailbox.meet(_SECONDS_FOR_OTHER_RANKS)
            call.state = "finished" if call.state == "live" else call.state
            if self._host.rank:
                return
            self._read_mail()
            self._marker.silent_ranks = silent
            with suppress(Exception):  # as with any failure to write the marker
                self._marker.logs = self._host.log_files()
            self._publish()
        finally:
            call.monitors.clear()  # they hold the user's objects
            self._mailbox.close()
        has_news = len(self._findings) > call.findings_before or call.state != "finished"
        if call.guarding and (call.is_training or has_news):
            self._say_verdict()

    def _say_verdict(self) -> None:
        findings, log_dir = self._findings, self._outputs.log_dir
        if follows := self._marker.follows:
            with suppress(Exception):
                earlier = read_run(log_dir).findings
                findings = [*(f for f in earlier if f.run_id == follows.run_id), *findings]
        has_alarms = any(finding.severity != "note" for finding in findings)
        is_stored = has_alarms and not self._outputs.has_lost_findings
        stored_in = f"{log_dir}/{store.FINDINGS_FILE}" if is_stored else None
        line = judge(self._marker, findings).in_words(stored_in)
        terminal.say(line[0].lower() + line[1:])

    def _read_mail(self) -> None:
        for finding in self._mailbox.collect():
            self._tell(finding)

    def _tell(self, finding: Finding) -> None:
        self._findings.append(finding)
        self._host.show(finding)
        guarding = self._call.guarding
        if finding.severity != "note" and guarding and guarding.notify:
            with self._outputs.tolerating("could not call `notify`"):
                guarding.notify(finding)

    def _publish(self) -> None:
        if self._host.rank:
            return
        marker, call = self._marker, self._call
        call.global_step = self._host.global_step
        call.judged |= {each.reporter.check.check: each.has_judged for each in call.monitors}
        # An evaluation makes good neither a training that was too short, nor one that failed.
        training = self._training or call
        for check, coverage in self._coverages.items():
            coverage.has_judged = training.judged.get(check, False)
        shown = training if training.state in ("stopped", "died") else call
        marker.state, marker.error, marker.global_step = shown.state, shown.error, shown.global_step
        marker.heard, marker.checks = utc_now(), self._coverages
        self._outputs.mark(marker, is_own_folder=self._host.has_loggers)


def _described(error: BaseException) -> str:
    name, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, GuardError) or not text:  # the finding speaks for itself
        return name
    return f"{name}: {text[:_LONGEST_ERROR]}"
