"""An optimizer holds parameters that shape the loss, but they get no gradient, or only zeros."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.rule import rule
from lightning_guard.observe.elements import is_trainable
from lightning_guard.observe.gradient_flow.paths import Connection, GradientPath, by_line
from lightning_guard.observe.missing_gradients import MissingGradients
from lightning_guard.observe.parameters import ParameterIndex

_FEW_DEAD = 0.01
"""A smaller share of the weights is not reported: healthy networks have a dead gate or two."""
_FREEZE = "If they are meant to stay as they are, declare it with `requires_grad_(False)`"
_NONE, _ZEROS = "got no gradient", "got only gradients of 0"
# By reason: what the parameters got, why, and the fix.
_WORDS = {
    "cut": (
        _NONE,
        "their values reach the loss through `{op}`, which cuts the graph",
        "Keep the graph at this line: {keep}.",
    ),
    "rewrapped": (
        _NONE,
        "their values reach the loss inside a new `{op}`, which has no graph",
        "At or before this line, use the value itself: not `nn.Parameter(value)`, "
        "`Variable(value)` or `weight.data = value`. Give computed weights to a layer with "
        "`torch.func.functional_call`.",
    ),
    "function_without_graph": (
        _NONE,
        "they are used inside `{op}`, which records no graph because none of its inputs needs a "
        "gradient",
        "Pass `use_reentrant=False` to a checkpoint, or hand the parameters to a custom function "
        "as arguments.",
    ),
    "custom_backward": (
        _NONE,
        "they shape the loss through `{op}`, whose backward gives them none",
        "Return a gradient for this input from `backward`, and pass parameters to `apply` as "
        "arguments.",
    ),
    "flat": (
        _ZEROS,
        "`{op}` is flat at every value that they give it, so nothing comes back",
        "{unflatten}",
    ),
    "zero_factors": (
        _ZEROS,
        "the factors of `{op}` are all zeros, so each blocks the other's gradient",
        "Initialise one of the factors at random, as LoRA does.",
    ),
    "cleared": (
        _NONE,
        "backward computes one, and it is cleared before the optimizer steps",
        "Call `zero_grad()` before `backward` or after `step()`, never between them.",
    ),
    "no_backward": (
        _NONE,
        "the optimizer steps before any backward pass has run",
        "Call `backward` on the loss after `zero_grad()` and before `step()`; in a "
        "LightningModule that is `self.manual_backward(loss)`.",
    ),
    "no_gradient_at_all": (
        "got no gradient, or only zeros,",
        "nothing in the model learns",
        "Check that the loss changes with the model's output. It does not if it is multiplied by "
        "0, is masked entirely, follows a softmax over one class, or a unit that has died.",
    ),
}
_WAYS_TO_KEEP_THE_GRAPH = {
    "detach": "remove `.detach()`",
    "data": "use the tensor itself, not its `.data`",
    "tensor": "combine tensors with `torch.stack`, not `torch.tensor`",
    "grad": "pass `create_graph=True`",
    "normal": "draw with `rsample()`, or as `mean + std * torch.randn_like(std)`",
    "all_gather": "gather with `self.all_gather(value, sync_grads=True)`",
    "item": "compute with the tensor, and take `.item()` only for logging",
    None: "compute with floating-point tensors in torch, and replace a hard choice by a soft one "
    "or a straight-through estimate",
}
_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign", "heaviside")


@rule(on=MissingGradients)
def no_gradient(seen: MissingGradients) -> Iterator[Diagnosis]:
    paths = {name: seen.paths[name] for name in seen.names if name in seen.paths}
    faults = {name: path for name, path in paths.items() if _is_fault(seen, name, path)}
    at_lines = [
        _diagnosis(seen, names, str(path.reason), path.site)
        for names in by_line(faults, seen.undeclared)
        if (path := faults[names[0]]).reason != "flat" or not _are_few(seen.model, names)
    ]
    yield from at_lines or _of_whole_optimizer(seen)


@rule(on=MissingGradients)
def untraced(seen: MissingGradients) -> Iterator[Diagnosis]:
    if names := [name for name in seen.names if name in seen.obstacles and name in seen.undeclared]:
        weights, obstacle = seen.model.select(names), seen.obstacles[names[0]]
        yield Diagnosis(
            "not_checked",
            f"{weights} {_NONE} in {seen.updates} updates, and we cannot tell whether they shape "
            f"the loss: {obstacle}.",
            "If they are unused, declare it with `requires_grad_(False)`.",
            reason="untraced_gradient",
            parameters=weights,
            evidence={"obstacle": obstacle, "updates": seen.updates},
        )


def _is_fault(seen: MissingGradients, name: str, path: GradientPath) -> bool:
    if path.reason == "flat":  # an output that has become certain is flat too
        return path.passes_layers or name not in seen.have_learnt
    return path.reason is not None


def _are_few(model: ParameterIndex, names: list[str]) -> bool:
    sizes = {name: p.numel() for name, p in model.everything().items() if is_trainable(p)}
    return sum(sizes.get(name, 0) for name in names) < _FEW_DEAD * sum(sizes.values())


def _of_whole_optimizer(seen: MissingGradients) -> Iterator[Diagnosis]:
    """Judge an optimizer that has nothing to apply, although no line is at fault."""
    step, paths = seen.whole_optimizer, seen.paths
    if step is None:
        return
    if not step.has_backward:
        if seen.is_alone and step.has_loss:  # a step that returns `None` is skipped on purpose
            yield _diagnosis(seen, seen.names, "no_backward")
    elif reached := {n for n, path in paths.items() if path.connection is Connection.FLOWING}:
        if cleared := [name for name in seen.names if name in reached]:
            yield _diagnosis(seen, cleared, "cleared")
    elif seen.is_alone:
        has_converged = step.is_loss_zero and not seen.have_learnt.isdisjoint(seen.names)
        is_declared = {path.connection for path in paths.values()} == {Connection.DECLARED}
        located = (path for path in paths.values() if path.site)
        closest = max(located, key=lambda path: path.connection, default=None)
        if not (has_converged or is_declared):
            yield _diagnosis(seen, seen.names, "no_gradient_at_all", closest and closest.site)


def _diagnosis(
    seen: MissingGradients, names: list[str], reason: str, site: Site | None = None
) -> Diagnosis:
    (got, why, fix), op, weights = _WORDS[reason], site.op if site else "", seen.model.select(names)
    unflatten = (
        f"Pass the gradient straight through: `x + (x.{op}() - x).detach()`."
        if op in _STEP_FUNCTIONS
        else "Its units have died or saturated: normalise the inputs, lower the learning rate, or "
        "use a function that is nowhere flat, such as `leaky_relu`."
    )
    keep = _WAYS_TO_KEEP_THE_GRAPH.get(op, _WAYS_TO_KEEP_THE_GRAPH[None])
    hint = fix.format(keep=keep, unflatten=unflatten)
    if reason != "no_gradient_at_all":
        hint += f" {_FREEZE}{' or `torch.no_grad()`' * (reason == 'cut')}."
    summary = f"{weights} {got} in {seen.updates} updates: {why.format(op=op)}."
    evidence = {"updates": seen.updates}
    return Diagnosis(
        "no_gradient", summary, hint, reason, site=site, parameters=weights, evidence=evidence
    )
