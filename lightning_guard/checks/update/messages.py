"""Every sentence of the update check."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_guard.checks.update.verdict import Reason, UpdateCause, Verdict
from lightning_guard.findings.finding import Finding, Position
from lightning_guard.findings.render import listed

_MOST_MODULES = 4


class _Wording(NamedTuple):
    """Templates, filled from a verdict's figures and from `_phrases`."""

    cause: UpdateCause
    summary: str
    hint: str
    facts: Mapping[str, str] = {}
    is_note: bool = False


_FREEZE = "If they are meant to stay as they are, declare it with `requires_grad_(False)`"
_NO_GRADIENT = "{who} got no gradient in {updates} updates"
_ONLY_ZEROS = "{who} got only gradients of 0 in {updates} updates"
_STILL = "{who} all but stood still for {updates} updates: "
_MOVEMENT = {
    "Update": "About {update_size:.2g} before clipping, at a rate of {learning_rate:.3g}, where "
    "{dtype} numbers near a typical weight of {weight_size:.2g} lie {spacing:.2g} apart.",
    "Moved": "{moved_share:.0%} of the sampled weights, by {relative_change:.2g} of their size.",
}
_SHARD = (
    "Give each its own part in `__iter__`, by `get_worker_info()` and the rank, for example with "
    "`islice(rows, rank * workers + worker_id, None, world_size * workers)`."
)
_SAMPLER = (
    "Leave `use_distributed_sampler=True`, or give each rank its own rows with a "
    "`DistributedSampler`; seed a sampler that draws at random with the rank."
)
_SEED = (
    "Make the generator in each worker, seeded with `get_worker_info().seed`, or draw from torch's "
    "own functions, with `seed_everything(seed, workers=True)`."
)
_MONTE_CARLO = 'Monte Carlo dropout looks the same, and `ignore=["wrong_mode"]` declares it.'

