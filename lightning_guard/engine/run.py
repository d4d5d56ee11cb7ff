"""A run from its start to its end: its status, who is told of its findings, and its verdict."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple, Protocol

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
_SECONDS_FOR_OTHER_RANKS = 20.0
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
    """What a `Guard` adds to its checks. A lone check has none, and prints no closing line."""

    checks: Sequence[str]
    silencing: Silencing = "code"
    notify: Callable[[Finding], object] | None = None
    ignore: Sequence[str] = ()


class Standing(NamedTuple):
    """How far a check has come. `Coverage` describes the fields."""

    has_judged: bool = False
    remark: str = ""
    cannot_judge: bool = False


@dataclass
class _HostCall:
    """One call of a host, such as a `fit`.

    Attributes:
        first_failure: With several ranks, the first exception on any of them, and its rank.
        findings_before: How many the run had when it began.
        questions: For each check, a function that says whether it has seen enough to pass.
        judged: Their last answers.
        tell_ending: Takes whether the call is over, and words its `RunStatus.ending`.
        users: How many parts have entered it and not left.
    """

    is_training: bool
    findings_before: int
    guarding: Guarding | None = None
    state: State = "live"
    error: str | None = None
    first_failure: str | None = None
    global_step: int = 0
    questions: dict[str, Callable[[], Standing]] = field(default_factory=dict)
    judged: dict[str, Standing] = field(default_factory=dict)
    tell_ending: Callable[[bool], str] | None = None
    ending: str = ""
    users: int = 0


class Run:
    """Spans all the calls of one host, such as a `fit` and then a `test`. Rank zero keeps it.

    A host calls `announce` once it knows its log directory, stays in `call` while its checks are
    at work, and calls `pulse` once the clock has passed `next_pulse`.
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
        self._announced_in = ""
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

    def follow(self, check: str, ignores: Iterable[str], standing: Callable[[], Standing]) -> None:
        """Count a check as in use. It is asked now and then whether it has seen enough."""
        self.coverage(check).ignores = list(ignores)
        self._call.questions[check] = standing

    def follow_ending(self, tell: Callable[[bool], str]) -> None:
        self._call.tell_ending = tell

    @property
    def has_ending(self) -> bool:
        """Whether the verdict says how the loss has ended, so that no remark has to."""
        return bool(self._call.ending)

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

    def silencer(self, check: str, ignored: Sequence[str], cause: str) -> str:
        """Return what the user would type to ignore a cause, besides those that are ignored."""
        guarding, silencing = self._call.guarding, self.silencing(check)
        earlier = guarding.ignore if guarding and silencing != "callback" else ignored
        return silencer(check, [*earlier, cause], silencing)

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
            described = self._first_failure(error) or described
        if call.error != described:
            call.state, call.error = "stopped" if is_wanted else "died", described
            with self._outputs.tolerating("could not record how the run is doing"):
                self._publish()

    @contextmanager
    def failing(self, error: BaseException) -> Iterator[bool]:
        """Record an exception, and yield whether no other rank has raised one before it.

        A later rank waits until the first has left this context, or the launcher would kill it.
        """
        self.note_error(error)
        first = (self._call.first_failure or "").rpartition(" ")[2]
        if self._host.world_size == 1 or first == str(self._host.rank):
            try:
                yield True
            finally:
                self.mailbox.put(f"explained/{self._calls}", True)
        else:
            if first:
                self.mailbox.wait_for(
                    f"explained/{self._calls}", int(first), _SECONDS_FOR_OTHER_RANKS
                )
            yield False

    def _first_failure(self, error: BaseException) -> str | None:
        call, own = self._call, f"{_described(error).rstrip('.')} on rank {self._host.rank}"
        call.first_failure = call.first_failure or self.mailbox.first(f"failure/{self._calls}", own)
        return call.first_failure

    def _earlier_training(self) -> RunStatus | None:
        earlier = read_run(self._outputs.log_dir).status
        if earlier is None:
            return None
        added = set(log_files(self._outputs.log_dir)).difference(earlier.logs or ())
        if earlier.logs is not None and len(added) > self._outputs.has_board:
            return None  # these weights may be those of a run without a Guard
        return earlier if earlier.has_trained else earlier.follows

    def _begin(self) -> _HostCall:
        status, is_training = self._status, self._host.first_phase == "train"
        call = self._call = _HostCall(is_training, len(self._findings))
        self._calls += 1
        if is_training:
            # A call that fails before its checks begin says nothing new of them.
            call.judged = dict(self._training.judged) if self._training else {}
            self._training, status.has_trained, status.follows = call, True, None
        status.machine, status.pid, status.logs = this_machine(), os.getpid(), None
        self._pause, self.next_pulse = _FIRST_PULSE_SECONDS, 0.0
        self.mailbox.open()
        self._publish()
        return call

    def _end(self, call: _HostCall) -> None:
        try:
            # After an exception the other ranks may be stuck, or gone.
            silent = 0 if call.error else self.mailbox.meet(_SECONDS_FOR_OTHER_RANKS)
            call.state = "finished" if call.state == "live" else call.state
            if self._host.rank:
                return
            self._read_mail()
            self._status.silent_ranks = silent
            self._notify_of_death(call)
            with suppress(Exception):  # as with any failure to write the status
                self._status.logs = self._host.log_files()
            self._publish()
        finally:
            call.questions, call.tell_ending = {}, None  # they hold the user's objects
            self.mailbox.close()
        has_news = len(self._findings) > call.findings_before or call.state != "finished"
        if call.guarding and (call.is_training or has_news):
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
        guarding = self._call.guarding
        if finding.severity != "note" and guarding and guarding.notify:
            with self._outputs.tolerating("could not call `notify`"):
                guarding.notify(finding)

    def _notify_of_death(self, call: _HostCall) -> None:
        """Do so unless a finding has told of it. Nothing is stored, since the verdict has it."""
        is_told = any(each.severity == "error" for each in self._findings[call.findings_before :])
        if call.state == "died" and not is_told and call.guarding and call.guarding.notify:
            finding = Finding(
                check="anomaly",
                severity="error",
                cause="exception",
                summary=f"The run died of {(call.error or '').rstrip('.')}.",
                evidence={"exception": call.error, "differs": []},
                global_step=self._host.global_step,
                run_id=self._outputs.run_id,
            )
            with self._outputs.tolerating("could not call `notify`"):
                call.guarding.notify(finding)

    def _publish(self) -> None:
        if self._host.rank:
            return
        status, call = self._status, self._call
        call.global_step = self._host.global_step
        if call.tell_ending:
            call.ending = call.tell_ending(call.state != "live")
        call.judged |= {check: standing() for check, standing in call.questions.items()}
        # An evaluation makes good neither a training that was too short, nor one that failed.
        training = self._training or call
        for check, coverage in self._coverages.items():
            standing = training.judged.get(check, Standing())
            coverage.has_judged, coverage.remark, coverage.cannot_judge = standing
        shown = training if training.state in ("stopped", "died") else call
        status.state, status.error, status.global_step = shown.state, shown.error, shown.global_step
        status.heard, status.checks, status.ending = utc_now(), self._coverages, training.ending
        self._outputs.store_status(status, is_own_folder=self._host.has_loggers)


def _described(error: BaseException) -> str:
    name, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if isinstance(error, GuardError) or not text:  # the finding speaks for itself
        return name
    return f"{name}: {text[:_LONGEST_ERROR]}"
