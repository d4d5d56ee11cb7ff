"""Parameters get gradients, and never change."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.unapplied_gradients import UnappliedGradients


@rule(on=UnappliedGradients)
def fixed_in_eval(seen: UnappliedGradients) -> Iterator[Diagnosis]:
    if seen.in_eval_mode:
        weights = seen.model.select(seen.in_eval_mode)
        yield Diagnosis(
            "not_optimized",
            f"{weights} are in eval mode and in no optimizer, so they stay as they are.",
            "If that is meant, as for a perceptual loss, `requires_grad_(False)` saves computing "
            "their gradients. If not, give them to the optimizer and call `train()` on them.",
            reason="fixed_in_eval",
            severity="note",
            parameters=weights,
        )


@rule(on=UnappliedGradients)
def not_optimized(seen: UnappliedGradients) -> Iterator[Diagnosis]:
    if not seen.undeclared:
        return
    weights = seen.model.select(seen.undeclared)
    if seen.are_held:
        reason = "never_stepped"
        summary = "their optimizer has never stepped, and they have not changed"
        hint = (
            "In manual optimization, call `step()` on each optimizer yourself. If their turn comes "
            "later, declare it with `requires_grad_(False)` until then."
        )
    else:
        reason = "in_no_optimizer"
        summary = f"are in no optimizer and have not changed in {seen.updates} updates"
        hint = (
            f"{_how_to_include(seen)} Freezing by omission looks the same: declare it with "
            "`requires_grad_(False)`, which also saves computing these gradients."
        )
    counts = ("updates", "unregistered", "stray_tensors", "empty_groups")
    yield Diagnosis(
        "not_optimized",
        f"{weights} get gradients, but {summary}.",
        hint,
        reason,
        parameters=weights,
        evidence={name: getattr(seen, name) for name in counts},
    )


def _how_to_include(seen: UnappliedGradients) -> str:
    if seen.unregistered:
        return (
            "`parameters()` does not look into a plain list or dict: use `nn.ModuleList`, "
            "`nn.ModuleDict` or `nn.ParameterList`."
        )
    if seen.empty_groups:
        return (
            "An optimizer has an empty group: `parameters()` returns a generator, which a first "
            "use exhausts, so make it a list."
        )
    if seen.stray_tensors:
        return (
            "An optimizer holds tensors that are not in the model: replace modules before "
            "`configure_optimizers`, in `__init__`, `setup` or `configure_model`."
        )
    return (
        "Hand them to an optimizer in `configure_optimizers`, or with `add_param_group` when you "
        "unfreeze them."
    )
