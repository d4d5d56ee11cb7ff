"""Reads event files directly, since TensorBoard keeps only a sample of a long run's scalars."""

import json
import struct
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from fsspec.core import url_to_fs
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.data.provider import ScalarDatum

from lightning_guard.findings.errors import GuardWarning
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME

Record = dict[str, Any]
Scalars = dict[str, list[ScalarDatum]]
# An event lies between its length with a checksum, and a checksum of its own.
_HEADER, _FOOTER_BYTES = struct.Struct("<QI"), 4
_CHARTED = ("guard/anomaly/gradient_norm_max", "guard/anomaly/unclipped_", "guard/clipping/")


def is_charted(tag: str) -> bool:
    """Say whether a scalar is one of our gradient norms, or may be a loss of the user's."""
    return tag.startswith(_CHARTED) or "loss" in tag.lower()


class EventFiles:
    """The event files of one directory. Each `read` goes on where the last one has ended."""

    def __init__(self, location: str) -> None:
        self._fs, self._path = url_to_fs(location)
        self._records: dict[str, tuple[float, int, bytes]] = {}  # time, step and JSON
        self._scalars: Scalars = defaultdict(list)
        self._offsets: dict[str, int] = {}
        self._lock = threading.Lock()  # TensorBoard answers each request in a thread

    def read(self) -> Scalars:
        """Take in the new events, and return all the scalars that are charted."""
        with self._lock:
            self._fs.invalidate_cache()
            sizes = {
                name: self._fs.size(name)
                for entry in self._fs.ls(self._path, detail=True)
                if entry["type"] != "directory"
                and "tfevents" in (name := entry["name"]).rpartition("/")[2]
            }
            if any(sizes.get(name, 0) < offset for name, offset in self._offsets.items()):
                self._records, self._scalars, self._offsets = {}, defaultdict(list), {}
            for name, size in sizes.items():
                if size > self._offsets.get(name, 0):
                    self._read_file(name, size)
            return {tag: _without_rewound(points) for tag, points in self._scalars.items()}

    def records(self) -> dict[str, Record]:
        """Return the latest record of each name that has been read, with its step."""
        records = {}
        for name, (_, step, text) in self._records.items():
            try:
                records[name] = json.loads(text) | {"step": step}
            except ValueError:
                _warn_of_damage(f"the event {name}")
        return records

    def _read_file(self, path: str, size: int) -> None:
        with self._fs.open(path, "rb") as file:
            file.seek(self._offsets.get(path, 0))
            for content in _contents(file, size):
                self._offsets[path] = file.tell()
                # Both kinds of our tags have "guard/", and most other events need no parsing.
                if b"guard/" not in content and b"loss" not in content[:256].lower():
                    continue
                try:
                    event = Event.FromString(content)
                except Exception:  # protobuf's own class, which is TensorBoard's to import
                    _warn_of_damage(f"an event of {path}")
                else:
                    self._keep(event)

    def _keep(self, event: Event) -> None:
        for value in event.summary.value:
            owner, _, name = value.tag.partition("/")
            if value.HasField("simple_value") and is_charted(value.tag):
                point = ScalarDatum(
                    step=event.step, wall_time=event.wall_time, value=value.simple_value
                )
                self._scalars[value.tag].append(point)
            elif owner == PLUGIN_NAME and event.wall_time >= self._records.get(name, (0,))[0]:
                self._records[name] = event.wall_time, event.step, b"".join(value.tensor.string_val)


def _warn_of_damage(what: str) -> None:
    warnings.warn(f"Skipped {what}: it is damaged.", GuardWarning, stacklevel=2)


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