_WORDINGS = {
    Reason.CUT: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": their values reach the loss through `{op}`, which cuts the graph.",
        "Keep the graph at this line: {mend}. " + _FREEZE + " or `torch.no_grad()`.",
    ),
    Reason.REWRAPPED: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": their values reach the loss inside a new `{op}`, which has no graph.",
        "At or before this line, use the value itself: not `nn.Parameter(value)`, "
        "`Variable(value)` or `weight.data = value`. Give computed weights to a layer with "
        "`torch.func.functional_call`. " + _FREEZE + ".",
    ),
    Reason.FUNCTION_WITHOUT_GRAPH: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": they are used inside `{op}`, which records no graph because none of "
        "its inputs needs a gradient.",
        "Pass `use_reentrant=False` to a checkpoint, or hand the parameters to a custom function "
        "as arguments. " + _FREEZE + ".",
    ),
    Reason.CUSTOM_BACKWARD: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": they shape the loss through `{op}`, whose backward gives them none.",
        "Return a gradient for this input from `backward`, and pass parameters to `apply` as "
        "arguments. " + _FREEZE + ".",
    ),
    Reason.FLAT: _Wording(
        "no_gradient",
        _ONLY_ZEROS + ": `{op}` is flat at every value that they give it, so nothing comes back.",
        "{unflatten} " + _FREEZE + ".",
    ),
    Reason.ZERO_FACTORS: _Wording(
        "no_gradient",
        _ONLY_ZEROS + ": the factors of `{op}` are all zeros, so each blocks the other's gradient.",
        "Initialise one of the factors at random, as LoRA does. " + _FREEZE + ".",
    ),
    Reason.CLEARED: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": backward computes one, and it is cleared before the optimizer steps.",
        "Call `zero_grad()` before `backward` or after `step()`, never between them. "
        + _FREEZE
        + ".",
    ),
    Reason.NO_BACKWARD: _Wording(
        "no_gradient",
        _NO_GRADIENT + ": the optimizer steps before any backward pass has run.",
        "Call `backward` on the loss after `zero_grad()` and before `step()`; in a "
        "LightningModule that is `self.manual_backward(loss)`. " + _FREEZE + ".",
    ),
    Reason.NO_GRADIENT_AT_ALL: _Wording(
        "no_gradient",
        "{who} got no gradient, or only zeros, in {updates} updates: nothing in the model learns.",
        "Check that the loss changes with the model's output. It does not if it is multiplied by "
        "0, is masked entirely, follows a softmax over one class, or a unit that has died.",
    ),
    Reason.IN_NO_OPTIMIZER: _Wording(
        "not_optimized",
        "{who} get gradients, but are in no optimizer and have not changed in {updates} updates.",
        "{include} Freezing by omission looks the same: declare it with `requires_grad_(False)`, "
        "which also saves computing these gradients.",
    ),
    Reason.FIXED_IN_EVAL: _Wording(
        "not_optimized",
        "{who} are in eval mode and in no optimizer, so they stay as they are.",
        "If that is meant, as for a perceptual loss, `requires_grad_(False)` saves computing their "
        "gradients. If not, give them to the optimizer and call `train()` on them.",
        is_note=True,
    ),
    Reason.NEVER_STEPPED: _Wording(
        "not_optimized",
        "{who} get gradients, but their optimizer has never stepped, and they have not changed.",
        "In manual optimization, call `step()` on each optimizer yourself. If their turn comes "
        "later, declare it with `requires_grad_(False)` until then.",
    ),
    Reason.ZERO_RATE: _Wording(
        "not_moving",
        "{who} stood still for {updates} updates: their learning rate is 0{fallen}.",
        "Check the rate, and that the scheduler's length is in the unit that it advances in: "
        '`"interval": "step"` goes with `trainer.estimated_stepping_batches`. Freezing by a rate '
        "of 0 looks the same: declare it with `requires_grad_(False)`.",
    ),
    Reason.DECAYED_RATE: _Wording(
        "not_moving",
        _STILL + "their learning rate has fallen from {peak_learning_rate:.3g} to "
        "{learning_rate:.3g}, with much of the run still to go.",
        "Check that the scheduler advances in the unit that its settings are in, epochs or steps, "
        "or give it a lowest rate. If the decay is meant, the run can end here.",
        _MOVEMENT,
    ),
    Reason.SLOW_WARM_UP: _Wording(
        "not_moving",
        "{who} train at a learning rate of {learning_rate:.3g}: the warm-up advances once an "
        "epoch, and at this pace reaches {last_learning_rate:.3g} of {base_learning_rate:.3g} by "
        "the end.",
        'If its length is in steps, return `{{"scheduler": scheduler, "interval": "step"}}` from '
        "`configure_optimizers`. A short trial of a long schedule looks the same.",
    ),
    Reason.TINY_UPDATE: _Wording(
        "not_moving",
        _STILL + "at a learning rate of {learning_rate:.3g}, updates are lost to rounding, or "
        "nearly so.",
        "Raise the learning rate, or see what makes or clips the gradient so small. "
        + _FREEZE
        + ".",
        _MOVEMENT,
    ),
    Reason.ROUNDING: _Wording(
        "not_moving",
        _STILL + "their updates are smaller than {dtype} can hold, and are lost to rounding.",
        'Keep the weights in float32, with `precision="bf16-mixed"` or `"16-mixed"`, or use an '
        "optimizer with Kahan summation or stochastic rounding, or a higher rate. " + _FREEZE + ".",
        _MOVEMENT,
    ),
    Reason.SCALED_CLIPPING: _Wording(
        "not_moving",
        "{who} have their gradients clipped while those still carry the loss scale of "
        "{loss_scale:g}. Unscaling follows, so the optimizer gets a norm of only "
        "{gradient_norm:.2g}.",
        "Clip after unscaling: with `gradient_clip_val`, with `self.clip_gradients` under `Guard`, "
        "or in `on_before_optimizer_step` with an optimizer that is not fused.",
        {"Shrunk": "By a factor of {shrinkage:.3g} between backward and the update."},
    ),
    Reason.SCALER_SKIPS: _Wording(
        "not_moving",
        "{who} stood still for {updates} updates: the GradScaler skips them for a NaN or Inf in "
        "the gradient, although the loss scale has fallen to {loss_scale:.3g}.",
        "The scale is not the cause. `AnomalyLocator` names the op that makes the value.",
    ),
    Reason.EARLIER_UPDATE: _Wording(
        "stale_gradient",
        "{who} are updated with gradients that still hold those of earlier updates.",
        "Call `zero_grad()` on optimizer {optimizer} after each `step()`; Lightning does so only "
        "in automatic optimization. To accumulate on purpose, step as seldom as you clear.",
    ),
    Reason.OTHER_OPTIMIZER: _Wording(
        "stale_gradient",
        "{who} are updated by optimizer {optimizer} with gradients that also hold those of the "
        "loss for optimizer {others}.",
        "Call `zero_grad()` just before this optimizer's own backward pass, or keep the other loss "
        "from these parameters with `toggle_optimizer` or `.detach()`. If both losses are meant "
        'to train them, `ignore=["stale_gradient"]` declares it.',
    ),
    Reason.DROPOUT: _Wording(
        "wrong_mode",
        "Dropout is on in {phase}: `{op}` drops values at random, so its metrics are noisy and "
        "too pessimistic.",
        "{quieten} " + _MONTE_CARLO,
    ),
    Reason.SAMPLED_DROPOUT: _Wording(
        "wrong_mode",
        "Dropout is on in {phase}, in a way that looks like Monte Carlo dropout.",
        "If that is not meant, see what calls `train()` on this layer.",
        is_note=True,
    ),
    Reason.STATISTICS: _Wording(
        "wrong_mode",
        "The running statistics of {modules} change in {phase}, so its data leaks into the model.",
        "Leave these layers in eval mode, and pass `training=self.training` to a functional call. "
        'Adapting at test time looks the same, and `ignore=["wrong_mode"]` declares it.',
    ),
    Reason.LEFT_IN_EVAL: _Wording(
        "wrong_mode",
        "Training goes on with {modules} in eval mode, where it began in train mode: dropout is "
        "off there, and running statistics stand still.",
        "Call `train()` again after `eval()`; Lightning keeps the mode that it finds. BatchNorm "
        "that is frozen in mid-run looks the same: declare it with `requires_grad_(False)` on its "
        "parameters.",
    ),
    Reason.SAME_BATCHES: _Wording(
        "duplicate_samples",
        "{sources} deliver the same batches, so {wasted_share:.0%} of an epoch is repeats.",
        "{divide}",
    ),
    Reason.SAME_SAMPLES: _Wording(
        "duplicate_samples",
        "{sources} deliver the same samples in different orders: {wasted_share:.0%} of those that "
        "were read are repeats.",
        '{divide} If each is meant to see all data, `ignore=["duplicate_samples"]` declares it.',
    ),
    Reason.SAME_MEMBER: _Wording(
        "duplicate_samples",
        "{sources} deliver the same values in `{member}`, batch for batch, so {wasted_share:.0%} "
        "of them are repeats.",
        "If those are random: {seed} If they are data: {divide}",
    ),
    Reason.SAME_GENERATOR: _Wording(
        "duplicate_samples",
        "{sources} draw the same random numbers from `{generator}`, so {wasted_share:.0%} of an "
        "epoch's augmentation is repeats.",
        "{seed}",
    ),
    Reason.DIFFERENT_WEIGHTS: _Wording(
        "replicas_diverged",
        "{who} differ between rank 0 and rank {ranks}. DDP averages gradients and never compares "
        "weights, so the ranks train different models, and only rank zero's is saved.",
        "Make every edit of the weights on all ranks, with the same random numbers, or broadcast "
        "them afterwards, and step the optimizers and schedulers alike. If each rank is meant to "
        'have its own, `ignore=["replicas_diverged"]` declares it.',
        {"Gap": "{gap}"},
    ),
    Reason.OPAQUE_ENGINE: _Wording(
        "not_checked",
        "Only the data is checked: {engine} keeps the weights and gradients to itself.",
        "Run a hundred steps without it to check the updates.",
    ),
    Reason.DRAWN_BATCHES: _Wording(
        "not_checked",
        "Workers and ranks are not compared: the step takes `dataloader_iter`.",
        "Run a hundred steps with a step that takes the batch.",
    ),
    Reason.UNTRACED_GRADIENT: _Wording(
        "not_checked",
        _NO_GRADIENT + ", and we cannot tell whether they shape the loss: {obstacle}.",
        "If they are unused, declare it with `requires_grad_(False)`.",
    ),
    Reason.UNTRACED_NOISE: _Wording(
        "not_checked",
        "We cannot tell whether dropout is on in evaluation: {obstacle}.",
        "Evaluate once without `torch.compile`.",
    ),
}
_MENDS = {
    "detach": "remove `.detach()`",
    "data": "use the tensor itself, not its `.data`",
    "tensor": "combine tensors with `torch.stack`, not `torch.tensor`",
    "grad": "pass `create_graph=True`",
    "normal": "draw with `rsample()`, or as `mean + std * torch.randn_like(std)`",
    "all_gather": "gather with `self.all_gather(value, sync_grads=True)`",
    "item": "compute with the tensor, and take `.item()` only for logging",
}
_ANY_MEND = (
    "compute with floating-point tensors in torch, and replace a hard choice by a soft one or a "
    "straight-through estimate"
)
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "heaviside")


