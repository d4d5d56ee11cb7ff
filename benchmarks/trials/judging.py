"""Train a program with a Guard and without, and hold the findings against the truth."""

import tempfile
import traceback
import warnings
from typing import NamedTuple

import torch
from workloads import bare_trainer

from lightning_guard import Guard, GuardError
from lightning_guard.findings.errors import DegradedWarning
from trials.workers import Outcome, Status


class Run(NamedTuple):
    """`error` is an exception other than ours; `degraded` says where the guard itself failed."""

    weights: dict[str, torch.Tensor]
    findings: list
    error: str | None
    degraded: str | None

    @property
    def alarms(self):
        """Leave out those that were withdrawn, as the run's verdict does."""
        withdrawn = [time for each in self.findings for time in each.evidence.get("resolves", ())]
        return [f for f in self.findings if f.severity != "note" and f.time not in withdrawn]

    def has_weights_of(self, other):
        pairs = zip(self.weights.values(), other.weights.values(), strict=True)
        return all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs)


def fit(build, guard=None):
    """`build` returns the module, the arguments of `fit`, and those of the Trainer."""
    (module, data, options), error = build(), None
    callbacks = [*options.pop("callbacks", ()), *filter(None, [guard])]
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DegradedWarning)
        try:
            options = {"max_epochs": None, "callbacks": callbacks} | options
            bare_trainer(root, **options).fit(module, **data)
        except GuardError:
            pass
        except Exception as raised:
            traceback.print_exc()
            error = f"{type(raised).__name__}: {raised}"
    degraded = next((str(w.message) for w in caught if w.category is DegradedWarning), None)
    weights = {name: value.cpu() for name, value in module.state_dict().items()}
    return Run(weights, list(guard.findings) if guard else [], error, degraded)


def judge_healthy(build, passes=None):
    """The run must be silent and unchanged, and have a note with one of the causes `passes`."""
    torch.backends.cudnn.deterministic = True
    if (plain := fit(build)).error:
        return cannot_run(plain)
    guarded = fit(build, Guard())
    if problem := guarded.degraded or guarded.error:
        return Outcome(Status.FAILED, problem)
    if guarded.alarms:
        return Outcome(Status.FAILED, f"false alarm: {spelt(guarded.alarms)}")
    if passes and not any(finding.cause in passes for finding in guarded.findings):
        return Outcome(Status.FAILED, " ".join(finding.summary for finding in guarded.findings))
    if guarded.has_weights_of(plain):
        return Outcome(Status.PASSED)
    if all(fit(build).has_weights_of(plain) for _ in range(2)):
        return Outcome(Status.FAILED, "the guard changed the weights")
    return Outcome(Status.PASSED, "weights not compared, since plain runs differ")


def judge_faulty(build, causes, line, raises=False):
    """Some alarm must have one of the causes, and the first such must name the line, if given.

    Args:
        raises: The fault is an exception, so that is no reason to leave the program out.
    """
    guarded = fit(build, Guard())
    found = next((finding for finding in guarded.alarms if finding.cause in causes), None)
    if guarded.degraded:
        return Outcome(Status.FAILED, guarded.degraded)
    if found and line in (None, found.line):
        return Outcome(Status.PASSED)
    if guarded.error and not (found or raises) and (plain := fit(build)).error == guarded.error:
        return cannot_run(plain)
    wanted = causes[0] + (f" at line {line}" if line else "")
    got = ", ".join(filter(None, [spelt(guarded.alarms), guarded.error]))
    return Outcome(Status.FAILED, f"wanted {wanted}, got {got}")


def judge_absorbed(build, causes):
    """A GradScaler skips a rare bad gradient like any overflow, so silence is right too."""
    guarded = fit(build, Guard())
    if problem := guarded.degraded or guarded.error:
        return Outcome(Status.FAILED, problem)
    if any(finding.cause not in causes for finding in guarded.alarms):
        return Outcome(Status.FAILED, f"wanted {causes[0]} or nothing, got {spelt(guarded.alarms)}")
    return judge_weights(guarded)


def judge_weights(run):
    if all(weight.isfinite().all() for weight in run.weights.values()):
        return Outcome(Status.PASSED)
    return Outcome(Status.FAILED, "the skipped batch reached the weights")


def cannot_run(plain):
    return Outcome(Status.MOOT, f"it fails without a guard too ({plain.error[:70]})")


def spelt(findings):
    places = (f.cause + (f" at line {f.line}" if f.line else "") for f in findings)
    return ", ".join(places) or "no alarm"
