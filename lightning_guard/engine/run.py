"""A run from its start to its end: its status, who is told of its findings, and its verdict."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

from lightning_guard.engine.check import Check
from lightning_guard.engine.events import Listener
from lightning_guard.engine.first_failure import FirstFailure
from lightning_guard.engine.mailbox import Mailbox
from lightning_guard.findings import store, terminal
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.fields import Phase, utc_now
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Outputs
from lightning_guard.findings.render import Silencing, silencer
from lightning_guard.findings.run_status import Coverage, RunStatus, State, this_machine
from lightning_guard.findings.run_verdict import judge
from lightning_guard.findings.stored_run import log_files, read_run

_FIRST_PULSE_SECONDS, _LONGEST_PULSE_SECONDS = 5.0, 120.0
_LONGEST_ERROR = 300


class _RunHost(Protocol):
    """What a run needs to know of its `Host`."""

    outputs: Outputs
    rank: int
    world_size: int
    first_phase: Phase
    global_step: int
    has_loggers: bool

    def log_files(self) -> list[str]: ...

    def show(self, finding: Finding) -> None: ...


class Guarding(NamedTuple):
    """A `Guard`'s checks, and what it adds to them. A lone check prints no closing line."""

    checks: Sequence[Check]
    silencing: Silencing
    notify: Callable[[Finding], object] | None
    ignore: Sequence[str]


@dataclass
class _HostCall:
    """One call of a host, such as a `fit`.

    Attributes:
        findings_before: How many the run had when it began.
        monitors: Those of each check, which say whether it has seen enough to pass.
        tell_ending: Takes whether the call is over, and returns its `RunStatus.ending`.
    """

    is_training: bool
    findings_before: int
    state: State = "live"
    error: str | None = None
    monitors: dict[str, Sequence[Listener]] = field(default_factory=dict)
    tell_ending: Callable[[bool], str] | None = None


