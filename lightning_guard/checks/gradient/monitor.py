"""The course of the check through one fit: what is still to be looked at, and on which batch."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from lightning_guard.checks.gradient.averaging.across_batches import Averaging
from lightning_guard.checks.gradient.averaging.real_step import Overflowed, Window, rank_mismatch
from lightning_guard.checks.gradient.batch_check import Examination, Loader
from lightning_guard.checks.gradient.probe.observer import TrainingStep
from lightning_guard.checks.gradient.settings import Settings
from lightning_guard.checks.gradient.verdict import CALL_VERIFY, Verdict, not_checked
from lightning_guard.engine.ranks import Ranks
from lightning_guard.findings import terminal
from lightning_guard.findings.outputs import Position, position_of
from lightning_guard.hosts.trainer.host import is_replicated, is_sharded, opaque_engine
from lightning_guard.hosts.trainer.private import is_accumulating
from lightning_guard.hosts.trainer.step import draws_batches_itself

_MOST_TRIES = 5
_MOST_OVERFLOWS = 40


class Schedule:
    """With several ranks, all take the same course, because all act on the same verdicts.

    Attributes:
        is_awake: The next batch needs a look.
        is_distributed: DDP averages the gradients.
        window: The optimizer step that is being watched.
    """

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        settings: Settings,
        every_n_steps: int | None,
        publish: Callable[[Verdict, Position | None], None],
        log: Callable[[Verdict], None],
    ) -> None:
        self.is_awake = True
        self.is_distributed = False
        self.window: Window | None = None
        self._trainer, self._ranks = trainer, ranks
        self._settings, self._every_n_steps = settings, every_n_steps
        self._publish, self._log = publish, log
        self._due_at: float = 0
        self._tries, self._seconds_spent = 0, 0.0
        self._accumulation = 1
        self._held: tuple[Verdict, Position] | None = None
        self._averaging: Averaging | None = None
        self._wants_window = self._wants_ranks = False
        self._has_noted_short_window = bool(trainer.fast_dev_run)  # type: ignore[attr-defined]
        self._parameters: list[nn.Parameter] = []
        self._compared: set[tuple[int, int, int]] = set()
        self._overflows = 0

    def epoch_started(self) -> None:
        self.is_awake = True
        self.is_distributed = self._ranks.world_size > 1 and is_replicated(self._trainer)
        if self.is_distributed:
            self._parameters = list(self._trainer.lightning_module.parameters())

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        trainer = self._trainer
        accumulation = trainer.accumulate_grad_batches
        if accumulation > 1 == self._accumulation:  # a scheduler can switch it on at any epoch
            self._accumulation, self._due_at = accumulation, 0
        is_new = batch_idx % accumulation == 0
        is_due = trainer.global_step >= self._due_at
        if is_due or self._averaging:
            examination = self._examination(batch, batch_idx)
            with terminal.progress("checking the gradient"):
                if is_due:
                    self._examine(examination, position_of(trainer, batch_idx))
                if self._averaging:
                    alarm = self._averaging.look(trainer, examination, is_new=is_new)
                    self._averaging = None if alarm or self._averaging.is_done else self._averaging
                    self._overrule(alarm, batch_idx)
        if is_new:
            self.close()  # a window stays open if its last batch had no loss
            if self._wants_window:
                self.window, self._wants_window = (
                    Window(trainer.lightning_module, self._ranks),
                    False,
                )
        self._release_if_complete()
        self.is_awake = self._due_at < math.inf or bool(self._averaging or self._wants_window)
        self.is_awake |= self.window is not None

    def backward_ended(self, window: Window) -> None:
        window.close()
        if not is_accumulating(self._trainer):
            self.window = None
            try:
                self._overrule(window.verdict(), self._trainer.fit_loop.batch_idx)
            except Overflowed:
                self._wants_window = self.is_awake = self._may_wait()
            self._release_if_complete()

    def about_to_step(self, optimizer: Optimizer) -> None:
        """Compare the ranks at each optimizer's first step with each set of trainable weights."""
        trainable = hash(tuple([parameter.requires_grad for parameter in self._parameters]))
        key = id(optimizer), len(optimizer.param_groups), trainable
        if key in self._compared:
            return
        module, wrapper = self._trainer.lightning_module, self._trainer.strategy.model
        own = getattr(wrapper, "parameters_to_ignore", ())  # declared as each rank's own
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        names = [name for name, p in module.named_parameters() if p in stepped and name not in own]
        try:
            self._overrule(
                rank_mismatch(module, names, self._ranks), self._trainer.fit_loop.batch_idx
            )
        except Overflowed:
            if self._may_wait():
                return
        self._compared.add(key)
        self._wants_ranks = False
        self._release_if_complete()

    def epoch_ended(self) -> None:
        trainer = self._trainer
        batches, full = trainer.fit_loop.batch_idx + 1, trainer.accumulate_grad_batches
        is_complete = trainer.is_last_batch or batches == trainer.num_training_batches
        if is_complete and (short := batches % full) and not self._has_noted_short_window:
            self._has_noted_short_window = True
            if not self._tries:
                self.release()
            summary = (
                f"The epoch's last optimizer step had {short} of {full} batches, and Lightning "
                f"still divides by {full}, so its gradient is {short / full:.0%} of the mean."
            )
            hint = f"If that matters, make the number of batches a multiple of {full}."
            self._publish(Verdict("short_window", summary, hint), None)

    def release(self) -> None:
        """Publish the note that was waiting for further batches."""
        held, self._held = self._held, None
        if held:
            self._publish(*held)

    def close(self) -> None:
        if self.window:
            self.window.close()
        self.window = None

    def _examine(self, examination: Examination, position: Position) -> None:
        if self._tries == 0:
            self.release()
        self._tries += 1
        obstacle = _lasting_obstacle(self._trainer)
        verdict = obstacle or self._common_verdict(examination)
        self._log(verdict)
        self._held = verdict, position
        if verdict.may_retry and self._tries < _MOST_TRIES:
            return
        self._tries, self._seconds_spent, self._due_at = 0, 0.0, math.inf
        if self._every_n_steps and (verdict.cause != "not_checked" or verdict.may_retry):
            self._due_at = self._trainer.global_step + self._every_n_steps
        is_averaged = self.is_distributed or self._trainer.accumulate_grad_batches > 1
        if is_averaged and not obstacle:
            self._wants_window = self._trainer.lightning_module.automatic_optimization
            self._wants_ranks = self.is_distributed
            self._compared.clear()
            if verdict.has_fixed_weights:
                self._averaging = Averaging(self._trainer, verdict, examination.traits)
        if not verdict.passed:
            self.release()

    def _common_verdict(self, examination: Examination) -> Verdict:
        """Return the gravest of the ranks' verdicts."""
        began = monotonic()
        own = examination.verdict(self._settings.max_seconds - self._seconds_spent)
        self._seconds_spent += monotonic() - began
        verdicts = self._ranks.gather(own)
        for rank, verdict in enumerate(verdicts):
            verdict.rank = rank
        gravest = max(verdicts, key=lambda v: (v.is_alarm, not v.passed, v.is_weighted))
        gravest.has_fixed_weights = all(verdict.has_fixed_weights for verdict in verdicts)
        return gravest

    def _overrule(self, alarm: Verdict | None, batch_idx: int) -> None:
        """Publish an alarm about the optimizer step, in place of the pass for its first batch."""
        if alarm is not None:
            if self._held and self._held[0].passed:
                alarm.table, self._held = self._held[0].table, None
            alarm.rank = alarm.rank or 0
            self._log(alarm)
            self._publish(alarm, position_of(self._trainer, batch_idx))

    def _may_wait(self) -> bool:
        self._overflows += 1
        return self._overflows < _MOST_OVERFLOWS

    def _release_if_complete(self) -> None:
        is_watching = self._averaging or self.window or self._wants_window or self._wants_ranks
        if not (self._tries or is_watching):
            self.release()

    def _examination(self, batch: Any, batch_idx: int) -> Examination:
        trainer = self._trainer
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return Examination(
            TrainingStep(trainer.lightning_module, batch_idx),
            batch,
            trainer.strategy.root_device,
            self._ranks,
            self._settings,
            _loader(trainer),
            scaler.get_scale() if scaler else 1.0,
            compares_with_cpu=trainer.local_rank == 0,
        )


def _lasting_obstacle(trainer: Trainer) -> Verdict | None:
    unsharded = "Call `verify_gradients` on the model in one process, before it is wrapped."
    if engine := opaque_engine(trainer):
        return not_checked(f"{engine} keeps the gradients to itself", unsharded)
    if is_sharded(trainer):
        return not_checked("ModelParallelStrategy shards the parameters", unsharded)
    if draws_batches_itself(trainer.lightning_module):
        return not_checked(
            "the step takes `dataloader_iter`, so a probe would use up data", CALL_VERIFY
        )
    return None


def _loader(trainer: Trainer) -> Loader:
    loader = trainer.train_dataloader
    if isinstance(loader, (dict, list, tuple)) and loader:
        loader = next(iter(loader.values() if isinstance(loader, dict) else loader))
    if not isinstance(loader, DataLoader):
        return Loader()
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return Loader(size if isinstance(size, int) else None, loader.collate_fn is default_collate)