def describe(verdict: Verdict, parameters: Mapping[str, Tensor], position: Position) -> Finding:
    wording, site = _WORDINGS[verdict.reason], verdict.site
    sizes = {n: p.numel() for n, p in parameters.items() if not is_lazy(p)}
    total = sum(size for name, size in sizes.items() if not name.startswith("optimizers[")) or 1
    modules = _by_module(verdict.parameters, list(sizes))
    shares = {path: sum(sizes.get(n, 0) for n in own) / total for path, own in modules.items()}
    share = min(sum(shares.values()), 1.0)
    values = verdict.figures | _phrases(verdict)
    values["who"] = f"The weights of {_code(list(modules))} ({_percent(share)} of the model)"
    evidence = site.evidence() if site else {"facts": {}}
    evidence["facts"] |= {label: text.format_map(values) for label, text in wording.facts.items()}
    if len(modules) > 1:
        largest = sorted(modules, key=shares.__getitem__, reverse=True)
        parts = [f"{path} ({_percent(shares[path])})" for path in largest]
        evidence["facts"]["Modules"] = listed(parts)
    evidence |= {"reason": verdict.reason.name.lower(), "parameters": verdict.parameters}
    return Finding(
        check="update",
        severity="note" if wording.is_note or wording.cause == "not_checked" else "warning",
        cause=wording.cause,
        summary=wording.summary.format_map(values),
        hint=wording.hint.format_map(values),
        evidence=evidence | {"share_of_model": share} | verdict.figures,
        **position,
        **(site.fields() if site else {}),
    )


