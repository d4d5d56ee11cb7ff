"""What the tab shows of a run, as JSON."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Any

from lightning_guard.board import charts, heat_map_tiles
from lightning_guard.board.event_reader import EventSource, Reader, Record
from lightning_guard.board.heat_map_tiles import GRADIENTS, UPDATES
from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.run_verdict import RunVerdict, judge


def runs(source: EventSource) -> list[str]:
    """Return the names of the run directories, the most recently started first."""
    started = source.start_times()
    return sorted(started, key=started.__getitem__, reverse=True)


def unguarded(source: EventSource) -> list[str]:
    """Return the names of the directories in which no guarded run has begun."""
    return sorted(set(source.all_runs()) - set(source.start_times()))


def verdicts(source: EventSource) -> list[Record]:
    """Return a row of the table of runs for each directory."""
    rows, names = [], runs(source)
    records = source.records_by_run(
        names, lambda name: name.partition("/")[0] in ("run", "findings")
    )
    for run in names:
        with suppress(store.NewerFormatError):  # choosing that run says so
            latest, _, verdict = _judged(source, run, records[run])
            rows.append(row(run, latest, verdict))
    return rows


def row(name: str, status: RunStatus, verdict: RunVerdict) -> Record:
    return {"name": name, "global_step": status.global_step, "verdict": asdict(verdict)}


def overview(source: Reader, run: str) -> Record:
    """Return all but the heat maps. `earlier` marks what a previous run left in the directory."""
    records = source.records(run, lambda name: name.partition("/")[0] not in (GRADIENTS, UPDATES))
    latest, placed, verdict = _judged(source, run, records)
    training = latest.follows or latest
    began = datetime.fromisoformat(training.time)
    fits = sorted(_under("loss", records), key=itemgetter("began"))
    own, earlier = (
        [f for f in fits if (f["run_id"] in latest.run_ids) == x] for x in (True, False)
    )
    ratio = charts.step_ratio(fits[-1] if fits else None)
    logged = charts.in_global_steps(source.scalars(run), ratio)
    return {
        "began": training.time,
        "global_step": training.global_step,
        "step_ratio": ratio,
        "verdict": asdict(verdict),
        "findings": [_dated(store.to_record(f) | {"step": step}, latest) for f, step in placed],
        **{name: _dated(records.get(name), latest) for name in ("anomaly", "learning", "memory")},
        "loss": charts.loss(own, earlier, logged, began.timestamp()),
        "scalars": charts.norms(logged, began.timestamp()),
        "pace": charts.pace(logged, began.timestamp()),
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


def _under(folder: str, records: dict[str, Record]) -> list[Record]:
    return [record for name, record in records.items() if name.startswith(f"{folder}/")]


def _judged(
    source: Reader, run: str, records: dict[str, Record]
) -> tuple[RunStatus, list[tuple[Finding, int]], RunVerdict]:
    latest = RunStatus.from_record(records["run"])
    placed = _findings(source, run, _under("findings", records))
    return latest, placed, judge(latest, (finding for finding, _ in placed), source.log_files(run))


def _findings(source: Reader, run: str, logged: list[Record]) -> list[tuple[Finding, int]]:
    """Merge the events with the findings file, where ranks without a writer leave theirs."""
    placed = [(store.from_record(record), record["step"]) for record in logged]
    for content in source.stored_files(run, store.FINDINGS_FILE):
        stored = store.parse_lines(content, f"{run}/{store.FINDINGS_FILE}")
        placed += [(finding, 0) for finding in stored]
    distinct: dict[tuple[Any, ...], tuple[Finding, int]] = {}
    for finding, step in sorted(placed, key=lambda pair: pair[0].time):
        key = finding.time, finding.rank, finding.cause, finding.summary
        step = step if finding.global_step is None else finding.global_step
        distinct.setdefault(key, (finding, step))
    return list(distinct.values())
