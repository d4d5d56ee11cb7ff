"""What the tab shows of a run, as JSON."""

from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any

from lightning_guard.board import heat_map_tiles
from lightning_guard.board.event_reader import EventSource, Reader, Record
from lightning_guard.board.heat_map_tiles import GRADIENTS, UPDATES
from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.run_verdict import judge

SCALARS = ("guard/anomaly/gradient_norm_max", "guard/anomaly/unclipped_norm_max", "guard/clipping/")


def runs(source: EventSource) -> list[str]:
    """Return the names of the run directories, the most recently started first."""
    started = source.start_times()
    return sorted(started, key=started.__getitem__, reverse=True)


def unguarded(source: EventSource) -> list[str]:
    """Return the names of the directories in which no guarded run has begun."""
    return sorted(set(source.all_runs()) - set(source.start_times()))


def overview(source: Reader, run: str) -> Record:
    """Return all but the heat maps. `earlier` marks what a previous run left in the directory."""
    records = source.records(run, lambda name: name.partition("/")[0] not in (GRADIENTS, UPDATES))
    latest = RunStatus.from_record(records["run"])
    logged = [record for name, record in records.items() if name.startswith("findings/")]
    placed = _findings(source, run, logged)
    verdict = judge(latest, (finding for finding, _ in placed), source.log_files(run))
    began = datetime.fromisoformat((latest.follows or latest).time)
    return {
        "began": latest.time,
        "verdict": asdict(verdict),
        "findings": [_dated(store.to_record(f) | {"step": step}, latest) for f, step in placed],
        "anomaly": _dated(records.get("anomaly"), latest),
        "memory": _dated(records.get("memory"), latest),
        "scalars": _scalars(source, run, began.timestamp()),
    }


def heat_map(name: str, source: Reader, run: str) -> Record | None:
    """Return a heat map, which is large and changes less often than the rest."""
    records = source.records(run, lambda each: each.partition("/")[0] in (name, "run"))
    latest = RunStatus.from_record(records["run"])
    cells = heat_map_tiles.assemble(records, name)
    return cells and _dated(cells | {"run_id": records[name]["run_id"]}, latest)


OF_A_RUN: dict[str, Callable[[Reader, str], Record | None]] = {
    "run": overview,
    GRADIENTS: partial(heat_map, GRADIENTS),
    UPDATES: partial(heat_map, UPDATES),
}


def _dated(record: Record | None, latest: RunStatus) -> Record | None:
    return record and record | {"earlier": record["run_id"] not in latest.run_ids}


def _findings(source: Reader, run: str, logged: list[Record]) -> list[tuple[Finding, int]]:
    """Merge the events with the findings file, where ranks without a writer leave theirs."""
    placed = [(store.from_record(record), record["step"]) for record in logged]
    for content in source.stored_files(run, store.FINDINGS_FILE):
        stored = store.parse_lines(content, f"{run}/{store.FINDINGS_FILE}")
        placed += [(finding, finding.global_step or 0) for finding in stored]
    distinct: dict[tuple[Any, ...], tuple[Finding, int]] = {}
    for finding, step in sorted(placed, key=lambda pair: pair[0].time):
        key = finding.time, finding.rank, finding.cause, finding.summary
        distinct.setdefault(key, (finding, step))
    return list(distinct.values())


def _scalars(source: Reader, run: str, began: float) -> Record:
    """Return the latest run's points or, where it has logged none, the directory's."""
    read = source.scalars(run, SCALARS)
    earlier = all(point.wall_time < began for points in read.values() for point in points)
    series = {
        tag.rpartition("/")[2]: [
            [p.step, p.value] for p in points if earlier or p.wall_time >= began
        ]
        for tag, points in sorted(read.items())
    }
    return {"series": series, "earlier": earlier and bool(read)}
