"""The base of the three callbacks: findings, the `on_finding` policy and containment."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import wraps
from typing import Any, ClassVar, TypeVar, cast

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.findings import terminal
from lightning_guard.findings.errors import (
    DegradedWarning,
    GuardError,
    GuardWarning,
    is_a_workers_death,
)
from lightning_guard.findings.finding import CheckName, Finding
from lightning_guard.findings.mailbox import Mailbox
from lightning_guard.findings.report import render_line
from lightning_guard.findings.run import Run, position_of
from lightning_guard.findings.store import NewerFormatError, from_record, to_record
from lightning_guard.runtime.namespaces import Callback
from lightning_guard.runtime.overrides import replaced

STATE_VERSION = 1
Hook = TypeVar("Hook", bound=Callable[..., None])


def contained(hook: Hook) -> Hook:
    """Keep a failure of ours inside a hook from ending the run: it switches the check off."""

    @wraps(hook)
    def contained_hook(self: "Check", trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if self._running:
            try:
                hook(self, trainer, *args, **kwargs)
            except (GuardError, Warning):
                raise
            except Exception as error:
                self._give_up(trainer, error)

    return cast(Hook, contained_hook)


class Check(Callback):
    """A callback that produces findings.

    Subclasses install what they need in `_start`, mark their hooks `@contained`, and pass
    findings to `_report` and then `_react`.
    """

    check: ClassVar[CheckName]

    def __init__(self, *, on_finding: str, ignore: Iterable[str]) -> None:
        self.on_finding = on_finding
        self.ignore = tuple(ignore)
        self._findings: list[Finding] = []
        self._mailbox = Mailbox()
        self._cleanup: ExitStack | None = None
        self._running = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave the run behind: a spawned worker may get the whole Trainer with its dataset."""
        return vars(self) | {"_cleanup": None, "_running": False}

    @property
    def findings(self) -> list[Finding]:
        """Everything found so far, oldest first, by any rank that reported to this process."""
        self._remember(self._mailbox.collect())
        return list(self._findings)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()
        Run.join(trainer)
        self._cleanup, self._running = ExitStack(), True
        try:
            self._start(trainer, pl_module, self._cleanup)
        except Warning:
            raise
        except Exception as error:
            self._give_up(trainer, error)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._finish()

    def state_dict(self) -> dict[str, Any]:
        """Return builtins only, so that a checkpoint loads where this package is missing."""
        return {"version": STATE_VERSION, "findings": list(map(to_record, self._findings))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            what = f"The checkpoint's {type(self).__name__} state"
            raise NewerFormatError(what, state_dict["version"], STATE_VERSION)
        self._remember(map(from_record, state_dict["findings"]))

    def _start(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        """Prepare for one `fit`, `validate`, `test` or `predict`; `cleanup` runs when it ends."""

    def _finish(self) -> None:
        cleanup, self._cleanup, self._running = self._cleanup, None, False
        if cleanup is not None:
            cleanup.close()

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
            warnings.warn(render_line(finding), GuardWarning, stacklevel=2)

    def _give_up(self, trainer: Trainer, error: Exception) -> None:
        if is_a_workers_death(error):
            raise error
        self._finish()
        summary = f"{type(self).__name__} failed and is off: {type(error).__name__}: {error}"
        note = Finding(
            check=self.check,
            severity="note",
            cause="not_checked",
            summary=summary,
            hint="Training goes on without this check; please report this as a bug.",
            **position_of(trainer),
        )
        self._findings.append(note := replace(note, run_id=Run.of(trainer).id))
        Run.of(trainer).store(note)
        warnings.warn(f"{summary}. {note.hint}", DegradedWarning, stacklevel=3)

    def _remember(self, findings: Iterable[Finding]) -> None:
        new = [finding for finding in findings if finding not in self._findings]
        self._findings = sorted(self._findings + new, key=lambda finding: finding.time)
