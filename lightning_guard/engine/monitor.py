"""A check during one run of a host: the events that it gets, and how it reports."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import OtherRankFailed
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.step import Step
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError, disown, is_ours, warn, warn_of
from lightning_guard.findings.finding import Finding, Phase
from lightning_guard.findings.render import silencer

if TYPE_CHECKING:
    from lightning_guard.engine.check import Check
    from lightning_guard.engine.dispatcher import Dispatcher

Handler = TypeVar("Handler", bound=Callable[..., None])


class DropUpdate(BaseException):
    """Raised from a handler of the gradients, so that the optimizer changes nothing."""


class Reporter:
    """Where a check's findings and failures go during one run.

    Attributes:
        cleanup: Is closed when the run ends or the check is switched off.
        fallback: Says what the check still does after a failure. Without one it is taken down.
    """

    def __init__(self, check: "Check", host: Host, dispatcher: "Dispatcher") -> None:
        self.check, self.host, self.dispatcher = check, host, dispatcher
        self.ranks = host.new_ranks(check.check)
        self.cleanup = ExitStack()
        self.is_running = True
        self.fallback: str | None = None

    def start(self) -> "Monitor":
        """Return the check's monitor, which from now on counts towards the run's verdict."""
        self.host.run.follow(monitor := self.check._monitor(self))
        return monitor

    def safely(self, work: Callable[..., None], *args: Any) -> None:
        """Keep a failure of ours from ending the run: it switches the check off, on every rank."""
        if self.is_running:
            try:
                work(*args)
            except HandlerRaised as carrier:
                raise disown(carrier.error) from None
            except (Exception, OtherRankFailed) as error:
                if not is_ours(error):
                    raise
                self._give_up(error)

    def report(self, finding: Finding, *, shared: bool = True) -> Finding | None:
        """Keep, store and print a finding. Return it with its run's id, unless it is ignored.

        Args:
            shared: Every rank makes this call with the same finding, and rank zero writes it.
        """
        if self.ignores(finding.cause):
            return None
        if finding.severity != "note":
            name, causes = self.check.check, [*self.check.ignore, finding.cause]
            silence = silencer(name, causes, self.host.run.silencing(name))
            finding = replace(finding, evidence=finding.evidence | {"silence": silence})
        is_writer = self.host.rank == 0 or not shared
        finding = self._keep(finding, is_writer)
        if is_writer:
            terminal.show(finding)
            self.host.run.add(finding)
        return finding

    def ignores(self, cause: str) -> bool:
        """Say whether a cause that has occurred is to be ignored. The verdict will say so."""
        if is_ignored := self.check.ignores(cause):
            _add_once(self.host.run.coverage(self.check.check).ignored, cause)
        return is_ignored

    def note_repeat(self, cause: str) -> None:
        """A fault has occurred that is not reported again, because an earlier run has."""
        _add_once(self.host.run.coverage(self.check.check).repeated, cause)

    def react(self, finding: Finding | None, action: str | None = None) -> None:
        """Raise, stop or warn. With several ranks, all must call this for `raise` and `stop`."""
        if finding is None or finding.severity == "note":
            return
        action = action or self.check.on_finding
        if action == "raise":
            raise GuardError(finding)
        if action == "stop":
            self.host.run.note_stop()
            self.cleanup.enter_context(self.host.stopping())
        if self.host.rank == 0:
            warn_of(finding)

    def close(self, error: BaseException | None = None) -> None:
        """Take down what the check has set up. `error` is what ends the run, if anything."""
        self.is_running = False
        with self.host.outputs.tolerating(f"could not take down {type(self.check).__name__}"):
            self.cleanup.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _keep(self, finding: Finding, is_writer: bool) -> Finding:
        finding = replace(finding, run_id=self.host.outputs.run_id)
        self.check._add(finding, is_writer)
        if is_writer:
            self.host.outputs.store(finding)
        return finding

    def _give_up(self, error: BaseException) -> None:
        is_own = not isinstance(error, OtherRankFailed)
        reason = f"{type(error).__name__}: {error}" if is_own else str(error)
        self.is_running = False
        self.ranks.fail(reason)
        note = Finding(
            check=self.check.check,
            severity="note",
            cause="not_checked",
            summary=f"{type(self.check).__name__} failed and {self.fallback or 'is off'}: {reason}",
            hint="Training goes on; please report this as a bug.",
            **self.host.position(),
        )
        note = self._keep(note, is_own)
        if is_own:
            self.host.run.add(note)
            warn(f"{note.summary}. {note.hint}")
        if not self.fallback:
            self.close()


def _add_once(causes: list[str], cause: str) -> None:
    if cause not in causes:
        causes.append(cause)


def contained(handler: Handler) -> Handler:
    """Run a monitor's method through `Reporter.safely`."""

    @wraps(handler)
    def contained_handler(self: "Monitor", *args: Any) -> None:
        self.reporter.safely(handler, self, *args)

    return cast(Handler, contained_handler)


