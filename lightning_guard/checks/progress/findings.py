"""Put a stall and a slow loader into words."""

from lightning_guard.checks.progress.stacks import Whereabouts
from lightning_guard.engine.batches.dataset_rows import loaders_by_place
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.host import Host
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import counted

_STALL = "stalled"
"""The identity of the one stall that can stand at a time."""


def stalled(
    culprit: Whereabouts, seconds: float, position: Position, has_company: bool
) -> Diagnosis:
    who = f"Rank {culprit.rank}" if has_company else "The run"
    if culprit.advances < 0:
        reason, where = "silent_rank", f"{who} does not answer, and the other ranks wait for it."
        hint = (
            "See whether its process is alive. If native code holds its GIL, its stacks are in "
            "guard/ or on its stderr."
        )
    elif culprit.worker is not None:
        reason = "worker"
        where = f"{who} waits for a batch from DataLoader worker {culprit.worker}."
        hint = (
            "Look at what the worker waits for: a file, the network, or a lock that it inherited "
            "when it was forked. Try `num_workers=0`."
        )
    elif culprit.waits_for_ranks and has_company:
        reason = "collective"
        where = f"All ranks wait in a collective, and rank {culprit.rank} is furthest behind."
        hint = (
            "Make all ranks call the same collectives in the same order, and give them equally "
            "many batches."
        )
    else:
        reason, part = ("loader", "its loader") if culprit.is_fetching else ("code", "this code")
        where = f"{who} is stuck in {part}{', and the other ranks wait for it' * has_company}."
        hint = "Look at what this line waits for. If it is only slow, raise `stall_seconds`."
    return Diagnosis(
        "stalled",
        f"Nothing has advanced for {seconds:,.0f} s. {where}",
        hint,
        reason,
        site=culprit.site,
        evidence={"seconds": seconds, "worker": culprit.worker},
        position={**position, "rank": culprit.rank},
        identity=_STALL,
    )


def went_on(seconds: float, position: Position) -> Diagnosis:
    summary = f"The run went on after {seconds:,.0f} s."
    return Diagnosis("resolved", summary, position=position, identity=_STALL)


def slow_loader(waited: float, total: float, host: Host) -> Diagnosis:
    loaders = loaders_by_place(host.loaders(host.first_phase))
    workers = max((getattr(each, "num_workers", 0) for _, each in loaders), default=0)
    more_workers = f"Try more than {counted(workers, 'worker')}, `persistent_workers=True`,"
    fix = more_workers if workers else "Try `num_workers` above 0,"
    return Diagnosis(
        "slow_loader",
        f"Waiting for batches has taken {waited / total:.0%} of the time, or {waited:,.0f} s. "
        f"{fix} or prepare the samples once and cache them.",
        severity="note",
        evidence={"wait_share": waited / total, "workers": workers},
        position=host.position(),
    )