class Run:
    """Spans all the calls of one host, such as a `fit` and then a `test`. Rank zero stores it.

    A host calls `announce` once it knows its log directory, stays in `call` while its checks are
    at work, and calls `pulse` once the clock has passed `next_pulse`.

    Attributes:
        guarding: A `Guard` sets this during each call.
    """

    def __init__(self, host: _RunHost) -> None:
        self._host, self._outputs = host, host.outputs
        self._coverages: dict[str, Coverage] = {}
        self._status = RunStatus(host.outputs.run_id, host.outputs.began, has_trained=False)
        self._findings: list[Finding] = []
        self.mailbox = Mailbox(host.rank, host.world_size, f"{host.outputs.run_id}/run")
        self._call = _HostCall(False, 0, state="unknown")
        self._training: _HostCall | None = None
        self._calls = 0
        self._first_failure = FirstFailure(self.mailbox, host.rank, self._calls)
        self._announced_in = ""
        self.guarding: Guarding | None = None
        self._pause, self.next_pulse = _FIRST_PULSE_SECONDS, 0.0

    def announce(self) -> None:
        """Mark this run as its directory's latest, so that a clean run hides older findings."""
        if self._host.rank or self._announced_in == self._outputs.log_dir:
            return
        self._announced_in = self._outputs.log_dir
        if self._host.first_phase != "train" and self._training is None:
            with suppress(Exception):  # a directory that cannot be read holds no training
                self._status.follows = self._earlier_training()
        self._publish()

    @contextmanager
    def call(self, guarding: Guarding | None = None) -> Iterator[None]:
        """Span one call of the host."""
        self.guarding = guarding
        self._begin()
        try:
            yield
        except BaseException as error:
            self.note_error(error)
            raise
        finally:
            with self._outputs.tolerating("could not conclude the run"):
                self._end()
            self.guarding = None

    def follow(self, check: Check, monitors: Sequence[Listener]) -> None:
        """Count a check as in use. Now and then we ask its monitors how far they have come."""
        self.coverage(check.check).ignores = list(check.ignore)
        self._call.monitors[check.check] = monitors

    def follow_ending(self, tell: Callable[[bool], str]) -> None:
        self._call.tell_ending = tell

    @property
    def has_ending(self) -> bool:
        """Whether the verdict says how the loss has ended, so that no remark has to."""
        return bool(self._status.ending)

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

    def is_in_guard(self, check: Check) -> bool:
        return self.guarding is not None and check in self.guarding.checks

    def silencer(self, check: Check, cause: str) -> str:
        """Return what the user would type to ignore a cause, besides those that are ignored."""
        if self.guarding and self.is_in_guard(check):
            return silencer(check.check, [*self.guarding.ignore, cause], self.guarding.silencing)
        return silencer(check.check, [*check.ignore, cause], "callback")

    def add(self, finding: Finding) -> None:
        """Take a finding that this rank has stored."""
        if self._host.rank:
            self.mailbox.post(finding)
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
        described = _described(error)
        if not is_wanted and self._host.world_size > 1:
            described = self._first_failure.agree(described) or described
        if call.error != described:
            call.state, call.error = "stopped" if is_wanted else "died", described
            with self._outputs.tolerating("could not record how the run is doing"):
                self._publish()

    def failing(self, error: BaseException) -> AbstractContextManager[bool]:
        """Record an exception. The context says whether no other rank has raised one before it."""
        self.note_error(error)
        return self._first_failure.explaining() if self._host.world_size > 1 else nullcontext(True)

    def _earlier_training(self) -> RunStatus | None:
        earlier = read_run(self._outputs.log_dir).status
        if earlier is None:
            return None
        added = set(log_files(self._outputs.log_dir)).difference(earlier.logs or ())
        if earlier.logs is not None and len(added) > self._outputs.has_board:
            return None  # these weights may be those of a run without a Guard
        return earlier if earlier.has_trained else earlier.follows

    def _begin(self) -> None:
        status, is_training = self._status, self._host.first_phase == "train"
        self._call = _HostCall(is_training, len(self._findings))
        self._calls += 1
        self._first_failure = FirstFailure(self.mailbox, self._host.rank, self._calls)
        if self._training is None:  # what an earlier evaluation has seen does not count
            for coverage in self._coverages.values():
                _assess(coverage, ())
        if is_training:
            self._training = self._call
            status.has_trained, status.follows, status.ending = True, None, ""
        status.machine, status.pid, status.logs = this_machine(), os.getpid(), None
        self._pause, self.next_pulse = _FIRST_PULSE_SECONDS, 0.0
        self.mailbox.open()
        self._publish()

    def _end(self) -> None:
        call, end, silent = self._call, f"end/{self._calls}", 0
        call.state = "finished" if call.state == "live" else call.state
        try:
            if self._host.rank:
                if not call.error:
                    self.mailbox.arrive(end)
                return
            if not call.error:  # after an exception the other ranks may be stuck, or gone
                silent = self.mailbox.wait_for(end, self._host.world_size - 1)
            self._read_mail()
            self._status.silent_ranks = silent
            self._notify_of_death(call)
            with suppress(Exception):  # as with any failure to write the status
                self._status.logs = self._host.log_files()
            self._publish()
        finally:
            call.monitors, call.tell_ending = {}, None  # they hold the user's objects
            self.mailbox.close()
        has_news = len(self._findings) > call.findings_before or call.state != "finished"
        if self.guarding and (call.is_training or has_news):
            self._say_verdict()

    def _say_verdict(self) -> None:
        findings, log_dir = self._findings, self._outputs.log_dir
        if follows := self._status.follows:
            with suppress(Exception):
                earlier = read_run(log_dir).findings
                findings = [*(f for f in earlier if f.run_id == follows.run_id), *findings]
        has_alarms = any(finding.severity != "note" for finding in findings)
        is_stored = has_alarms and not self._outputs.has_lost_findings
        stored_in = f"{log_dir}/{store.FINDINGS_FILE}" if is_stored else None
        line = judge(self._status, findings).in_words(stored_in)
        terminal.say(line[0].lower() + line[1:])

    def _read_mail(self) -> None:
        for finding in self.mailbox.collect():
            self._tell(finding)

    def _tell(self, finding: Finding) -> None:
        self._findings.append(finding)
        self._host.show(finding)
        if finding.severity != "note":
            self._notify(finding)

    def _notify(self, finding: Finding) -> None:
        if self.guarding and self.guarding.notify:
            with self._outputs.tolerating("could not call `notify`"):
                self.guarding.notify(finding)

    def _notify_of_death(self, call: _HostCall) -> None:
        """Call `notify`, unless a finding has told of the exception.

        Nothing is stored, since the verdict names it.
        """
        is_told = any(each.severity == "error" for each in self._findings[call.findings_before :])
        if call.state == "died" and not is_told:
            finding = Finding(
                check="anomaly",
                severity="error",
                cause="exception",
                summary=f"The run died of {(call.error or '').rstrip('.')}.",
                evidence={"exception": call.error, "differs": []},
                global_step=self._host.global_step,
                run_id=self._outputs.run_id,
            )
            self._notify(finding)

    def _publish(self) -> None:
        if self._host.rank:
            return
        status, call = self._status, self._call
        # A later evaluation must not hide that the training was too short, or that it failed.
        training = self._training or call
        if call is training:
            if call.tell_ending:
                status.ending = call.tell_ending(call.state != "live")
            for check, monitors in call.monitors.items():
                _assess(self.coverage(check), monitors)
        if call is training or training.state not in ("stopped", "died"):
            status.state, status.error = call.state, call.error
            status.global_step = self._host.global_step
        status.heard, status.checks = utc_now(), self._coverages
        self._outputs.store_status(status, is_own_folder=self._host.has_loggers)


def _assess(coverage: Coverage, monitors: Sequence[Listener]) -> None:
    coverage.remark = " ".join(remark for each in monitors if (remark := each.remark))
    coverage.has_judged = bool(monitors) and all(each.has_judged for each in monitors)
    coverage.cannot_judge = any(each.cannot_judge for each in monitors)


def _described(error: BaseException) -> str:
    name, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, GuardError) or not text:  # the finding speaks for itself
        return name
    return f"{name}: {text[:_LONGEST_ERROR]}"
