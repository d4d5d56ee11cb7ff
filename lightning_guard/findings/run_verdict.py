"""The one verdict on a run, for the closing line, the Guard tab and `lightning-guard report`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone
from typing import Literal

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import counted, listed
from lightning_guard.findings.run_status import Coverage, RunStatus, State

Outcome = Literal["found", "not_checked", "ignores", "too_early", "passed"]
Tone = Literal["error", "warning", "note", "idle", "ok"]

LONGEST_SILENCE = timedelta(minutes=30)
"""A live run rewrites its status far more often, while it takes steps."""
_GROUPS: dict[Outcome, str] = {
    "passed": "Passed",
    "too_early": "Too early to tell",
    "not_checked": "Not fully checked",
    "ignores": "Ignores causes",
}


@dataclass(frozen=True)
class CheckVerdict:
    """`causes` are those that the check found, or else those that it ignores."""

    outcome: Outcome
    causes: list[str]


@dataclass(frozen=True)
class RunVerdict:
    """The verdict on a run. Its tone is "ok" only if every check in use has passed.

    Attributes:
        title: A summary in a few words.
        ending: The sentence of `course` on the loss after any skips, rollbacks or divergence.
        course: Sentences on how the run is doing or how it ended, and on what is not covered.
        checks: Those that were in use, as far as is known.
        withdrawn: The `time` of each finding that has been withdrawn.
    """

    state: State
    tone: Tone
    title: str
    course: list[str]
    checks: dict[str, CheckVerdict]
    withdrawn: list[str]
    ending: str = ""

    def in_words(self, stored_in: str | None = None) -> str:
        """Return it all in one line. Checks that passed are not listed beside a death."""
        gist = self._gist(stored_in)
        if self.tone == "ok" and self.state == "finished":
            return " ".join(
                [f"{self.title} by {counted(len(self.checks), 'check')}.", *self.course[1:]]
            )
        groups = [
            f"{label}: {', '.join(map(self._with_causes, names))}."
            for outcome, label in _GROUPS.items()
            if (names := self._with(outcome)) and (outcome, self.state) != ("passed", "died")
        ]
        if self.course[0].startswith(self.title):  # "The run died"
            return " ".join([*self.course, *groups])
        return " ".join([gist, *self.course, *groups])

    def in_brief(self) -> str:
        """Return the findings' causes, and how the run has ended or is doing."""
        is_repeated = self.course[0].startswith(self.title)
        gist = "" if is_repeated else self._gist(None)
        return " ".join(filter(None, [gist, self.course[0], self.ending]))

    def _gist(self, stored_in: str | None) -> str:
        found = [
            f"{name}/{cause}" for name in self._with("found") for cause in self.checks[name].causes
        ]
        where = f", stored in {stored_in}" if stored_in else ""
        return f"{self.title} ({listed(found, 5)}){where}." if found else f"{self.title}."

    def _with(self, outcome: Outcome) -> list[str]:
        return [name for name, check in self.checks.items() if check.outcome == outcome]

    def _with_causes(self, name: str) -> str:
        return f"{name} ({listed(causes)})" if (causes := self.checks[name].causes) else name


def judge(status: RunStatus, findings: Iterable[Finding], logs: Iterable[str] = ()) -> RunVerdict:
    """Return the verdict on a run, and on the training that it follows.

    Args:
        findings: Those of other runs are left out.
        logs: The directory's `log_files` as they are now.
    """
    own = [finding for finding in findings if finding.run_id in status.run_ids]
    withdrawn = [time for finding in own for time in _resolved_by(finding)]
    standing = [finding for finding in own if finding.time not in withdrawn]
    status = _with_exception(status, standing)
    runs = [status.follows, status] if status.follows else [status]
    checks = _checks(runs, standing)
    if status.follows:
        earlier, before = _course(status.follows, "The training in this directory")
        later, after = _course(status, "The evaluation after it")
        state, course = later if earlier == "finished" else earlier, before + after
    else:
        state, course = _course(status, "The run")
    gaps, ending = _gaps(runs, logs), runs[0].ending
    course += [ending] if ending else []
    remarks = [each.remark for each in (runs[0].checks or {}).values() if each.remark]
    if withdrawn:
        were = "was" if len(withdrawn) == 1 else "were"
        remarks.append(f"{counted(len(withdrawn), 'finding')} {were} reported and later withdrawn.")
    tone, title = _gist(state, checks, standing, has_gaps=bool(gaps))
    return RunVerdict(state, tone, title, course + gaps + remarks, checks, withdrawn, ending)


