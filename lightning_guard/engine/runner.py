"""Run one check during one call of a host, from its monitors' events to its findings."""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_guard.engine.check import Check
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.dispatcher import Dispatcher
from lightning_guard.engine.events import EVENTS, Listener
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import OtherRankFailed
from lightning_guard.engine.rule import rules_in
from lightning_guard.engine.schedule import is_sampled
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError, disown, is_ours, warn, warn_of
from lightning_guard.findings.finding import Finding


class Reported(NamedTuple):
    """What has been said of one problem. It has no finding if its cause is ignored."""

    finding: Finding | None
    parameters: set[str]


class Runner:
    """Applies a check's rules, and does all that is the same for every rule.

    It keeps our own failures from ending the run, makes the ranks agree, leaves out repeats and
    ignored causes, withdraws what no longer holds, and reacts as `on_finding` says. The
    monitors get events from when it is made until `close`.

    Attributes:
        cleanup: Is closed when the call ends or the check is switched off.
        fallback: Says what the check still does after a failure. Without one it is switched off.
        reported: The problems that have been reported and not withdrawn, by their keys.
    """

    def __init__(self, check: Check, host: Host, dispatcher: Dispatcher) -> None:
        self.check, self.host, self.dispatcher = check, host, dispatcher
        self.ranks = host.new_ranks(check.check)
        self.cleanup = ExitStack()
        self.is_running = True
        self.fallback: str | None = None
        self.reported: dict[Hashable, Reported] = {}
        self._rules = rules_in(check.rules) if check.rules else ()
        self._monitors: list[Listener] = []
        self._unpublished: list[Diagnosis] = []
        self.safely(self._start)

    def add(self, monitor: Listener) -> None:
        """Send events to a monitor until it is removed."""
        handlers = {event: getattr(monitor, event) for event in EVENTS if monitor.handles(event)}
        if not monitor.handles_failures:
            handlers = {event: partial(self.safely, each) for event, each in handlers.items()}
        self._monitors.append(monitor)
        self.dispatcher.add(monitor, handlers)

    def has(self, monitor: Listener | None) -> bool:
        return monitor in self._monitors

    def remove(self, monitor: Listener) -> None:
        if self.has(monitor):
            self._monitors.remove(monitor)
            self.dispatcher.remove(monitor)
            monitor.close()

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

    def observe(self, observation: object) -> None:
        """Apply the rules for an observation. This may raise, so call it between two steps.

        One process reports at once. Several ranks report when they next agree.
        """
        rules = (rule for rule in self._rules if isinstance(observation, rule.on))
        found = (diagnosis for rule in rules for diagnosis in rule(observation))
        self._unpublished += map(self._dated, filter(self.is_new, found))
        if self._unpublished and self.ranks.world_size == 1:
            self.publish()

    def publish(self, *, is_alone: bool = False) -> None:
        """Report what the rules have found on any rank. All must call this, unless `is_alone`."""
        found, self._unpublished = self._unpublished, []
        if not is_alone:
            found = self.ranks.reduce(found, _without_repeats)
        for finding in [self.report(each) for each in found if self.is_new(each)]:
            self.react(finding)

    def is_new(self, diagnosis: Diagnosis) -> bool:
        """Say whether a diagnosis adds anything to what has been reported."""
        known = self.reported.get(diagnosis.key)
        if diagnosis.cause == "resolved":
            return known is not None
        return known is None or not known.parameters >= diagnosis.parameter_names

    def has_reported(self, cause: str) -> bool:
        return any(each.finding and each.finding.cause == cause for each in self.reported.values())

    def report(self, diagnosis: Diagnosis, *, shared: bool = True) -> Finding | None:
        """Keep, store and print a diagnosis. Return its finding, unless the cause is ignored.

        Args:
            shared: Every rank makes this call with the same diagnosis, and rank zero writes it.
        """
        key, known = diagnosis.key, self.reported.pop(diagnosis.key, Reported(None, set()))
        if diagnosis.cause == "resolved":
            return known.finding and self._write(_withdrawing(known.finding, diagnosis), shared)
        finding = self._write(diagnosis, shared)
        self.reported[key] = Reported(finding, known.parameters | diagnosis.parameter_names)
        return finding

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

    def not_checked(
        self, summary: str, hint: str, reason: str | None = None, **evidence: Any
    ) -> None:
        """Leave a note, once, on what this check cannot do in this run."""
        note = Diagnosis("not_checked", summary, hint, reason, evidence=evidence, identity=summary)
        if self.is_new(note):
            self.report(replace(note, position=self.host.position()))

    def ignores(self, cause: str) -> bool:
        """Say whether a cause that has occurred is to be ignored. The verdict will say so."""
        if is_ignored := self.check.ignores(cause):
            _add_once(self.host.run.coverage(self.check.check).ignored, cause)
        return is_ignored

    def note_repeat(self, cause: str) -> None:
        """Record a fault that is not reported again, because an earlier run has reported it."""
        _add_once(self.host.run.coverage(self.check.check).repeated, cause)

    def end(self, error: BaseException | None) -> None:
        """Send `run_ended` to this check alone, for a host that ends its checks one by one."""
        for monitor in list(self._monitors):
            self.dispatcher.send_to(monitor, "run_ended", error)

    def close(self, *exception: Any) -> None:
        """Take down what the check has set up. The arguments are those of `__exit__`."""
        self.is_running = False
        for monitor in self._monitors:
            self.cleanup.callback(self.remove, monitor)
        with self.host.outputs.tolerating(f"could not take down {type(self.check).__name__}"):
            self.cleanup.__exit__(*exception)

    def _start(self) -> None:
        for monitor in self.check._monitors(self):
            self.add(monitor)
        self.host.run.follow(self.check, list(self._monitors))
        if self._rules and self.ranks.world_size > 1:
            self.add(_RankAgreement(self))

    def _dated(self, diagnosis: Diagnosis) -> Diagnosis:
        now = self.host.position(self.host.batch_idx if self.host.phase == "train" else None)
        return replace(diagnosis, position=diagnosis.position or now)

    def _write(self, diagnosis: Diagnosis, shared: bool) -> Finding | None:
        if self.ignores(diagnosis.cause):
            return None
        name, evidence = self.check.check, self.check.default_evidence
        if diagnosis.severity != "note":
            evidence = {**evidence, "silence": self.host.run.silencer(self.check, diagnosis.cause)}
        if hint := self.host.hints.get(diagnosis.reason or diagnosis.cause):
            diagnosis = replace(diagnosis, hint=hint)
        finding, is_writer = diagnosis.to_finding(name), self.host.rank == 0 or not shared
        finding = self._keep(replace(finding, evidence={**evidence, **finding.evidence}), is_writer)
        if is_writer:
            if not (diagnosis.is_routine and self.host.run.is_in_guard(self.check)):
                terminal.show(finding)
            self.host.run.add(finding)
        return finding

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
        summary = f"{type(self.check).__name__} failed and {self.fallback or 'is off'}: {reason}"
        hint = "Training goes on; please report this as a bug."
        diagnosis = Diagnosis("not_checked", summary, hint, position=self.host.position())
        note = self._keep(diagnosis.to_finding(self.check.check), is_own)
        if is_own:
            self.host.run.add(note)
            warn(f"{summary}. {hint}")
        if not self.fallback:
            self.close(None, None, None)


