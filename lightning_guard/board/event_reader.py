"""Reads what a run wrote, through TensorBoard's data provider, which serves both loaders."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Protocol

from fsspec.core import url_to_fs
from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter, ScalarDatum
from tensorboard.plugins.base_plugin import TBContext

from lightning_guard.findings.stored_run import log_files
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME

Record = dict[str, Any]
MOST_POINTS = 1000
_PREFIX = f"{PLUGIN_NAME}/"
# `name:path` in `--logdir_spec`, as opposed to a URL, a drive letter or a path with a colon.
_NAMED_PATH = re.compile(r"(?![A-Za-z]:\\)([^/:][^:]*):(?!//)(.*)")


class Reader(Protocol):
    """What the views of one run need."""

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]: ...

    def scalars(self, run: str, prefixes: tuple[str, ...]) -> dict[str, list[ScalarDatum]]: ...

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
        return f"{_PREFIX}run" in self._tags(run)

    def records(self, run: str, wanted: Callable[[str], bool]) -> dict[str, Record]:
        """Return the last record of each wanted name, with the step at which it was logged."""
        tags = [tag for tag in self._tags(run) if wanted(tag.removeprefix(_PREFIX))]
        if not tags:
            return {}
        read = self._ask(self._context.data_provider.read_tensors, [run], tags, downsample=1)
        return {
            tag.removeprefix(_PREFIX): json.loads(point.numpy.item()) | {"step": point.step}
            for tag, points in read.get(run, {}).items()
            for point in points
        }

    def scalars(self, run: str, prefixes: tuple[str, ...]) -> dict[str, list[ScalarDatum]]:
        provider = self._context.data_provider
        listed = self._ask(provider.list_scalars, [run], None, "scalars").get(run, {})
        if not (tags := [tag for tag in listed if tag.startswith(prefixes)]):
            return {}
        read = self._ask(provider.read_scalars, [run], tags, "scalars", downsample=MOST_POINTS)
        return read.get(run, {})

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

    def _tags(self, run: str) -> Collection[str]:
        return self._ask(self._context.data_provider.list_tensors, [run], None).get(run, {})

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
