"""Our clipping, written as wrappers around three methods of any precision plugin."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_guard.compat.compiled import uncompiled
from lightning_guard.compat.patching import Method
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.engine.options import at_least
from lightning_guard.findings.errors import GuardWarning, warn
from lightning_guard.hosts.precision.logbook import Logbook
from lightning_guard.hosts.trainer.host import clips_itself
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import log_every
from lightning_guard.remedies.clipping.functional import clip_grad_norm_, clip_grad_value_
from lightning_guard.remedies.clipping.group_rules import (
    LIMIT,
    ClippingRule,
    Portion,
    algorithm_named,
    group_rules,
    portions,
)
from lightning_guard.remedies.clipping.metrics import Tally, norm_reading
from lightning_guard.remedies.clipping.sparse import (
    has_sparse_gradient,
    stand_in,
    sum_duplicates_,
    unshare_,
)
from lightning_guard.remedies.clipping.unscale import active_scaler, scale_left_in, unscaled


class Clipper:
    """Clips for one plugin. Each wrapper takes the method that it stands in for first.

    Under manual optimization the wrappers run inside `training_step`, which may be compiled.

    Args:
        strict: Refuse a negative limit. Lightning reads one as no limit, and a callback must not
            end a run that works without it.
    """

    def __init__(self, plugin: Any, *, strict: bool) -> None:
        self._plugin = plugin
        self._strict = strict
        self._logbook: Logbook | None = None
        self._warned = False

    def begin(
        self, trainer: Trainer, optimizers: Sequence[Optimizer], *, log_first_step: bool
    ) -> None:
        """Check the limits and start logging. The Trainer's host must exist."""
        rule = self._rule(trainer.gradient_clip_val or 0, trainer.gradient_clip_algorithm)
        for optimizer in optimizers:
            group_rules(optimizer, rule)
        self.end()
        if trainer.is_global_zero and log_every(trainer):
            self._logbook = Logbook(trainer, from_first_step=log_first_step)

    def end(self) -> None:
        logbook, self._logbook = self._logbook, None
        if logbook is not None:
            logbook.close()

    def clip_gradients(
        self,
        original: Method,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        # Lightning calls this on every step, and most runs have no limit.
        if clip_val or any(LIMIT in group for group in optimizer.param_groups):
            self._clip_gradients(original, optimizer, clip_val, gradient_clip_algorithm)

    @uncompiled
    def _clip_gradients(
        self, original: Method, optimizer: Optimizer, clip_val: float, gradient_clip_algorithm: Any
    ) -> None:
        rule = self._rule(clip_val, gradient_clip_algorithm)
        rules = group_rules(optimizer, rule)
        if rule.limit == 0 and not rules:
            return
        if is_overridden(self._plugin, f"clip_grad_by_{rule.algorithm}"):
            original(optimizer, clip_val, gradient_clip_algorithm or rule.algorithm)
            return
        parameters = list(self._plugin.main_params(optimizer))
        inner = _unwrapped(optimizer)
        scale = scale_left_in(parameters, active_scaler(self._plugin), optimizer, inner)
        with unscaled(parameters, scale):
            self._clip(inner, portions(optimizer, parameters, rule, rules))

    def post_backward(self, original: Method, tensor: Tensor, module: LightningModule) -> Any:
        if active_scaler(self._plugin):  # it would unscale a shared buffer once for each gradient
            self._unshare(module)
        return original(tensor, module)

    def optimizer_step(
        self,
        original: Method,
        optimizer: Optimizer,
        model: LightningModule,
        closure: Callable[[], Any],
        **kwargs: Any,
    ) -> Any:
        logbook = self._logbook
        if logbook is None or (model.automatic_optimization and not logbook.is_due(optimizer)):
            return original(optimizer, model=model, closure=closure, **kwargs)

        def measured_closure() -> Any:
            loss = closure()
            self._measure_unclipped(logbook, optimizer, model)
            return loss

        result = original(optimizer, model=model, closure=measured_closure, **kwargs)
        logbook.end_step(optimizer)
        return result

    @uncompiled
    def _unshare(self, module: LightningModule) -> None:
        optimizers = module.trainer.optimizers
        unshare_([p for optimizer in optimizers for p in self._plugin.main_params(optimizer)])

    @uncompiled
    def _measure_unclipped(self, logbook: Logbook, optimizer: Optimizer, model: Any) -> None:
        """Take the norm of a step that `_clip` has not measured, and may never see."""
        if not logbook.is_due(optimizer) or logbook.has_reading(optimizer):
            return
        with logbook.tolerating():
            if not self._will_clip(model):
                parameters = list(self._plugin.main_params(optimizer))
                scale = scale_left_in(parameters, active_scaler(self._plugin), optimizer)
                logbook.note(optimizer, norm_reading(parameters, scale))

    def _rule(self, limit: float, algorithm: Any) -> ClippingRule:
        if limit < 0 and not self._strict:
            if not self._warned:
                self._warned = True
                message = f"`{LIMIT}` is {limit}, and a negative limit turns clipping off."
                warn(message, GuardWarning)
            limit = 0
        return ClippingRule(algorithm_named(algorithm), at_least(LIMIT, float(limit), 0))

    def _clip(self, optimizer: Optimizer, parts: Sequence[Portion]) -> None:
        # Plain SGD adds entries in any order. Other optimizers would sort them again, or keep a
        # state that grows unless they are sorted.
        coalesce = not isinstance(optimizer, SGD) or any(
            group["momentum"] for group in optimizer.param_groups
        )
        logbook, norms = self._logbook, []
        if logbook is None or not logbook.is_due(optimizer):
            for rule, parameters in parts:
                if coalesce and rule.limit > 0:
                    sum_duplicates_(parameters, coalesce=True)
                norms.append((rule, _apply(rule, parameters)))
            if logbook is not None:
                logbook.note_norms(optimizer, norms)
            return
        tally = Tally()
        for rule, parameters in parts:
            if all(parameter.grad is None for parameter in parameters):
                continue
            if rule.limit > 0:
                sum_duplicates_(parameters, coalesce=coalesce)
                parameters = list(map(_as_dense, parameters))
            with logbook.tolerating():
                tally.before(parameters, rule)
            total_norm = _apply(rule, parameters)
            norms.append((rule, total_norm))
            with logbook.tolerating():
                tally.after(parameters, rule, total_norm)
        logbook.note_norms(optimizer, norms)
        with logbook.tolerating():
            logbook.note(optimizer, tally.reading())

    def _will_clip(self, model: LightningModule) -> bool:
        """Say whether `_clip` is sure to follow, which measures more than the norm."""
        trainer = model.trainer
        by_algorithm = f"clip_grad_by_{algorithm_named(trainer.gradient_clip_algorithm)}"
        return (
            (trainer.gradient_clip_val or 0) > 0
            and not clips_itself(model)
            and not is_overridden(self._plugin, "clip_gradients")
            and not is_overridden(self._plugin, by_algorithm)
        )


def _unwrapped(optimizer: Any) -> Optimizer:
    is_wrapper = isinstance(optimizer, lightning_classes("core.optimizer.LightningOptimizer"))
    return optimizer.optimizer if is_wrapper else optimizer


def _apply(rule: ClippingRule, parameters: Sequence[Tensor]) -> Tensor | None:
    """Clip, and return the total norm if the rule needed one."""
    if rule.limit > 0 and rule.algorithm == "norm":
        return clip_grad_norm_(parameters, rule.limit)
    if rule.limit > 0:
        clip_grad_value_(parameters, rule.limit)
    return None


def _as_dense(parameter: Tensor) -> Tensor:
    if parameter.grad is None or not has_sparse_gradient(parameter):
        return parameter
    return stand_in(stored_values(parameter.grad))
