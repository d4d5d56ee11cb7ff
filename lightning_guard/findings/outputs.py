"""What the parts share during one Trainer's run: its id, its directory and its loggers."""

import json
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_guard.compat.tensors import write_summary
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.readback import HostCopy, Passenger
from lightning_guard.findings import events, store
from lightning_guard.findings.errors import is_ours, warn
from lightning_guard.findings.finding import Finding, Phase, utc_now
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import logger_step
from lightning_guard.hosts.trainer.scalars import Outbox

_RUNS: "weakref.WeakKeyDictionary[Trainer, Run]" = weakref.WeakKeyDictionary()


class Position(TypedDict, total=False):
    """The fields of a finding that say when."""

    phase: Phase | None
    epoch: int | None
    batch_idx: int | None
    total_batch_idx: int | None
    global_step: int | None
    rank: int | None


def phase_of(trainer: Trainer) -> Phase:
    if trainer.validating or trainer.sanity_checking:
        return "validation"
    if trainer.testing:
        return "test"
    return "predict" if trainer.predicting else "train"


def position_of(trainer: Trainer, batch_idx: int | None = None) -> Position:
    phase = phase_of(trainer)
    in_training_batch = phase == "train" and batch_idx is not None
    return Position(
        phase=phase,
        epoch=trainer.current_epoch,
        batch_idx=batch_idx,
        total_batch_idx=trainer.fit_loop.total_batch_idx if in_training_batch else None,
        global_step=trainer.global_step,
        rank=trainer.global_rank,
    )


def training_position(trainer: Trainer) -> Position:
    """Return the running training batch's position, quickly enough for every step."""
    # The hooks' own `batch_idx` lags by one when the step takes `dataloader_iter`.
    loop = trainer.fit_loop.epoch_loop
    return {
        "phase": "train",
        "epoch": trainer.current_epoch,
        "batch_idx": loop.batch_idx,
        "total_batch_idx": loop.total_batch_idx,
        "global_step": loop.global_step,
        "rank": trainer.global_rank,
    }


class Run:
    """The outputs of one Trainer. A failure to write costs one warning and never the run."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = weakref.proxy(trainer)
        self._failures: set[str] = set()
        self._lines: Counter[str] = Counter()
        self.scalars = Outbox(self._trainer, self.tolerating)
        self.id = trainer.strategy.broadcast(uuid.uuid4().hex[:12])
        # A list while some part reads from the device on every step, and takes these along.
        self.passengers: list[Passenger] | None = None
        self.began = utc_now()
        self.log_dir = str(trainer.default_root_dir)

    @classmethod
    def join(cls, trainer: Trainer) -> "Run":
        """Return the Trainer's run. This is a collective: call it from `setup` on every rank."""
        if trainer not in _RUNS:
            _RUNS[trainer] = cls(trainer)
        run = _RUNS[trainer]
        run.log_dir = run._find_log_dir()
        if trainer.is_global_zero:
            run._announce()
        return run

    @classmethod
    def of(cls, trainer: Trainer) -> "Run":
        """Return the run that `join` made, from any hook and on any single rank."""
        return _RUNS[trainer]

    def new_ranks(self, check: str) -> Ranks:
        """Return a check's line to the other ranks. All of them must ask equally often."""
        self._lines[check] += 1
        name = f"{self.id}/{check}/{self._lines[check]}"
        return Ranks(self._trainer.global_rank, self._trainer.world_size, name)

    def store(self, finding: Finding) -> None:
        """Write a finding to the file and, where this rank has a writer, to TensorBoard."""
        with self.tolerating(f"could not store findings in {self.log_dir}"):
            store.append_finding(self.log_dir, finding)
        self._write_event(lambda: events.finding_summary(finding))
        self.flush()

    def flush(self) -> None:
        """Flush TensorBoard's writer. `logger.save()` would write `hparams.yaml` too early."""
        with self.tolerating("could not write to TensorBoard"):
            for board in self._boards():
                board.experiment.flush()

    def fetch(self, numbers: Tensor) -> HostCopy | Passenger:
        """Start bringing a short vector to the host, without a sync of its own."""
        if self.passengers is None or numbers.is_cpu:
            return HostCopy(numbers)
        self.passengers.append(passenger := Passenger(numbers))
        return passenger

    @property
    def has_board(self) -> bool:
        return bool(self._boards())

    def record(self, name: str, record: Mapping[str, Any]) -> None:
        """Hand JSON to the Guard tab. A later record replaces an earlier one of the same name."""
        self._write_event(lambda: events.record_summary(name, {"run_id": self.id, **record}))

    @contextmanager
    def tolerating(self, failure: str) -> Iterator[None]:
        """Turn an exception into a warning, given once for each kind of `failure`."""
        try:
            yield
        except Exception as error:
            if not is_ours(error):
                raise
            if failure not in self._failures:
                self._failures.add(failure)
                warn(f"lightning_guard {failure}: {type(error).__name__}: {error}")

    def _find_log_dir(self) -> str:
        trainer = self._trainer
        folder = str(trainer.log_dir or trainer.default_root_dir)
        has_own_folder = lightning_classes("loggers.TensorBoardLogger") + lightning_classes(
            "loggers.CSVLogger"
        )
        if not trainer.loggers or isinstance(trainer.logger, has_own_folder):
            return folder
        if trainer.is_global_zero:  # the others may not know the run's name
            with self.tolerating("could not ask the logger for its run"):
                if isinstance(name := trainer.logger.version, str) and name:
                    folder = store.own_log_dir(folder, name)
        return trainer.strategy.broadcast(folder)

    def _announce(self) -> None:
        """Mark this run as the directory's latest, so that a clean run hides older findings."""
        marker = {"version": store.FORMAT_VERSION, "run_id": self.id, "time": self.began}
        self.record("run", marker)
        # An unwritable directory is worth a message only once a finding is lost.
        with suppress(Exception):
            # Without a logger the directory is the user's own: leave nothing in it needlessly.
            if self._trainer.loggers or store.has_findings(self.log_dir):
                fs, path = store.prepare(self.log_dir, store.RUN_FILE)
                fs.pipe_file(path, json.dumps(marker).encode())

    def _boards(self) -> list[Any]:
        if not self._trainer.is_global_zero:
            return []
        kinds = lightning_classes("loggers.TensorBoardLogger")
        return [logger for logger in self._trainer.loggers if isinstance(logger, kinds)]

    def _write_event(self, summary: Callable[[], Any]) -> None:
        with self.tolerating("could not write to TensorBoard"):
            for board in self._boards():
                write_summary(board.experiment, summary(), logger_step(self._trainer))
