"""Reads what a run wrote, through TensorBoard's data provider, which serves both loaders."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tensorboard.context import RequestContext
from tensorboard.data.provider import RunTagFilter
from tensorboard.plugins.base_plugin import TBContext

from lightning_guard.board.event_files import EventFiles, Record, Scalars, is_charted
from lightning_guard.findings.tensorboard_events import PLUGIN_NAME

MOST_POINTS = 1000
# `name:path` in `--logdir_spec`, as opposed to a URL, a drive letter or a path with a colon.
_NAMED_PATH = re.compile(r"(?![A-Za-z]:\\)([^/:][^:]*):(?!//)(.*)")
_files_of = lru_cache(maxsize=8)(EventFiles)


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

    def records(
        self, runs: Collection[str] | None, wanted: Callable[[str], bool]
    ) -> dict[str, dict[str, Record]]:
        """Return for some runs, or for all, the latest of each wanted record with its step.

        The runs are asked for at once, since the fast loader takes about 45 ms for any answer.

        Args:
            wanted: Is given the part of a record's name before any slash.
        """
        provider = self._context.data_provider
        listed = set().union(*self._ask(provider.list_tensors, runs, None).values())
        if not (tags := [tag for tag in listed if wanted(tag.split("/")[1])]):
            return {}
        return {
            run: {
                tag.partition("/")[2]: json.loads(point.numpy.item()) | {"step": point.step}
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
            for directory in self.directories(run):
                with suppress(Exception):  # this process may be unable to open it
                    scalars = scalars | _files_of(directory).read()
        return scalars

    def directories(self, run: str) -> Iterator[str]:
        """Yield each path or URL that a run's name may stand for."""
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
