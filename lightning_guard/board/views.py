"""What the tab shows of a run, as JSON."""

from datetime import datetime
from typing import Any

from lightning_guard.board import heat_map_tiles
from lightning_guard.board.event_reader import Record, Source
from lightning_guard.findings import store

SCALARS = ("guard/anomaly/gradient_norm_max", "guard/clipping/")


def runs(source: Source) -> list[str]:
    """Return the names of the run directories, the most recently started first."""
    started = source.start_times()
    return sorted(started, key=started.__getitem__, reverse=True)


def overview(source: Source, run: str) -> Record:
    """Return all but the heat map. `earlier` marks what a previous run left in the directory."""
    records = source.records(run, lambda name: not name.startswith(heat_map_tiles.GRADIENTS))
    latest = _latest_run(records)
    logged = [record for name, record in records.items() if name.startswith("findings/")]
    return {
        "began": latest["time"],
        "findings": [_dated(finding, latest) for finding in _findings(source, run, logged)],
        "anomaly": _dated(records.get("anomaly"), latest),
        "memory": _dated(records.get("memory"), latest),
        "scalars": _scalars(source, run, datetime.fromisoformat(latest["time"]).timestamp()),
    }


def layers(source: Source, run: str) -> Record | None:
    """Return the heat map, which is large and changes less often than the rest."""
    records = source.records(run, lambda name: name.startswith((heat_map_tiles.GRADIENTS, "run")))
    latest = _latest_run(records)
    heat_map = heat_map_tiles.assemble(records, heat_map_tiles.GRADIENTS)
    return heat_map and _dated(
        heat_map | {"run_id": records[heat_map_tiles.GRADIENTS]["run_id"]}, latest
    )


def _latest_run(records: dict[str, Record]) -> Record:
    latest = records["run"]
    if latest["version"] > store.FORMAT_VERSION:
        raise store.NewerFormatError("This run", latest["version"], store.FORMAT_VERSION)
    return latest


def _dated(record: Record | None, latest: Record) -> Record | None:
    return record and record | {"earlier": record["run_id"] != latest["run_id"]}


def _findings(source: Source, run: str, logged: list[Record]) -> list[Record]:
    """Merge the events with the findings file, where ranks without a writer leave theirs."""
    placed = [(store.from_record(record), record["step"]) for record in logged]
    for content in source.stored_files(run, store.FINDINGS_FILE):
        stored = store.parse_lines(content, f"{run}/{store.FINDINGS_FILE}")
        placed += [(finding, finding.global_step or 0) for finding in stored]
    distinct: dict[tuple[Any, ...], Record] = {}
    for finding, step in sorted(placed, key=lambda pair: pair[0].time):
        key = finding.time, finding.rank, finding.cause, finding.summary
        distinct.setdefault(key, store.to_record(finding) | {"step": step})
    return list(distinct.values())


def _scalars(source: Source, run: str, began: float) -> Record:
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