class Monitor:
    """The events of a run, in about the order in which they come.

    A monitor gets only those that its class defines. Mark a handler `@contained` unless it cannot
    fail. One that samples calls `pause` between its samples.

    Attributes:
        drops_updates: It may raise `DropUpdate`.
    """

    drops_updates = False

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.host, self.ranks = reporter, reporter.host, reporter.ranks

    @property
    def has_judged(self) -> bool:
        """Whether it has seen enough of the run to have caught a fault."""
        return False

    def handles(self, event: str) -> bool:
        return getattr(type(self), event) is not getattr(Monitor, event)

    def pause(self, batches: float, seconds: float = math.inf, stand_in: object = None) -> None:
        """Do without the `BATCH_EVENTS` of the next batches, or until any other event comes."""
        self.reporter.dispatcher.pause(self, batches, seconds, stand_in)

    def resumed(self, batches: int, updates: int) -> None:
        """A pause is over, in which so many batches have ended and updates have been made."""

    def loader_opened(self, loader: Any) -> None: ...

    def phase_changed(self, phase: Phase) -> None:
        """Training pauses for validation, or goes on. The phase's loaders have not started yet."""

    def training_started(self) -> None: ...

    def epoch_started(self) -> None: ...

    def batch_moving(self, batch: Any) -> None:
        """A batch is about to leave the CPU."""

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        """With several ranks, the batch is `None` on one that has none and runs no step."""

    def step_started(self, step: Step, batch: Any) -> None:
        """A step of any phase is next. LBFGS runs several for one batch."""

    def step_raised(self, step: Step, error: BaseException) -> None: ...

    def step_ended(self, step: Step, output: Any) -> None: ...

    def before_backward(self, loss: Tensor) -> None:
        """Inside a step that runs backward itself, the loss is not scaled yet."""

    def after_backward(self) -> None:
        """No code of the user's has seen the gradients yet."""

    def gradients_exposed(self) -> None:
        """Code is next that may fail on a bad gradient, or hide it. This takes a `DropUpdate`."""

    def gradients_ready(self, optimizer: Optimizer) -> None:
        """An update is next, but the user's hooks may still edit its gradients."""

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        """Only clipping is still to come. Unless the gradients are final, it is the user's own."""

    def gradients_final(self, optimizer: Optimizer) -> None:
        """The user's own clipping has run."""

    def batch_ended(self, batch: Any) -> None: ...

    def evaluation_started(self) -> None: ...

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None: ...

    def value_logged(self, name: str, value: Any) -> None:
        """An evaluation step has logged a value."""

    def evaluation_batch_ended(self, batch: Any, loader_idx: int) -> None: ...

    def evaluation_ended(self) -> None: ...

    def epoch_ended(self) -> None: ...

    def training_ended(self) -> None: ...

    def run_ended(self, error: BaseException | None) -> None:
        """With an error, this may come twice."""


_NAMES = list(vars(Monitor))
EVENTS = _NAMES[_NAMES.index("loader_opened") : _NAMES.index("run_ended") + 1]
BATCH_EVENTS = frozenset(_NAMES[_NAMES.index("batch_moving") : _NAMES.index("batch_ended") + 1])
