"""Reads what a run wrote, through TensorBoard's data provider, which serves both loaders."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

from fsspec.core import url_to_fs
from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import TBContext

from lightning_guard.board.event_files import EventFiles, Scalars, is_charted
from lightning_guard.findings.stored_run import log_files
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME

Record = dict[str, Any]
MOST_POINTS = 1000
_PREFIX = f"{PLUGIN_NAME}/"
# `name:path` in `--logdir_spec`, as opposed to a URL, a drive letter or a path with a colon.
_NAMED_PATH = re.compile(r"(?![A-Za-z]:\\)([^/:][^:]*):(?!//)(.*)")
_files_of = lru_cache(maxsize=8)(EventFiles)


class Reader(Protocol):
    """What the views of one run need."""

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]: ...

    def scalars(
        self,
        run: str,
    ) -> Scalars: ...

    def stored_files(self, run: str, name: str) -> Iterator[bytes]: ...

    def log_files(self, run: str) -> list[str]: ...


class EventSource:
    """One request's view of the log directory."""

    def __init__(self, context: TBContext, request: RequestContext, experiment: str) -> None:
        self._context = context
        self._request = request
        self._experiment = experiment

    def all_runs(self) -> list[str]:
        listed = self._context.data_provider.list_runs(
            self._request, experiment_id=self._experiment
        )
        return [run.run_name for run in listed]

    def start_times(self) -> dict[str, str]:
        """Return, for each run directory with our data, when its latest run began."""
        tag = f"{_PREFIX}run"
        read = self._ask(self._context.data_provider.read_tensors, None, [tag], downsample=1)
        points = ((run, point) for run in read for point in read[run].get(tag, ()))
        return {run: str(json.loads(point.numpy.item()).get("time")) for run, point in points}

    def has_run(self, run: str) -> bool:
        listed = self._ask(self._context.data_provider.list_tensors, [run], None)
        return f"{_PREFIX}run" in listed.get(run, {})

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]:
        """Return the last record of each wanted name, with the step at which it was logged."""
        return self.records_by_run([run], wanted).get(run, {})

    def records_by_run(
        self, runs: Collection[str], wanted: Callable[[str], bool]
    ) -> dict[str, dict[str, Record]]:
        """Ask for all runs at once, since the fast loader takes about 45 ms for any answer."""
        provider = self._context.data_provider
        listed = {
            tag for tags in self._ask(provider.list_tensors, runs, None).values() for tag in tags
        }
        if not (tags := [tag for tag in listed if wanted(tag.removeprefix(_PREFIX))]):
            return {}
        return {
            run: {
                tag.removeprefix(_PREFIX): json.loads(point.numpy.item()) | {"step": point.step}
                for tag, points in series.items()
                for point in points
            }
            for run, series in self._ask(provider.read_tensors, runs, tags, downsample=1).items()
        }

    def scalars(self, run: str) -> Scalars:
        """Return those that are charted. Of a long run TensorBoard has kept only a sample."""
        provider = self._context.data_provider
        listed = self._ask(provider.list_scalars, [run], None, "scalars").get(run, {})
        if not (tags := list(filter(is_charted, listed))):
            return {}
        read = self._ask(provider.read_scalars, [run], tags, "scalars", downsample=MOST_POINTS)
        scalars: Scalars = read.get(run, {})
        # A full sample has `MOST_POINTS`, less those that a resumed run has erased.
        if any(len(points) > MOST_POINTS // 2 for points in scalars.values()):
            for directory in self._directories(run):
                with suppress(Exception):  # as in `stored_files`
                    scalars = scalars | _files_of(directory).read()
        return scalars

    def stored_files(self, run: str, name: str) -> Iterator[bytes]:
        """Yield a file of the run's directory, if this process can read it."""
        for directory in self._directories(run):
            # Missing files, missing file system packages and refusals all mean the same here.
            with suppress(Exception):
                fs, root = url_to_fs(directory)
                fs.invalidate_cache()
                yield fs.cat_file(f"{root}/{name}")

    def log_files(self, run: str) -> list[str]:
        names = []
        for directory in self._directories(run):
            with suppress(Exception):
                names += log_files(directory)
        return names

    def _directories(self, run: str) -> Iterator[str]:
        spec = getattr(self._context.flags, "logdir_spec", "")
        for root in spec.split(",") if spec else [self._context.logdir]:
            inside = run.replace(os.sep, "/")
            if spec and (named := _NAMED_PATH.fullmatch(root)):
                if not inside.startswith(f"{named[1]}/"):
                    continue
                root, inside = named[2], inside.removeprefix(f"{named[1]}/")
            if root:
                yield root if inside == "." else f"{root.rstrip('/')}/{inside}"

    def _ask(
        self,
        method: Callable[..., Any],
        runs: Collection[str] | None,
        tags: Collection[str] | None,
        plugin: str = PLUGIN_NAME,
        **options: int,
    ) -> Any:
        return method(
            self._request,
            experiment_id=self._experiment,
            plugin_name=plugin,
            run_tag_filter=RunTagFilter(runs=runs, tags=tags),
            **options,
        )