def _with_exception(status: RunStatus, findings: list[Finding]) -> RunStatus:
    """When another rank raises, the launcher may end rank zero before it records anything."""
    is_unrecorded = status.state in ("stopped", "unknown") or (
        status.state == "live" and status.has_lost_its_process
    )
    for each in findings:
        if (
            is_unrecorded
            and each.cause == "exception"
            and each.rank
            and each.run_id == status.run_id
        ):
            error = f"{str(each.evidence.get('exception')).rstrip('.')} on rank {each.rank}"
            return replace(status, state="died", error=error, global_step=each.global_step)
    return status


def _resolved_by(finding: Finding) -> list[str]:
    times = finding.evidence.get("resolves")
    return times if finding.cause == "resolved" and isinstance(times, list) else []


def _checks(runs: Sequence[RunStatus], findings: Sequence[Finding]) -> dict[str, CheckVerdict]:
    names = {name for run in runs for name in run.checks or ()} | {f.check for f in findings}
    # Only the first can have trained, and an evaluation does not make up for it.
    judged = {name for name, each in (runs[0].checks or {}).items() if each.has_judged}
    return {
        name: _check(
            [run.checks[name] for run in runs if run.checks and name in run.checks],
            [finding for finding in findings if finding.check == name],
            name in judged,
            runs[0].has_trained,
        )
        for name in sorted(names)
    }


def _check(
    coverages: list[Coverage], findings: list[Finding], has_judged: bool, has_trained: bool
) -> CheckVerdict:
    found = [finding.cause for finding in findings if finding.severity != "note"]
    found += [f"{cause} again" for each in coverages for cause in each.repeated]
    if found:
        return CheckVerdict("found", list(dict.fromkeys(found)))
    occurred = {cause for each in coverages for cause in each.ignored}
    ignores = sorted({cause for each in coverages for cause in each.ignores})
    causes = [f"{cause}, which occurred" if cause in occurred else cause for cause in ignores]
    notes = {finding.cause for finding in findings}
    if ("not_checked" in notes or any(each.cannot_judge for each in coverages)) and not occurred:
        return CheckVerdict("not_checked", [])
    if not (has_judged or occurred or ("verified" in notes and not coverages)):
        return CheckVerdict("too_early" if has_trained and coverages else "not_checked", [])
    return CheckVerdict("ignores" if causes else "passed", causes)


def _course(status: RunStatus, subject: str) -> tuple[State, list[str]]:
    step = f"global step {status.global_step:,}" if status.global_step is not None else "its start"
    heard = datetime.fromisoformat(status.heard or status.time).astimezone(timezone.utc)
    last = f"last heard from at {step}, on {heard:%Y-%m-%d at %H:%M} UTC"
    error = (status.error or "").rstrip(".")
    if status.state == "finished":
        return "finished", [f"{subject} finished."]
    if status.state == "stopped":
        return "stopped", [f"{subject} was stopped at {step} by {error or 'a finding'}."]
    if status.state == "died":
        return "died", [f"{subject} died at {step} of {error}."]
    if status.state == "unknown":
        return "unknown", [f"{subject} has not recorded how it ended."]
    if status.has_lost_its_process:
        return "died", [
            f"{subject} is gone and has recorded no exception, as when it is killed. It was {last}."
        ]
    if datetime.now(timezone.utc) - heard > LONGEST_SILENCE:
        return "unknown", [f"{subject} was {last}, and may have been killed."]
    return "live", [f"{subject} is live, and was {last}."]


def _gaps(runs: Sequence[RunStatus], logs: Iterable[str]) -> list[str]:
    gaps = []
    if silent := max(run.silent_ranks for run in runs):
        gaps.append(f"Nothing came from {counted(silent, 'other rank')} at the end.")
    if (known := runs[-1].logs) is not None and not set(logs) <= set(known):
        gaps.append("Something without a Guard has logged here since, and was not checked.")
    return gaps


def _gist(
    state: State, checks: dict[str, CheckVerdict], findings: list[Finding], *, has_gaps: bool
) -> tuple[Tone, str]:
    alarms = Counter(finding.severity for finding in findings if finding.severity != "note")
    outcomes = Counter(check.outcome for check in checks.values())
    if alarms:
        title = " and ".join(counted(n, severity) for severity, n in sorted(alarms.items()))
        return "error" if "error" in alarms or state == "died" else "warning", title
    if state == "died":
        return "error", "The run died"
    if outcomes["found"]:
        return "warning", "A fault that an earlier run reported is back"
    if state == "stopped":
        return "note", "Stopped early"
    if state == "unknown" or has_gaps:
        return "idle", "No findings, and no all-clear"
    if not checks and state == "finished":
        return "idle", "No check was on"
    if not outcomes.keys() - {"too_early"}:
        return "idle", "Too early to tell"
    if outcomes["passed"] < len(checks):
        return "note", f"{outcomes['passed']} of {counted(len(checks), 'check')} passed"
    return "ok", "No problems so far" if state == "live" else "No problems found"
