"""A module is in train mode during evaluation, or in eval mode during training."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.parameter_set import in_backticks
from lightning_guard.engine.rule import rule
from lightning_guard.observe.evaluation_step import EvaluationStep
from lightning_guard.observe.module_modes import EvalModeModules
from lightning_guard.observe.parameters import nearest_weights


@rule(on=EvaluationStep)
def dropout(step: EvaluationStep) -> Iterator[Diagnosis]:
    if step.failure:
        summary = f"We cannot tell whether dropout is on in evaluation: {step.failure}."
        hint, evidence = "Evaluate once without `torch.compile`.", {"obstacle": step.failure}
        yield Diagnosis("not_checked", summary, hint, "untraced_noise", evidence=evidence)
    if step.failure or not step.dropout:
        return
    site, root = step.dropout[0], step.model.module
    layer = root.get_submodule(site.module or "")
    parent = root.get_submodule((site.module or "").rpartition(".")[0])
    modules = list(dict.fromkeys(each.module for each in step.dropout if each.module))
    found = {"modules": modules, "phase": step.phase, "in_train_mode": layer.training}
    # Someone has picked out the dropout, if the layers around it are in eval mode.
    if step.is_repeated or (layer.training and not (parent.training or list(layer.parameters()))):
        summary = f"Dropout is on in {step.phase}, in a way that looks like Monte Carlo dropout."
        hint = "If that is not meant, see what calls `train()` on this layer."
        yield Diagnosis(
            "wrong_mode", summary, hint, "sampled_dropout", "note", site, evidence=found
        )
        return
    hint = (
        "This module is in train mode: see what calls `train()` in evaluation, or overrides it."
        if layer.training
        else "Pass `training=self.training` to a functional dropout and `dropout_p=0` to "
        "attention, and make dropout layers in `__init__`, as attributes or in a `ModuleList`."
    )
    yield Diagnosis(
        "wrong_mode",
        f"Dropout is on in {step.phase}: `{site.op}` drops values at random, so its metrics are "
        "noisy and too pessimistic.",
        f'{hint} Monte Carlo dropout looks the same, and `ignore=["wrong_mode"]` declares it.',
        reason="dropout",
        site=site,
        evidence=found,
    )


@rule(on=EvaluationStep)
def running_statistics(step: EvaluationStep) -> Iterator[Diagnosis]:
    changed = step.changed_statistics
    modules, site = list(changed), next(iter(changed.values()), None)
    # An eager step that changes them with gradients on is training, as an inner loop does.
    if site or (modules and step.is_compiled):
        names = (name for each in modules for name in nearest_weights(step.model.module, each))
        yield Diagnosis(
            "wrong_mode",
            f"The running statistics of {in_backticks(modules)} change in {step.phase}, so its "
            "data leaks into the model.",
            "Leave these layers in eval mode, and pass `training=self.training` to a functional "
            'call. Adapting at test time looks the same, and `ignore=["wrong_mode"]` declares it.',
            reason="statistics",
            site=site,
            parameters=step.model.select(dict.fromkeys(names)),
            evidence={"modules": modules, "phase": step.phase},
        )


@rule(on=EvalModeModules)
def left_in_eval(seen: EvalModeModules) -> Iterator[Diagnosis]:
    root, left = seen.model.module, {}
    for module, switches in seen.switches.items():
        # Calling `eval()` on one part in every step is the usual way to freeze it.
        is_managed = any(switches) or (bool(switches) and root.training)
        own = [name for name in nearest_weights(root, module) if name in seen.learning]
        if own and not is_managed:
            left[module] = own
    if left:
        yield Diagnosis(
            "wrong_mode",
            f"Training goes on with {in_backticks(list(left))} in eval mode, where it began in "
            "train mode: dropout is off there, and running statistics stand still.",
            "Call `train()` again after `eval()`; Lightning keeps the mode that it finds. "
            "BatchNorm that is frozen in mid-run looks the same: declare it with "
            "`requires_grad_(False)` on its parameters.",
            reason="left_in_eval",
            site=next(iter(seen.callers)) if len(seen.callers) == 1 else None,
            parameters=seen.model.select(dict.fromkeys(n for own in left.values() for n in own)),
            evidence={"modules": list(left)},
        )