class _RankAgreement(Listener):
    """Makes all ranks publish together. It counts batches, since their updates may differ."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def batch_ended(self, batch: Any) -> None:
        updates, rest = divmod(self._runner.dispatcher.batches, self._runner.host.accumulation)
        if rest == 0 and is_sampled(updates):
            self._runner.publish()

    def evaluation_ended(self) -> None:
        runner = self._runner
        # A stop or an exception needs all ranks. A warning does not, and a loop may evaluate on
        # rank zero alone. What the other ranks have found then waits for the next agreement.
        if runner.host.evaluates_together or runner.check.on_finding != "warn":
            runner.publish()
        elif runner.host.rank == 0:
            runner.publish(is_alone=True)

    def epoch_ended(self) -> None:
        if self._runner.host.epoch == 0:
            self._runner.publish()

    def training_ended(self) -> None:
        self._runner.publish()


def _without_repeats(lower: list[Diagnosis], higher: list[Diagnosis]) -> list[Diagnosis]:
    known = [(each.key, each.parameter_names) for each in lower]
    return lower + [each for each in higher if (each.key, each.parameter_names) not in known]


def _withdrawing(finding: Finding, note: Diagnosis) -> Diagnosis:
    facts = {"Withdrawn": f"At global step {finding.global_step}: {finding.summary}"}
    evidence = {"resolves": [finding.time]}
    return replace(note, facts=facts | note.facts, evidence=evidence | note.evidence)


def _add_once(causes: list[str], cause: str) -> None:
    if cause not in causes:
        causes.append(cause)
