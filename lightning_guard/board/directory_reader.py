"""Reads what a run wrote straight from its directory, without a TensorBoard server."""

import json
import math
import struct
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from fsspec.core import url_to_fs
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.data.provider import ScalarDatum

from lightning_guard.board.event_reader import MOST_POINTS, Record
from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.run_status import RunStatus
from lightning_guard.findings.stored_run import log_files, read_run
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME

# An event lies between its length with a checksum, and a checksum of its own.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4


class Directory:
    """A `Reader` of one run directory. It warns of whatever it has to skip.

    Raises:
        FileNotFoundError: No guarded run has left anything there.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._fs, self.path = url_to_fs(location)
        self._fs.invalidate_cache()
        self._records: dict[str, tuple[float, int, bytes]] = {}
        self._scalars: dict[str, list[ScalarDatum]] = defaultdict(list)
        for entry in self._fs.ls(self.path, detail=True):
            if entry["type"] != "directory" and "tfevents" in entry["name"].rpartition("/")[2]:
                self._read_events(entry["name"])
        self.has_events = bool(self._records)
        self._latest = self._latest_run()

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]:
        return self._logged(wanted) | ({"run": self._latest} if wanted("run") else {})

    def scalars(self, run: str, prefixes: tuple[str, ...]) -> dict[str, list[ScalarDatum]]:
        return {
            tag: _thinned(_without_rewound(points), keep_peaks="_max" in tag)
            for tag, points in self._scalars.items()
            if tag.startswith(prefixes)
        }

    def stored_files(self, run: str, name: str) -> Iterator[bytes]:
        if self._fs.isfile(path := f"{self.path}/{name}"):
            yield self._fs.cat_file(path)

    def log_files(self, run: str) -> list[str]:
        return log_files(self._location)

    def _logged(self, wanted: Callable[[str], bool]) -> dict[str, Record]:
        records = {}
        for name, (_, step, text) in self._records.items():
            try:
                if wanted(name):
                    records[name] = json.loads(text) | {"step": step}
            except ValueError:
                _skip(f"the event {name}", "it is damaged")
        return records

    def _read_events(self, path: str) -> None:
        with self._fs.open(path, "rb") as file:
            for content in _contents(file, self._fs.size(path)):
                if b"guard/" not in content:  # both kinds of our tags have it
                    continue
                try:
                    event = Event.FromString(content)
                except Exception:  # protobuf's own class, which is TensorBoard's to import
                    _skip(f"an event of {path}", "it is damaged")
                else:
                    self._keep(event)

    def _keep(self, event: Event) -> None:
        for value in event.summary.value:
            owner, _, name = value.tag.partition("/")
            if owner == "guard" and value.HasField("simple_value"):
                point = ScalarDatum(
                    step=event.step, wall_time=event.wall_time, value=value.simple_value
                )
                self._scalars[value.tag].append(point)
            elif owner == PLUGIN_NAME and event.wall_time >= self._records.get(name, (0,))[0]:
                self._records[name] = event.wall_time, event.step, b"".join(value.tensor.string_val)

    def _latest_run(self) -> Record:
        logged = map(RunStatus.from_record, self._logged("run".__eq__).values())
        run = read_run(self._location, logged)
        for message in run.unreadable:
            warnings.warn(message, GuardWarning, stacklevel=2)
        if run.status is None:
            raise FileNotFoundError(f"{self.path} holds no findings and no guarded run.")
        return run.status.to_record()


def _contents(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield each whole event. TensorBoard's own reader checks sums in Python, which takes long."""
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        length, _ = _HEADER.unpack(header)
        if file.tell() + length + _FOOTER_BYTES > size:  # the run is writing, or was killed
            return
        yield file.read(length + _FOOTER_BYTES)[:length]


def _without_rewound(points: list[ScalarDatum]) -> list[ScalarDatum]:
    """As in TensorBoard, a point erases those that were logged earlier at its step or beyond."""
    kept: list[ScalarDatum] = []
    for point in sorted(points, key=lambda point: point.wall_time):
        while kept and kept[-1].step >= point.step:
            kept.pop()
        kept.append(point)
    return kept


def _thinned(points: list[ScalarDatum], *, keep_peaks: bool) -> list[ScalarDatum]:
    """Keep the last point of each group; of maxima, with the group's largest value."""
    stride, kept = math.ceil(len(points) / MOST_POINTS), []
    for start in range(0, len(points), stride):
        group = points[start : start + stride]
        last = group[-1]
        value = float(np.fmax.reduce([p.value for p in group])) if keep_peaks else last.value
        kept.append(ScalarDatum(step=last.step, wall_time=last.wall_time, value=value))
    return kept


def _skip(what: str, reason: str) -> None:
    warnings.warn(f"Skipped {what}: {reason}.", GuardWarning, stacklevel=2)
