"""What the tab shows of a run, as JSON."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from operator import itemgetter
from typing import Any

from lightning_guard.board import charts, heat_map_tiles
from lightning_guard.board.event_files import Record, Scalars
from lightning_guard.board.event_reader import EventSource
from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.run_verdict import RunVerdict, judge
from lightning_guard.findings.stored_run import log_files


def runs(source: EventSource) -> list[str]:
    """Return the names of the run directories, the most recently started first."""
    return _newest_first(source.records(None, lambda name: name == "run"))


def unguarded(source: EventSource) -> list[str]:
    """Return the names of the directories in which no guarded run has begun."""
    return sorted(set(source.all_runs()) - set(runs(source)))


def verdicts(source: EventSource) -> list[Record]:
    """Return a row of the table of runs for each directory."""
    rows, records = [], source.records(None, lambda name: name in ("run", "findings"))
    for run in _newest_first(records):
        with suppress(store.NewerFormatError):  # choosing that run says so
            latest, _, verdict = _judged(records[run], source.directories(run))
            rows.append(row(run, latest, verdict))
    return rows


def row(name: str, status: RunStatus, verdict: RunVerdict) -> Record:
    return {"name": name, "global_step": status.global_step, "verdict": asdict(verdict)}


def overview(records: dict[str, Record], scalars: Scalars, directories: Iterable[str]) -> Record:
    """Return all but the heat maps. `earlier` marks what a previous run left in the directory."""
    latest, placed, verdict = _judged(records, directories)
    training = latest.follows or latest
    began = datetime.fromisoformat(training.time)
    fits = sorted(_under("loss", records), key=itemgetter("began"))
    own, earlier = (
        [f for f in fits if (f["run_id"] in latest.run_ids) == x] for x in (True, False)
    )
    ratio = charts.step_ratio(fits[-1] if fits else None)
    logged = charts.in_global_steps(scalars, ratio)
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


def heat_map(name: str, records: dict[str, Record]) -> Record | None:
    """Return a heat map, which is large and changes less often than the rest."""
    latest = RunStatus.from_record(records["run"])
    cells = heat_map_tiles.assemble(records, name)
    return cells and _dated(cells | {"run_id": records[name]["run_id"]}, latest)


def _newest_first(records: dict[str, dict[str, Record]]) -> list[str]:
    began = {run: str(each["run"].get("time")) for run, each in records.items() if "run" in each}
    return sorted(began, key=began.__getitem__, reverse=True)


def _dated(record: Record | None, latest: RunStatus) -> Record | None:
    return record and record | {"earlier": record["run_id"] not in latest.run_ids}


def _under(folder: str, records: dict[str, Record]) -> list[Record]:
    return [record for name, record in records.items() if name.startswith(f"{folder}/")]


def _judged(
    records: dict[str, Record], directories: Iterable[str]
) -> tuple[RunStatus, list[tuple[Finding, int]], RunVerdict]:
    """Return a run's status, its findings with their steps, and its verdict."""
    latest, logs = RunStatus.from_record(records["run"]), []
    placed = [(store.from_record(each), each["step"]) for each in _under("findings", records)]
    for directory in directories:
        try:
            logs += log_files(directory)
            fs, root = store.locate(directory)
            # Ranks that have no event writer leave their findings only in this file.
            placed += [(f, 0) for f in store.read_lines(fs, f"{root}/{store.FINDINGS_FILE}")]
        except store.NewerFormatError:
            raise
        except Exception:  # access is denied, or the file system's package is missing
            continue
    distinct: dict[tuple[Any, ...], tuple[Finding, int]] = {}
    for finding, step in sorted(placed, key=lambda pair: pair[0].time):
        key = finding.time, finding.rank, finding.cause, finding.summary
        step = step if finding.global_step is None else finding.global_step
        distinct.setdefault(key, (finding, step))
    placed = list(distinct.values())
    return latest, placed, judge(latest, (finding for finding, _ in placed), logs)
