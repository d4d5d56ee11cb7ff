"""What a check may know of the training loop that it runs in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.run import Run
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase, Position
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Outputs

HookTime = Literal["after_backward", "between_steps", "between_epochs"]


class Parallelism(NamedTuple):
    """How the model is spread over the ranks.

    Attributes:
        is_replicated: DDP averages the gradients.
        unaveraged: The parameters that are declared as each rank's own.
        is_sharded: A forward pass gathers parameters, so no rank can run it alone.
        opaque_engine: "FSDP1", "DeepSpeed" or "XLA", which hide the gradients and allow no rerun.
        may_drift: As in local SGD, the replicas step alone and are only averaged now and then.
        data_rank: Ranks that hold parts of one model share it, and are meant to get one batch.
    """

    is_replicated: bool = False
    is_sharded: bool = False
    opaque_engine: str | None = None
    unaveraged: Container[str] = ()
    may_drift: bool = False
    data_rank: int = 0


class Damage(Protocol):
    """Whether the model holds NaN or Inf. All ranks agree on `is_known`; one may scan alone."""

    @property
    def is_known(self) -> bool: ...

    def is_found_here(self) -> bool: ...


class Host(ABC):
    """A training loop. It also sends the events of `Listener`.

    Attributes:
        optimizers: Those that update the module, including any that it keeps for itself.
        schedulers: The learning rate schedulers. Each has an `optimizer`.
        accumulation: How many batches make one update. Each loss is divided by it.
        is_exact: The batches and ranks of an update are weighted by their steps' counts.
        is_manual: The user's code runs backward and the optimizers, in the step or around it.
        edits_gradients: Code of the user's runs between a backward pass and the update.
        only_clips: That code is known to do no more than clip them by their norm.
        exposes_gradients: It sends `gradients_exposed` after each backward pass.
        evaluates_together: No rank evaluates without the others.
        may_validate: Training may pause for validation.
        overfits_on_purpose: A few batches are trained on over and over, to debug the model.
        hints: By reason or cause, a fix in this host's terms that replaces the rule's.
        weigh_next_loss: Registers a gradient hook on the next step's loss, to show what the loop
            multiplies that loss by before backward. It is `None` if the host never does so.
        objective: Tells the steps apart in a loop that has several, such as a GAN's two.
        reached: The optimizers whose gradients the latest backward pass has added to, if known.
        drawn_batches: How many batches a loop has taken from its loaders, used or not.
        loader_lag: How many batches the loader has yielded since the step's, if that is known.
        first_phase: "train" in a run that trains, even while it validates.
        batch_idx: The latest training batch's index in its epoch, and `total_batch_idx` in the run.
        is_accumulating: This training batch ends without an update.
        is_window_cut_short: A library, and not the user's code, forces an update after this batch.
        is_rehearsing: Lightning's sanity check is running.
        is_trial: The run is a `fast_dev_run`.
        is_stopping: The loop has been asked to stop.
        is_resumed: The run goes on from a checkpoint.
        planned_epochs: How many epochs training is set to last, if anything says so.
        progress: The share of the planned training that is done, likewise.
        loggers: Lightning's loggers on rank zero, and none on the other ranks.
        has_loggers: Rank zero has some.
        logger_step: The step under which loggers file this batch.
        log_every: The number of steps between two logging steps, or 0 if nothing is logged.
    """

    outputs: Outputs
    run: Run
    module: nn.Module
    device: torch.device
    optimizers: list[Optimizer]
    schedulers: list[Any]
    scaler: torch.amp.GradScaler | None
    parallelism: Parallelism
    rank: int
    local_rank: int
    world_size: int
    ranks_per_machine: int
    accumulation: int
    is_exact: bool
    is_manual: bool
    edits_gradients: bool
    exposes_gradients = False
    evaluates_together = may_validate = True
    overfits_on_purpose = only_clips = is_window_cut_short = False
    hints: Mapping[str, str] = {}
    weigh_next_loss: Callable[[Callable[[Tensor], None]], None] | None = None
    objective = drawn_batches = 0
    reached: list[Optimizer] | None = None
    loader_lag: int | None = 0
    first_phase: Phase
    phase: Phase
    epoch: int
    global_step: int
    batch_idx: int
    total_batch_idx: int
    is_accumulating: bool
    is_last_batch: bool
    is_rehearsing: bool
    is_trial: bool
    is_resumed: bool
    is_stopping = False
    planned_epochs: float | None
    progress: float | None
    saves_checkpoints: bool
    loggers: list[Any]
    has_loggers: bool
    logger_step: int
    log_every: int

    def position(self, batch_idx: int | None = None) -> Position:
        """Return where the run is now: in the batch with this index, or else between batches."""
        position = self.training_position()
        position["phase"], position["batch_idx"] = self.phase, batch_idx
        if self.phase != "train" or batch_idx is None:
            position["total_batch_idx"] = None
        return position

    def log_files(self) -> list[str]:
        """Return the names of the files that the loggers have written, once the call is over."""
        return self.outputs.log_files()

    def logged_metrics(self) -> Mapping[str, Any]:
        """Return the latest values that the user has logged, as checkpoints would monitor them."""
        return {}

    def users_hooks(self, when: HookTime) -> Iterator[Callable[..., Any]]:
        """Yield the user's methods that run at some time, and that a rerun leaves out."""
        return iter(())

    def remember_metrics(self) -> Callable[[], None]:
        """Return a function that takes back what the user logs from now on."""
        return do_nothing

    def checkpoints_guarded(self, damage: Damage) -> AbstractContextManager[None]:
        """Keep a checkpoint with damage from replacing a good one."""
        return nullcontext()

    def without_averaging(self, over: Literal["batches", "ranks"]) -> AbstractContextManager[None]:
        """Let a rerun believe that `accumulation` or `world_size` is 1."""
        return nullcontext()

    @abstractmethod
    def show(self, finding: Finding) -> None:
        """Hand a finding to the loggers that keep text, other than TensorBoard's."""

    @property
    def is_logging_step(self) -> bool:
        return bool(self.log_every) and (self.logger_step + 1) % self.log_every == 0

    @property
    def has_finite_epochs(self) -> bool:
        """Whether training goes through its data, and does not draw from it for ever."""
        return bool(self.epoch_length("train")) or self.expects_an_end("train")

    @abstractmethod
    def training_position(self) -> Position:
        """Return the position of the latest training batch. This is asked on every step."""

    @abstractmethod
    def new_ranks(self, check: str) -> Ranks:
        """Return a check's connection to the other ranks. All ranks must ask equally often."""

    @abstractmethod
    def training_step(self, batch_idx: int) -> Step:
        """Return the step that is about to run."""

    @abstractmethod
    def loaders(self, phase: Phase) -> Any:
        """Return a phase's loader, or its collection of loaders."""

    @abstractmethod
    def epoch_length(self, phase: Phase) -> int | None:
        """Return the batches in an epoch of a phase, if its loaders tell."""

    @abstractmethod
    def expects_an_end(self, phase: Phase) -> bool:
        """Say whether the run is set up as if epochs of unknown length do end."""

    @abstractmethod
    def seconds_left(self, per_step: float, epoch_length: int | None) -> float | None:
        """Return how long training will go on, or `None` if nothing says when it ends."""

    @abstractmethod
    def users_objects(self) -> Iterator[tuple[str, Any]]:
        """Yield by name what the user has handed to the loop, apart from the loaders."""

    @abstractmethod
    def own_objects(self) -> Iterator[tuple[str, Any]]:
        """Yield by name what the loop itself keeps."""

    @abstractmethod
    def log(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        """Take `guard/<part>/<name_with_unit>` values. `urgent` ones leave with this batch."""

    @abstractmethod
    def stopping(self) -> AbstractContextManager[None]:
        """End training after this batch. Stay in the context until it has ended."""

    @abstractmethod
    def end_evaluation(self) -> None:
        """End the running evaluation, from `evaluation_batch_ended`. This may raise."""

    @abstractmethod
    def save_checkpoint(self, path: str, ranks: Ranks) -> None:
        """Save on all ranks together. No other file may change."""
