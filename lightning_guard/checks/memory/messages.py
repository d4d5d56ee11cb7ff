"""The memory check's verdicts and readings in words."""

from collections.abc import Sequence
from typing import Any

from lightning_guard.checks.memory.hints import hint_for
from lightning_guard.checks.memory.holders.diff import Measure, Reach
from lightning_guard.checks.memory.limits.forecast import Forecast
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat.limits import Usage
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import MOST_LISTED, counted, listed, render_table

_SUBJECTS = {
    "main": "RAM in the main process",
    "worker": "RAM in the DataLoader workers",
    "device": "Device memory",
}
_PHASES = {
    "train": "in training",
    "validation": "in validation",
    "test": "in testing",
    "predict": "in prediction",
    None: "between calls to the Trainer",
}
_REASONS = {
    "retained_graph": "{holder} keeps tensors with their autograd graphs",
    "retained_objects": "{holder} keeps what is added to it",
    "open_files": "{holder} keeps them open",
    "copy_on_write": "each forked worker copies the pages of {holder} as it reads them",
}
_REASONS_WITHOUT_HOLDER = {
    "retained_objects": "the objects that keep it were not found",
    "garbage": "unreachable reference cycles wait for the garbage collector",
    "open_files": "no Python object that could be found holds them",
    "native": "no Python object that could be found accounts for it",
    "fragmentation": "malloc cannot return or reuse memory that has been freed",
}


def describe(
    verdict: MemoryVerdict,
    forecast: Forecast | None,
    ranks: Sequence[int],
    checkpoint: str | None,
    earlier: Sequence[Finding],
) -> Diagnosis:
    """Put a verdict into words.

    Args:
        ranks: All that reached this verdict; empty in a single process.
        earlier: The warnings that still stand.
    """
    share = verdict.share if verdict.others else 1.0
    holder = verdict.holder and f"{verdict.holder}, +{_rates(verdict, share)[0]}"
    facts = {"Holder": holder} if holder else {}
    if verdict.others:
        facts["Also grew"] = f"{listed([each.path for each in verdict.others], 3)}, by the rest."
    if verdict.holder and verdict.to_come and verdict.cause != "copy_on_write":
        facts["Bound"] = f"It stops only after another {size(verdict.to_come)}."
    if verdict.is_unseen:
        facts["Size"] = "Python cannot see how large these objects are; nothing else grew."
    if verdict.blames_profiler:
        facts["Size"] = "Python cannot see how large its records are; no other holder was found."
    if verdict.reach:
        facts["Searched"] = _searched(verdict.reach, verdict.process == "worker")
    if verdict.bystander:
        facts["Also grew"] = f"{verdict.bystander}, far too small to be the growth itself."
    if verdict.garbage_bytes:
        facts["Garbage"] = f"gc.collect() freed {verdict.garbage_bytes / 1e6:,.0f} MB."
    if verdict.largest:
        facts["Largest"] = str(verdict.largest)
    if verdict.cause == "near_limit" and earlier:
        facts["Earlier"] = earlier[-1].summary
    if verdict.reading:
        facts["In use"] = f"{_in_use(verdict.reading)}."
    if forecast:
        facts["Forecast"] = _outlook(forecast, verdict)
    if len(ranks) > 1:
        facts["Ranks"] = f"The same on ranks {listed(ranks)}."
    if checkpoint:
        facts["Resume"] = f"The run stops with a checkpoint at {checkpoint}"
    usage = forecast.usage if forecast else next(iter(verdict.usages), None)
    reached = forecast if forecast and not forecast.levels_off else None
    in_bytes = usage is not None and usage.resource != "files"
    evidence: dict[str, Any] = {
        "process": verdict.process,
        "holder": holder,
        "bytes_per_epoch": _whole(verdict.per_epoch.get("bytes")),
        "bytes_per_step": _whole(verdict.per_step.get("bytes")),
        "files_per_epoch": _whole(verdict.per_epoch.get("files")),
        "limit": usage and usage.name,
        "limit_bytes" if in_bytes else "limit_files": usage and usage.size,
        "room_bytes" if in_bytes else "room_files": usage and usage.room,
        "seconds_to_limit": reached and reached.seconds_to_limit,
        "epochs_to_limit": reached and reached.epochs_to_limit,
        "finishes_first": forecast and forecast.finishes_first,
        "ranks_sharing_limit": forecast and forecast.ranks,
        "checkpoint": checkpoint,
        "search": verdict.reach and _reach(verdict.reach),
        "table": verdict.table,
    }
    summary = _summary(verdict)
    return Diagnosis(
        verdict.cause,
        f"On rank {ranks[0]}: {summary}" if ranks else summary,
        hint_for(verdict),
        severity="error" if verdict.cause == "near_limit" else "warning",
        facts=facts,
        evidence=evidence,
        position=verdict.position,
        identity=verdict.key,
    )


def withdraw(finding: Finding, verdict: MemoryVerdict) -> Diagnosis:
    """Return the note that a finding's growth has stopped."""
    assert verdict.stopped is not None
    (kind, name), holder = verdict.stopped, finding.evidence["holder"]
    growth = f"The growth of {name}" if kind == "holder" else f"The growth reported as {name}"
    return Diagnosis(
        "resolved",
        f"{growth} has stopped; that warning is withdrawn.",
        "None, if the memory in use is acceptable. New growth will be reported again.",
        facts={"In use": f"{_in_use(verdict.reading)}."} if verdict.reading else {},
        evidence={"process": verdict.process, "holder": holder, "table": verdict.table},
        position=verdict.position,
        identity=verdict.stopped,
    )


