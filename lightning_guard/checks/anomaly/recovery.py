"""Get a run back to a good state: by a rollback, or by a checkpoint to resume from."""

import math
from dataclasses import replace
from functools import partial

from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.batch_state import TrainingState
from lightning_guard.checks.anomaly.ending import ending
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.hints import hint_for
from lightning_guard.compat.limits import free_memory
from lightning_guard.engine.runner import Runner
from lightning_guard.remedies.backoff import Backoff
from lightning_guard.remedies.rollback import KeptState, state_bytes
from lightning_guard.remedies.skip import clear_gradients

STATES_KEPT = 2
"""One is not enough, since the latest may be from after the trouble began."""
LEAST_UPDATES_APART, MOST_UPDATES_APART = 25, 500
BYTES_PER_UPDATE = 4e6
"""A larger state is copied less often, so that copying takes about 2 ms an update."""
SHARE_OF_MEMORY = 0.5
_HINT = "To avoid this, lower the learning rate, warm up for longer or set gradient_clip_val."


class Recovery:
    """Keeps copies of the state, and goes back to one. Doing either is a collective."""

    def __init__(self, runner: Runner, state: TrainingState) -> None:
        self._runner, self._host, self._ranks = runner, runner.host, runner.ranks
        self._training, self._policy, self._counts = state, state.policy, state.reporter.counts
        self._is_on, self._made = "rollback" in state.policy.actions, 0
        self._states: list[KeptState] = []
        self._flaws: set[str] | None = None
        self._backoff: Backoff | None = None
        self._due = 0 if self._is_on and not self._host.parallelism.opaque_engine else math.inf
        runner.cleanup.callback(self._states.clear)
        if not self._host.is_resumed:
            self._counts.lr_factor = 1.0
        if self._counts.lr_factor != 1:
            self._start_backoff()
        self._host.run.follow_ending(partial(ending, state))

    def is_due(self, step: int) -> bool:
        return step >= self._due

    def idle_updates(self, step: int) -> float:
        """Return how many updates after this step need neither a copy nor a lowered rate."""
        return 0 if self._backoff else self._due - step - 1

    def keep(self) -> None:
        """Copy the state, unless the loss is rising.

        The next copy is due after a number of updates and not of seconds, so that a seeded run
        always recovers in the same way.
        """
        host, step = self._host, self._host.global_step
        self._due = step + LEAST_UPDATES_APART
        if any(history.curve.is_rising for history in self._training.histories.values()):
            return
        size, state = 0, None
        with host.outputs.tolerating("could not keep a state to roll back to"):
            size = state_bytes(host)
            if size <= SHARE_OF_MEMORY * free_memory() / host.ranks_per_machine:
                del self._states[: 1 - STATES_KEPT]
                state = KeptState(host, next(reversed(self._states), None))
                self._flaws = state.flaws if self._flaws is None else self._flaws
        if not self._ranks.any(not (state and state.flaws <= (self._flaws or set()))):
            assert state is not None
            self._states.append(state)
        apart = max(min(step // 10, MOST_UPDATES_APART), size / BYTES_PER_UPDATE)
        self._due = max(self._due, step + self._ranks.reduce(apart, max))

    def before_update(self, optimizer: Optimizer) -> None:
        if self._backoff is not None:
            self._backoff.before_update(optimizer)

    def recover(self, fault: Fault) -> Fault:
        """Roll back if that is the fault's action, and save a checkpoint if the run is to raise."""
        if self._is_on and fault.hint:  # the usual hint recommends rollbacks
            fault = replace(fault, hint=fault.hint.replace(hint_for("divergence"), _HINT))
        if fault.action == "rollback":
            fault = self._roll_back(fault)
        return self._with_checkpoint(fault) if fault.action == "raise" else fault

    def _roll_back(self, fault: Fault) -> Fault:
        if self._made >= self._policy.max_rollbacks:
            return fault.as_error("Rollback", f"None is left: `max_rollbacks` is {self._made}.")
        if (step := self._restore(fault)) is None:
            return fault.as_error("Rollback", "No earlier state that would mend this is kept.")
        self._made += 1
        self._counts.count_rollback(fault.position["global_step"] or 0, step)
        what = f"the run goes on with the weights and the optimizer of global step {step}"
        fault = fault.as_warning("Rollback", f"Number {self._made}: {what}.", "rollback")
        if fault.cause == "divergence" and self._policy.lr_backoff != 1:
            backoff = self._backoff or self._start_backoff()
            backoff.lower(self._policy.lr_backoff)
            self._counts.lr_factor = backoff.factor
            rate = f"The learning rate is now {backoff.factor:.3g} times the scheduled one."
            fault = fault.with_fact("New rate", rate)
        return fault

    def _with_checkpoint(self, fault: Fault) -> Fault:
        """Save the present state if the fault has left it good, or else a kept one."""
        host, outputs = self._host, self._host.outputs
        if not host.saves_checkpoints:
            return fault
        path = f"{outputs.log_dir}/guard/checkpoints/{outputs.run_id}-step{host.global_step}.ckpt"
        saved = None
        with outputs.tolerating(f"could not save a checkpoint to {path}"):
            step: int | None = host.global_step
            if fault.is_in_state or self._ranks.any(self._training.weights.is_damaged_here()):
                step = self._restore(fault)
            if step is not None:
                host.save_checkpoint(path, self._ranks)
                resume = f"From {path}, with the weights of global step {step}."
                saved = fault.with_fact("Resume", resume, checkpoint=path)
        return self._ranks.first(saved) or fault

    def _restore(self, fault: Fault) -> int | None:
        if not self._states:
            return None
        if fault.stage == "state" and not self._states[0].holds(self._host.module, fault.place):
            return None
        began = (fault.position["global_step"] or 0) if fault.began_at is None else fault.began_at
        while len(self._states) > 1 and self._states[-1].step > began:
            self._states.pop()
        state = self._states[-1]
        state.restore(self._host)
        clear_gradients(self._host.optimizers)
        self._due = max(self._due, self._host.global_step + LEAST_UPDATES_APART)
        self._training.go_back_to(state.step)
        return state.step

    def _start_backoff(self) -> Backoff:
        self._backoff = Backoff(self._host, self._counts.lr_factor)
        self._runner.cleanup.enter_context(self._backoff.kept_by_schedulers())
        return self._backoff
