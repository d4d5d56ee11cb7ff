"""Wire the watches into one `fit`, `validate`, `test` or `predict`.

Callback hooks do not come close enough to the step: the module's own hooks run in between, LBFGS
steps many times a batch, and an exception skips them. So the strategy's steps are wrapped.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.evaluation import EvaluationBatch, EvaluationWatch
from lightning_guard.checks.anomaly.detect.training import TrainingWatch
from lightning_guard.checks.anomaly.detect.vitals import announce_failure
from lightning_guard.checks.anomaly.detect.weight_scan import DamageWatch
from lightning_guard.checks.anomaly.explain.explainer import Investigator, Limits
from lightning_guard.checks.anomaly.fault_counts import Ledger
from lightning_guard.checks.anomaly.policy import Policy, Respond
from lightning_guard.checks.anomaly.response import Response
from lightning_guard.compat.patching import kept_out_of_copies, replaced, wrapped
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.outputs import Run
from lightning_guard.hosts.trainer.checkpoint_gate import CheckpointGate
from lightning_guard.hosts.trainer.drop_update import droppable_step
from lightning_guard.hosts.trainer.step import optimizers_of

_EVALUATION_HOOKS = ("validation_step", "test_step", "predict_step")
_REFUSALS = (ValueError, RuntimeError, AssertionError, ArithmeticError)


class Watch:
    """Everything that the locator holds during a run.

    The ranks reduce once at each test of a training batch. When those tests fall is decided here,
    from Lightning's calls alone, so that a rank on which the rest has failed still knows it.

    Args:
        safely: Calls a function of ours so that its failure cannot end the run.
    """

    training: TrainingWatch  # exists from `begin_training` on

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        ranks: Ranks,
        ledger: Ledger,
        policy: Policy,
        limits: Limits,
        respond: Respond,
        safely: Callable[..., None],
    ) -> None:
        self._trainer = trainer
        self._module = module
        self._ranks = ranks
        self._ledger = ledger
        self._policy = policy
        self._respond = respond
        self._safely = safely
        self._recorder = Recorder(
            module, budget_bytes=limits.max_snapshot_bytes, rerun=limits.rerun
        )
        self._investigator = Investigator(trainer, module, ranks, ledger, limits, respond)
        self.evaluation = EvaluationWatch(trainer, module, self._recorder, self._investigator)
        self._overrides = ExitStack()
        self._gate: CheckpointGate | None = None
        self._host_batch: dict[str, torch.Tensor] = {}
        self._is_training = self._is_in_lightnings_update = False
        self._is_in_batch = self._has_stepped = self._is_untested = False
        self._leave: Callable[[], None] | None = None
        self._is_automatic = module.automatic_optimization
        self._tests_in_callback_hook = not (
            self._is_automatic and is_overridden(module, "on_before_optimizer_step")
        )
        self._has_flushed_an_epoch = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        with self._overrides as stack:
            stack.enter_context(self._investigator.rows.installed())
            for hook in _EVALUATION_HOOKS:
                stack.enter_context(wrapped(strategy, hook, partial(self._evaluation_step, hook)))
            if strategy.root_device.type != "cpu":
                stack.enter_context(wrapped(strategy, "batch_to_device", self._transfer))
            try:
                yield
            finally:
                if self._gate is not None:
                    self._gate.close()

    def leave_with_the_others(self, leave: Callable[[], None]) -> None:
        """After a failure, call `leave` once the other ranks no longer wait for this one."""
        if self._is_training and self._ranks.world_size > 1:
            self._leave = leave
        else:
            leave()

    def begin_training(self) -> None:
        trainer, module, stack = self._trainer, self._module, self._overrides
        damage = DamageWatch(trainer, module, self._ranks, self._policy, self._respond)
        response = Response(
            trainer, module, self._investigator, damage, self._ledger, self._policy, self._respond
        )
        self.training = TrainingWatch(trainer, module, self._recorder, response)
        stack.enter_context(replaced(Run.of(trainer), "passengers", []))
        self._gate = CheckpointGate(trainer, damage, self.training.has_poisoned_a_buffer)
        stack.enter_context(wrapped(trainer.strategy, "training_step", self._training_step))
        if self._policy.drops_batches or not self._is_automatic:
            stack.enter_context(wrapped(trainer.precision_plugin, "optimizer_step", self._update))
        if self._is_automatic:
            self._follow_hooks_of_module()
        else:
            stack.enter_context(wrapped(trainer.strategy, "backward", self._manual_backward))
            for optimizer in optimizers_of(module):
                stack.callback(optimizer.register_step_pre_hook(self._before_any_update).remove)
        self._ranks.gather(None)  # raises if some rank has not come this far
        self._is_training = True

    def begin_batch(self) -> None:
        self._is_in_batch = True
        self._safely(self.training.begin_batch)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._tests_in_callback_hook:
            self._test_update(self.training.before_update, optimizer)

    def end_batch(self) -> None:
        if self._is_untested:  # it only accumulated
            self._test(self.training.after_accumulating)
        self._is_in_batch = self._has_stepped = False
        self._safely(self.training.end_batch)

    def end_epoch(self) -> None:
        self._change_phase()
        if not self._has_flushed_an_epoch:
            self._has_flushed_an_epoch = True
            self.flush()

    def end_training(self) -> None:
        self.training.damage.scan()  # reports what no scan has seen yet
        self.flush()

    def begin_evaluation(self) -> None:
        self._change_phase()
        is_ruined = self._is_training and self.training.damage.is_ruined()
        self.evaluation.begin_loop(is_pointless=is_ruined)

    def end_evaluation(self) -> None:
        self._recorder.forget()
        self._ranks.raise_if_failed()

    def flush(self) -> None:
        if self._is_training:
            self.training.scalars.flush()

    def leave_checkpoints_guarded(self) -> None:
        """Let the gate outlive us: a checkpoint may still be saved because of the exception."""
        if self._is_training:
            self.training.damage.close()
        self._gate = None

    def _follow_hooks_of_module(self) -> None:
        """These hooks come after all callbacks', and may make or mend a NaN."""
        module, stack = self._module, self._overrides
        tests = {
            "on_before_optimizer_step": self.training.before_update,
            "configure_gradient_clipping": self.training.after_custom_clipping,
        }
        own = {hook: test for hook, test in tests.items() if is_overridden(module, hook)}
        if own:
            stack.enter_context(kept_out_of_copies(module))
        for hook, test in own.items():
            stack.enter_context(wrapped(module, hook, partial(self._test_after, test)))

    def _change_phase(self) -> None:
        self._recorder.forget()
        self._investigator.rows.release_replaced_loaders()
        if self._is_training:
            self.training.pause()
            if self._ranks.world_size > 1 and self._trainer.checkpoint_callbacks:
                self.training.damage.scan()  # now, since no rank may wait for another to save

    def _test(self, work: Callable[..., None], *args: Any) -> None:
        """Run work in which the ranks reduce exactly once."""
        self._is_untested, reductions = False, self._ranks.reductions
        self._safely(work, *args)
        if self._leave is not None and self._ranks.reductions == reductions:
            announce_failure(self._trainer.strategy.root_device, self._ranks)
            self._leave()

    def _test_update(self, work: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        if self._has_stepped:  # otherwise some hook makes this update on its own
            self._test(work, optimizer)

    def _transfer(self, transfer: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning may move a custom batch in place, so the host's tensors are listed first.
        self._safely(self._list_host_batch, batch)
        return transfer(batch, *args, **kwargs)

    def _list_host_batch(self, batch: Any) -> None:
        self._host_batch = tensor_leaves(batch)

    def _training_step(self, step: Callable[..., Any], *args: Any) -> Any:
        if not self._is_in_batch:  # the Tuner is stepping, with the callbacks taken out
            return step(*args)
        training = self.training
        self._has_stepped = self._is_untested = True
        self._safely(training.before_step, args, self._host_batch)
        try:
            output = step(*args)
        except _REFUSALS as error:
            if _may_come_from_a_nan(error):
                self._safely(training.explain_exception, error)
            raise
        if self._is_automatic:
            self._safely(training.after_step, output)
        elif self._is_untested:
            self._test(training.after_manual_step, output, True)
        else:
            self._safely(training.after_manual_step, output, False)
        return output

    def _manual_backward(
        self, backward: Callable[..., Any], loss: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        self._is_untested |= self._is_in_batch
        self._safely(self.training.before_manual_backward, loss)
        result = backward(loss, *args, **kwargs)
        self._safely(self.training.after_manual_backward)
        return result

    def _update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_is_in_lightnings_update", True):
            return droppable_step(self._trainer, self._module, step, *args, **kwargs)

    def _before_any_update(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        has_closure = kwargs.get("closure") or any(map(callable, args))
        if not (self._is_in_lightnings_update or has_closure):
            self._test_update(self.training.before_raw_update, optimizer)

    def _test_after(
        self, test: Callable[..., None], hook: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        hook(*args, **kwargs)
        self._test_update(test, args[0] if args else kwargs["optimizer"])

    def _evaluation_step(self, hook: str, step: Callable[..., Any], *args: Any) -> Any:
        batch, self.evaluation.batch = self.evaluation.batch, None
        if batch is None:
            return step(*args)
        self._safely(self.evaluation.before_step, batch, hook, args, self._host_batch)
        with self.evaluation.collecting_logged_values(batch):
            output = step(*args)
        self._safely(self._judge_evaluation, batch, output)
        return output

    def _judge_evaluation(self, batch: EvaluationBatch, output: Any) -> None:
        if finding := self.evaluation.after_step(batch, output):
            self._respond(finding, "warn", shared=False)


def _may_come_from_a_nan(error: Exception) -> bool:
    return not isinstance(error, (GuardError, torch.OutOfMemoryError, RecursionError))