def last_readings(reading: Reading, usages: list[Usage], table: list[dict[str, Any]]) -> str:
    """Return the note for an error that memory may have caused."""
    steps = counted(reading.when.steps.total(), "step")
    lines = [f"lightning_guard: the last memory readings, after {steps}:", _in_use(reading)]
    lines += [f"{usage.name}: {_left(usage)}" for usage in usages]
    lines += render_table(table).splitlines() if table else []
    return "\n  ".join(lines)


def size(amount: float) -> str:
    """Return bytes in decimal units.

    >>> size(40_100_000), size(1_260_000_000), size(512)
    ('40 MB', '1.3 GB', '512 B')
    """
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
    name, unit = next(((name, unit) for name, unit in units if amount >= unit), ("B", 1))
    return f"{amount / unit:.{1 if unit > 1 and amount < 9.95 * unit else 0}f} {name}"


def duration(seconds: float) -> str:
    """Return a rough time.

    >>> duration(20), duration(4000), duration(3e5)
    ('20 seconds', '67 minutes', '3 days')
    """
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    name, unit = next(((name, unit) for name, unit in units if seconds >= 2 * unit), ("second", 1))
    return counted(max(round(seconds / unit), 1), name)


def _in_use(reading: Reading) -> str:
    parts = [f"{size(reading.main)} in the main process"]
    if reading.shared >= 1e6:
        parts[0] += f" ({size(reading.shared)} shared)"
    if workers := [worker.private for worker in reading.workers.values()]:
        parts.append(f"{size(sum(workers))} in {counted(len(workers), 'worker')}")
        parts[-1] += f" (the largest {size(max(workers))})" if len(workers) > 1 else ""
    if reading.device:
        parts.append(f"{size(reading.device.allocated)} on the device")
    return ", ".join([*parts, counted(reading.files, "open file")])


def _reach(reach: Reach) -> dict[str, Any]:
    return {
        "objects": reach.objects,
        "unfinished": reach.unfinished[:MOST_LISTED],
        "partial": dict(list(reach.partial.items())[:MOST_LISTED]),
    }


def _searched(reach: Reach, in_worker: bool) -> str:
    start = "the dataset and its functions" if in_worker else "your objects, code and the Trainer"
    text = f"{counted(reach.objects, 'object')}, starting from {start}."
    if reach.unfinished:
        text += f" It did not get to the end of {listed(reach.unfinished, 3)}."
    if reach.partial:
        parts = [f"{100 * share:.2g}% of {path}" for path, share in reach.partial.items()]
        text += f" It saw only {listed(parts, 2)}."
    return text


def _summary(verdict: MemoryVerdict) -> str:
    if verdict.cause == "near_limit":
        usage = verdict.usages[0]
        return f"The run is close to {usage.name}: {_left(usage)}."
    if verdict.cause == "not_checked":
        return "Memory in child processes grows steadily, but they could not be examined."
    subject = _SUBJECTS[verdict.process]
    if verdict.measure == "files":
        subject = subject.replace("RAM", "The number of open files")
    if verdict.holder is None:
        reason = _REASONS_WITHOUT_HOLDER["garbage" if verdict.garbage_bytes else verdict.cause]
    else:
        reason = _REASONS[verdict.cause].format(holder=verdict.holder.path)
    if verdict.blames_profiler:
        reason = "a PyTorch profiler is recording, and keeps every op until it is stopped"
    if verdict.measure == "workers":
        keeper = verdict.holder.path if verdict.holder else "something"
        reason = f"{keeper} keeps old workers alive"
    rate, *finer = _rates(verdict)
    rate += f" ({finer[0]})" if finer else ""
    return f"{subject} grows by {rate} {_PHASES[verdict.phase]}: {reason}."


def _rates(verdict: MemoryVerdict, share: float = 1.0) -> list[str]:
    measure: Measure = "files" if verdict.measure == "files" else "bytes"
    spell = size if measure == "bytes" else lambda count: f"{round(count, 2):,g}"
    return [
        f"{spell(share * rate[measure])} per {unit}"
        for unit, rate in (("epoch", verdict.per_epoch), ("step", verdict.per_step))
        if measure in rate
    ]


def _outlook(forecast: Forecast, verdict: MemoryVerdict) -> str:
    usage = forecast.usage
    limit = f"{usage.name} ({_left(usage)})"
    if forecast.levels_off:
        return f"It levels off after another {size(verdict.to_come or 0)}, within {limit}."
    together = f", counting {forecast.ranks} ranks," if forecast.ranks > 1 else ""
    text = (
        f"At this rate{together} the run reaches {limit} in {duration(forecast.seconds_to_limit)}"
    )
    if (forecast.epochs_to_limit or 0) >= 1:
        text += f" ({counted(round(forecast.epochs_to_limit or 0), 'epoch')})"
    if verdict.seconds_left is None:
        return f"{text}; when the run ends is not known."
    if verdict.seconds_left <= 0:
        return f"{text}, if training were to go on. It has reached its last step."
    text += f". It has {duration(verdict.seconds_left)} to go"
    if forecast.finishes_first is None:
        peak = f"the allocator's highest peak so far, which leaves {size(usage.doubt)} less"
        return f"{text}, but may not finish if a step comes near {peak}."
    if forecast.finishes_first:
        return f"{text}, so it finishes first."
    return f"{text}, so it will {'be throttled' if usage.throttles else 'not finish'}."


def _left(usage: Usage) -> str:
    if usage.resource == "files":
        return f"{usage.room:,} of {usage.size:,} left"
    when = " at a step's peak" if usage.transient else ""
    return f"{size(usage.room)} of {size(usage.size)} left{when}"


def _whole(amount: float | None) -> int | None:
    return None if amount is None else round(amount)
