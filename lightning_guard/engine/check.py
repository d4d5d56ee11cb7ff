"""The base of the three callbacks: findings, the `on_finding` policy and containment."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import wraps
from multiprocessing.context import get_spawning_popen
from typing import Any, ClassVar, TypeVar, cast

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.compat.patching import replaced
from lightning_guard.engine.ranks import OtherRankFailed, Ranks
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError, GuardWarning, disown, is_ours, warn
from lightning_guard.findings.finding import CheckName, Finding
from lightning_guard.findings.outputs import Run, position_of
from lightning_guard.findings.render import render_line
from lightning_guard.findings.store import NewerFormatError, from_record, to_line, to_record
from lightning_guard.hosts.trainer.namespaces import Callback
from lightning_guard.hosts.trainer.spawned_findings import Mailbox

STATE_VERSION = 1
MOST_FINDINGS_SAVED = 200
"""A checkpoint keeps the earliest and the latest, and alarms before notes."""
Hook = TypeVar("Hook", bound=Callable[..., None])

# Lightning gives every callback these methods of the module, and with them the whole model.
_LENT = ("log", "log_dict")


def contained(hook: Hook) -> Hook:
    """Keep a failure of ours inside a hook from ending the run: it switches the check off."""

    @wraps(hook)
    def contained_hook(self: "Check", trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._running:
            try:
                hook(self, trainer, *args, **kwargs)
            except HandlerRaised as carrier:
                raise disown(carrier.error) from None
            except (Exception, OtherRankFailed) as error:
                if not is_ours(error):
                    raise
                self._give_up(trainer, error)

    return cast(Hook, contained_hook)


def own_attributes(callback: Callback, *, but: Iterable[str]) -> dict[str, Any]:
    excluded = {*_LENT, *but}
    return {name: value for name, value in vars(callback).items() if name not in excluded}


class Check(Callback):
    """A callback that produces findings.

    Subclasses make their private attributes in `_reset`, install what they need in `_start`, mark
    their hooks `@contained`, and pass findings to `_report` and then `_react`.
    """

    check: ClassVar[CheckName]

    def __init__(self, *, on_finding: str, ignore: Iterable[str]) -> None:
        self.on_finding = on_finding
        self.ignore = tuple(ignore)
        self._reset()

    def __getstate__(self) -> dict[str, Any]:
        """Keep the options and what a checkpoint would, as builtins, and leave the run behind."""
        blank = object.__new__(type(self))
        blank._reset()
        state = self.state_dict() | {"findings": list(map(to_record, self.findings))}
        is_for_child = get_spawning_popen() is not None
        address = self._mailbox.address if is_for_child else None
        return {"options": own_attributes(self, but=vars(blank)), "state": state, "mail": address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["options"])
        self._reset()
        self._mailbox = Mailbox(state["mail"])
        self.load_state_dict(state["state"])

    def _reset(self) -> None:
        self._findings: list[Finding] = []
        self._mailbox = Mailbox()
        self._ranks = Ranks()
        self._cleanup: ExitStack | None = None
        self._running = False

    @property
    def findings(self) -> list[Finding]:
        """Everything found so far, oldest first, by any rank that reported to this process."""
        self._remember(self._mailbox.collect())
        return list(self._findings)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()
        self._ranks = Run.join(trainer).new_ranks(self.check)
        self._cleanup, self._running = ExitStack(), True
        self._begin(trainer, pl_module, self._cleanup)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._finish()

    def state_dict(self) -> dict[str, Any]:
        """Return builtins only, so that a checkpoint loads where this package is missing."""
        return {"version": STATE_VERSION, "findings": list(map(to_record, self._worth_saving()))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            what = f"The checkpoint's {type(self).__name__} state"
            raise NewerFormatError(what, state_dict["version"], STATE_VERSION)
        self._remember(map(from_record, state_dict["findings"]))

    @contained
    def _begin(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        cleanup.enter_context(Run.of(trainer).scalars.opened())
        self._start(trainer, pl_module, cleanup)

    def _start(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        """Prepare for one `fit`, `validate`, `test` or `predict`; `cleanup` runs when it ends."""

    def _finish(self) -> None:
        cleanup, self._cleanup, self._running = self._cleanup, None, False
        try:
            if cleanup is not None:
                cleanup.close()
        except Exception as error:
            if not is_ours(error):
                raise
            warn(f"{type(self).__name__} failed to end: {type(error).__name__}: {error}")

    def _report(
        self, trainer: Trainer, finding: Finding, *, shared: bool = False
    ) -> Finding | None:
        """Keep, store and print a finding. Return it with its run id, or `None` if it is ignored.

        Args:
            shared: Every rank makes this call with the same finding, and rank zero writes it.
        """
        if finding.cause in self.ignore:
            return None
        run = Run.of(trainer)
        finding = replace(finding, run_id=run.id)
        self._findings.append(finding)
        if trainer.is_global_zero or not shared:
            run.store(finding)
            terminal.show(finding)
            with suppress(OSError):
                self._mailbox.post(finding)
        return finding

    def _react(self, trainer: Trainer, finding: Finding | None, policy: str | None = None) -> None:
        """Raise, stop or warn. With several ranks, all must call this for `raise` and `stop`."""
        if finding is None or finding.severity == "note":
            return
        policy = policy or self.on_finding
        if policy == "raise":
            raise GuardError(finding)
        if policy == "stop":
            trainer.should_stop = True
            if self._cleanup is not None:  # these would overrule `should_stop`
                self._cleanup.enter_context(replaced(trainer.fit_loop, "min_epochs", 0))
                self._cleanup.enter_context(
                    replaced(trainer.fit_loop.epoch_loop, "min_steps", None)
                )
        if trainer.is_global_zero:
            with suppress(OSError, ValueError):  # stderr is closed
                warnings.warn(render_line(finding), GuardWarning, stacklevel=2)

    def _give_up(self, trainer: Trainer, error: BaseException) -> None:
        """Switch the check off, here and on the other ranks. The one that failed reports it."""
        is_own = not isinstance(error, OtherRankFailed)
        reason = f"{type(error).__name__}: {error}" if is_own else str(error)
        self._running = False
        self._ranks.fail(reason)
        note = Finding(
            check=self.check,
            severity="note",
            cause="not_checked",
            summary=f"{type(self).__name__} failed and is off: {reason}",
            hint="Training goes on without this check; please report this as a bug.",
            run_id=Run.of(trainer).id,
            **position_of(trainer),
        )
        self._findings.append(note)
        if is_own:
            Run.of(trainer).store(note)
            with suppress(OSError):
                self._mailbox.post(note)
            warn(f"{note.summary}. {note.hint}")
        self._leave(error)

    def _leave(self, error: BaseException) -> None:
        """Take down what `_start` has set up, after a failure."""
        self._finish()

    def _remember(self, findings: Iterable[Finding]) -> None:
        if new := list(findings):
            distinct = {to_line(finding): finding for finding in (*new, *self._findings)}
            self._findings = sorted(distinct.values(), key=lambda finding: finding.time)

    def _worth_saving(self) -> list[Finding]:
        findings, last = self._findings, len(self._findings) - 1
        places = sorted(
            range(len(findings)), key=lambda n: (findings[n].severity == "note", min(n, last - n))
        )
        return [findings[n] for n in sorted(places[:MOST_FINDINGS_SAVED])]