def _by_module(names: Sequence[str], everything: Sequence[str]) -> dict[str, list[str]]:
    """Group parameters under the outermost modules that hold no others.

    >>> _by_module(["a.0.weight", "a.1.weight", "b.bias"], ["b.weight"])
    {'a': ['a.0.weight', 'a.1.weight'], 'b.bias': ['b.bias']}
    """
    mixed = {path for name in set(everything) - set(names) for path in _prefixes(name)}
    groups = defaultdict(list)
    for name in names:
        paths = [name] if name.startswith("optimizers[") else _prefixes(name)
        groups[next(path for path in paths if path not in mixed)].append(name)
    return dict(groups)


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _phrases(verdict: Verdict) -> dict[str, str]:
    """Word the parts of a sentence that depend on the figures."""
    figures, op = verdict.figures, verdict.site.op if verdict.site else ""
    peak, gap = figures.get("peak_learning_rate"), figures.get("largest_difference")
    sources = "; ".join(map(_sources, figures.get("repeating", ())))
    return {
        "op": op,
        "mend": _MENDS.get(op, _ANY_MEND),
        "unflatten": f"Pass the gradient straight through: `x + (x.{op}() - x).detach()`."
        if op in _STEPS
        else "Its units have died or saturated: normalise the inputs, lower the learning rate, or "
        "use a function that is nowhere flat, such as `leaky_relu`.",
        "include": _include(figures),
        "fallen": f", down from {peak:.3g}" if peak else "",
        "others": listed(figures.get("made_for", ())),
        "ranks": listed(figures.get("ranks", ())),
        "gap": f"Up to {gap:.2g} of the largest weight." if gap else "In a few elements.",
        "modules": _code(figures.get("modules", ())),
        "quieten": "This module is in train mode: see what calls `train()` in evaluation, or "
        "overrides it."
        if figures.get("in_train_mode")
        else "Pass `training=self.training` to a functional dropout and `dropout_p=0` to "
        "attention, and make dropout layers in `__init__`, as attributes or in a `ModuleList`.",
        "sources": sources[:1].upper() + sources[1:],
        "divide": _SHARD if figures.get("is_stream") else _SAMPLER,
        "seed": _SEED,
    }


def _include(figures: Mapping[str, Any]) -> str:
    if figures.get("unregistered"):
        return (
            "`parameters()` does not look into a plain list or dict: use `nn.ModuleList`, "
            "`nn.ModuleDict` or `nn.ParameterList`."
        )
    if figures.get("empty_groups"):
        return (
            "An optimizer has an empty group: `parameters()` returns a generator, which a first "
            "use exhausts, so make it a list."
        )
    if figures.get("stray_tensors"):
        return (
            "An optimizer holds tensors that are not in the model: replace modules before "
            "`configure_optimizers`, in `__init__`, `setup` or `configure_model`."
        )
    return (
        "Hand them to an optimizer in `configure_optimizers`, or with `add_param_group` when you "
        "unfreeze them."
    )


def _sources(sources: Sequence[Mapping[str, int | None]]) -> str:
    """Name processes that repeat each other.

    >>> _sources([{"rank": 0, "worker": 0}, {"rank": 0, "worker": 1}])
    'workers 0, 1 of rank 0'
    """
    ranks, workers = (
        list(dict.fromkeys(each[key] for each in sources)) for key in ("rank", "worker")
    )
    of_ranks = f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
    if workers == [None]:
        return of_ranks
    return f"worker{'s' * (len(workers) > 1)} {listed(workers)} of {of_ranks}"


def _code(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names], _MOST_MODULES)


def _percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{100 * share:.3g}%"
