"""Report the exception that ends a run, with the data behind it. It propagates unchanged."""

from dataclasses import replace
from typing import NamedTuple

from lightning_guard.checks.anomaly.explain.exception import (
    NO_SEARCH,
    exception_fault,
    is_from_backward,
    memory_in_words,
    message_of,
    step_fault,
)
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.loader_failure import dead_worker_fault, fetch_fault
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.compat.workers import describe_failures, failed_fetch, workers_signals
from lightning_guard.engine.batches.dataset_rows import Bookmark, rows_being_fetched
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.rerun.rerun import RerunOptions, weights_over_time
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.runner import Runner
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError, is_a_workers_death, is_out_of_memory
from lightning_guard.observe.batch_history import BatchHistory, IndexBounds
from lightning_guard.observe.worker_start import WorkerStarts


class _Raised(NamedTuple):
    """A step's exception, which the loop may yet catch. The object would keep activations alive."""

    error_id: int
    record: StepRecord | None
    rows: Bookmark | None


class Crashes:
    """Follows a call's exceptions. One that is explained by a NaN gets no second finding."""

    def __init__(self, runner: Runner, explainer: Explainer) -> None:
        self._runner, self._host, self._explainer = runner, runner.host, explainer
        self._history, self._bounds = BatchHistory(runner), IndexBounds(runner)
        workers = WorkerStarts(runner, lambda: describe_failures)
        self.monitors = self._history, self._bounds, workers
        self._raised: _Raised | None = None
        self._is_over = False

    def note(self, error: BaseException, record: StepRecord | None) -> None:
        """Note that a step has raised. Without a record, that needs no further finding."""
        # A loop's iterator is gone by the time that the exception has left the loop.
        self._raised = _Raised(id(error), record, self._explainer.rows.bookmark())

    def forget(self) -> None:
        self._raised = None

    def report(self, error: BaseException, open_batch: StepRecord | None) -> None:
        """Report the error that ends the run, perhaps in the open batch's backward pass."""
        is_over, self._is_over = self._is_over, True
        if is_over or isinstance(error, GuardError) or not isinstance(error, Exception):
            return
        # The other ranks then fail on their connections, which says nothing.
        with self._host.run.failing(error) as is_first:
            if is_first and (fault := self._explain(error, open_batch)):
                self._runner.report(fault, shared=False)  # and raise nothing in the error's place

    def _explain(self, error: Exception, open_batch: StepRecord | None) -> Fault | None:
        host, rows, raised = self._host, self._explainer.rows, self._raised
        if (signals := workers_signals(error.__traceback__)) or is_a_workers_death(error):
            return dead_worker_fault(error, signals, host.position())
        if failure := failed_fetch(error):
            return fetch_fault(error, failure, host.position(), rows_being_fetched(error))
        if raised and raised.error_id in map(id, (error, error.__cause__, error.__context__)):
            _, record, bookmark = raised
        elif open_batch and (is_from_backward(error) or is_out_of_memory(error)):
            record, bookmark = open_batch, None
        elif host.rank:  # rank zero may be killed before it can record why the run has ended
            summary = f"Rank {host.rank} raised {message_of(error)}"
            hint = "See that rank's traceback."
            return exception_fault(error, host.position(), summary, hint, "elsewhere")
        else:
            return None
        if record is None:
            return None
        earlier, explainer = self._history.shapes[record.step.name], self._explainer
        options = RerunOptions(weights=weights_over_time(record))
        with rows.as_at(bookmark), terminal.progress("looking for the samples that raise"):
            size, is_alone = explainer.loader_size(record), host.world_size > 1
            fault = step_fault(error, record, earlier, self._bounds.found, size, is_alone)
            fault = explainer.with_rows(fault, record)
            if NO_SEARCH in fault.facts and record.obstacle is None:
                # The run is over now, so the step may be traced with its outside effects dropped.
                traced = replace(options, error=type(error), is_broken=True)
                if from_a_value := explainer.lone_fault(record, traced):
                    return from_a_value
        if fault.reason == "out_of_memory":
            return fault.with_fact("Memory", memory_in_words(host))
        can_replay = record.step.is_training and not record.obstacle
        return explainer.with_bundle(fault, record, options, Ranks()) if can_replay else fault
