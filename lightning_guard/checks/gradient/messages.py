"""Every sentence of the gradient check."""

from typing import Any

from lightning_guard.checks.gradient.verdict import PASSING, CpuComparison, Reason, Verdict
from lightning_guard.findings.finding import Finding, Position, Severity
from lightning_guard.findings.render import listed

IN_PROGRESS = "checking the gradient"
# The other alarms have look-alikes that are intended.
_ERRORS = ("wrong_backward", "not_repeatable", "nonfinite", "device_mismatch", "rank_mismatch")

_HINTS: dict[str, str] = {
    "sum_reduction": (
        "Average over the batch here (`.mean()`, or `reduction='mean'`) and retune the learning "
        "rate; a sum that you divide by a count for the whole step looks the same, and "
        '`ignore=["sum_reduction"]` declares it.'
    ),
    "wrong_scale": (
        "Divide by the number of samples exactly once, so that repeating every sample leaves the "
        "loss as it is."
    ),
    "uneven_weighting": (
        'Add `ExactAccumulation()` to the callbacks, and return `{"loss": loss, "count": n}` with '
        "the count that the loss is the mean over. In manual optimization or your own loop, sum "
        'the loss and divide by one count for the whole update, with `ignore=["sum_reduction"]`.'
    ),
    "sample_mixing": (
        "Check this op's dimensions and its operands' shapes; batch statistics written by hand "
        'look the same, and `ignore=["sample_mixing"]` declares them.'
    ),
    "wrong_backward": (
        "Correct the backward pass or hook, and test it with `torch.autograd.gradcheck` at this "
        "batch size, not only at a small one."
    ),
    "not_repeatable": (
        "Draw noise from torch or a seeded generator, and clear scratch memory before use; if this "
        "is a library's kernel, upgrade it or stay below this batch size."
    ),
    "nonfinite": (
        "Keep values from growing with the batch: add logarithms instead of multiplying, average "
        "instead of summing, and reduce in float32."
    ),
    "device_mismatch": (
        "Upgrade torch, or run this op on the CPU or at a size that agrees, and report the op and "
        "its shapes to PyTorch."
    ),
    "rank_mismatch": (
        "DDP averages only what was trainable when it wrapped the model: start with these "
        "parameters trainable and freeze them later (with `find_unused_parameters=True`)."
    ),
}
_SPLITTER = (
    "Pass `split_batch`, a function from a batch and a list of positions to a batch of those "
    "samples."
)
_VERIFY = "Call `verify_gradients(model, batch, loss_fn)` on the loss itself instead."
_UNSHARDED = "Call `verify_gradients` on the model in one process, before it is wrapped."
_CLAIM = "gradient is repeatable, finite and {mean} of its parts at batch {span}."
_REPEATED = {
    "Repeated": "With each of {count} samples taken twice, the loss goes from {once:.4g} to "
    "{twice:.4g} and the gradient's norm changes by a factor of {growth:.3g}; a mean would stay "
    "the same."
}
_NOT_REPEATED = "The same batch and seed give different gradients, from batch size {size} on."
_CLEARED = "The optimizer and the data loader: neither takes part in a probe."
_MIXING = "One sample's loss depends on the others in its batch: `{op}` "
_NOT_FINITE = " is not finite at batch size {size}, although it is for each half of those samples."
_SMALLER_WORK = {"Cleared": "The optimizer and the data: smaller batches of these samples work."}
_TOPICS = {
    "counts": "the loss's counts across the batches and ranks of an update",
    "later_counts": "the counts of the window's later batches",
    "update": "the gradient of a real update",
    "ranks": "that the ranks apply the same gradient",
    "noise": "dropout and other noise, which were held still",
    "compiled": "compiled kernels",
    "one_sample": "a batch of one sample",
}
_OWN_NEGATIVES = (
    "Each rank sees only its own samples there, such as its own negatives, so more ranks do not "
    "make a larger batch."
)
_OFF = "by {share:.1%} of its norm"
_CPU_OBSTACLES = {
    None: "",
    "collectives": ", because the step communicates with other ranks",
    "kernel": ", because the step runs code outside torch ({})",
    "model": ", because the model does not fit in memory",
    "time": "; more needs a larger `cpu_seconds`",
    "memory": "; more does not fit in memory",
    "error": "; there, {}",
}


def _unchecked(why: str, hint: str = _VERIFY, *, may_retry: bool = False) -> Reason:
    return Reason("not_checked", f"The gradient was not checked: {why}.", hint, {}, may_retry)


# Notes

VERIFIED = Reason("verified", f"The {_CLAIM}")
SINGLE = Reason(
    "verified",
    "The gradient is repeatable and finite. Each batch is one sample, so no larger one was tried.",
)
BATCH_NORM = Reason(
    "batch_coupled", f"BatchNorm couples the samples by design; apart from that, the {_CLAIM}"
)
COUPLED = Reason(
    "batch_coupled",
    "The gradient is repeatable and finite; `{op}` couples the samples in a way that looks "
    "intended, so it is no mean of its parts.",
)
EDITS_WEIGHTS = Reason(
    "batch_coupled",
    "The gradient is repeatable and finite; the step moves its own weights by what the whole batch "
    "gives, as sharpness-aware training does, so it is no mean of its parts.",
)
SELECTS = Reason(
    "batch_coupled",
    "The gradient is repeatable and finite; `{op}` picks some samples by comparing them with the "
    "others, as hard-example mining does, so it is no mean of its parts.",
)
HAS_ROLES = Reason(
    "batch_coupled",
    "The gradient is repeatable and finite; the step cuts the batch into parts with different "
    "roles, such as support and queries, so it is no mean of its parts.",
)
BATCH_AVERAGES = Reason(
    "batch_coupled",
    "The gradient is repeatable, finite and independent of the batch size; the loss combines "
    "several batch-wide averages, so it is no plain mean of its parts.",
)
SHORT_WINDOW = Reason(
    "short_window",
    "The epoch's last optimizer step had {short} of {full} batches, and Lightning still divides "
    "by {full}, so its gradient is {share:.0%} of the mean.",
    "If that matters, add `ExactAccumulation()` to the callbacks.",
    is_note=True,
)

# Why a gradient was not checked

OPAQUE = _unchecked("{engine} keeps the gradients to itself", _UNSHARDED)
SHARDED = _unchecked("FSDP2 or ModelParallelStrategy shards the parameters", _UNSHARDED)
DRAWS_BATCHES = _unchecked("the step takes `dataloader_iter`, so a probe would use up data")
NO_RERUN = _unchecked("{error}", may_retry=True)
NO_MEMORY = _unchecked("{error}", "Pass smaller `batch_sizes`, or make room.")
NO_TIME = _unchecked(
    "its probes take longer than {seconds:g} s",
    "Pass a larger `max_seconds`, or fewer `batch_sizes`.",
)
FROZEN = _unchecked("no parameter is trainable", "Unfreeze some.", may_retry=True)
UNKNOWN_SIZE = _unchecked("the batch's size is unknown", "Pass it as `batch_sizes`.")
UNKNOWN_FORM = _unchecked("the samples in this {form} cannot be told apart", _SPLITTER)
SAMPLES_ALIKE = _unchecked("its samples cannot be told apart", _SPLITTER)
IGNORES_BATCH = _unchecked(
    "the step gives the same gradient for different parts of its batch",
    "Let the function that you give to `watch.step` take its samples from its argument.",
    may_retry=True,
)
ONE_SAMPLE = _unchecked(
    "the batch has one sample",
    "Pass `batch_sizes=[2, 4]` to check with copies of it, or use a larger batch.",
    may_retry=True,
)
SPLITTER_RAISED = _unchecked(
    "`split_batch` raised {error} for {size} samples",
    "Correct it; if that is not the batch's size, pass it as `batch_sizes`.",
    may_retry=True,
)
SIZE_REFUSED = _unchecked("at batch size {size}, {error}", "Change `batch_sizes`.")
RANKS_UNEQUAL = _unchecked(
    "the step communicates, and the ranks' batches differ in size", may_retry=True
)
PART_RAISED = _unchecked("on a part of the batch, {error}", _SPLITTER)
PART_SKIPPED = _unchecked("on a part of the batch, {error}", may_retry=True)
DIVIDED_BY_ONE = _unchecked(
    "the loss is a sum divided by one, perhaps a count with nothing to count", may_retry=True
)
DIVIDED_BY_MEMBER = _unchecked(
    "the loss is divided by a count in the batch, which its parts cannot share", _SPLITTER
)
WEIGHTED_OUTSIDE = _unchecked(
    "the step's loss is no plain mean over the update's samples, which the loop may make good by "
    "a factor of its own",
    "Apply that factor in the function that you give to `watch.step`.",
)
NEVER_FINITE = _unchecked(
    "it is not finite, and the batch size is not the reason",
    "AnomalyLocator finds where such a value comes from.",
    may_retry=True,
)
ZERO = _unchecked("it is zero", "Check that the loss uses the model.", may_retry=True)
NOISY = _unchecked(
    "it is repeatable and finite, but the step draws noise that cannot be held still",
    "Draw the noise with torch, or call `verify_gradients` with the noise switched off.",
)
SEQUENCE = _unchecked(
    "it is repeatable and finite, but each sample moves a sequence on that the step reads",
    "Call `verify_gradients` with that sequence, such as quasi-random noise, switched off.",
)
PICKS = _unchecked(
    "it is repeatable and finite, but the step's draws depend on the batch's size, as when they "
    "pick or order samples, and holding them still would bias the result",
    "Call `verify_gradients` with that sampling switched off.",
)
UNCONFIRMED = _unchecked(
    "one experiment failed at batch size {size}, but a second did not confirm it",
    "Call `verify_gradients` on other batches, in float32.",
)
TOO_COARSE = _unchecked(
    "it is repeatable and finite, but rounding alone moves it by {tolerance:.0%}",
    "Call `verify_gradients` on the model in float32 or float64.",
)
NO_TRACE = _unchecked(
    "at batch size {size} it is not the mean of its parts, but the trace that tells a fault from "
    "a design failed ({error})",
    "Call `verify_gradients` with smaller inputs.",
)

# Alarms

LOSS_NOT_REPEATED = Reason(
    "not_repeatable",
    _NOT_REPEATED,
    facts={"Loss": "{first:.6g} in one run and {second:.6g} in the other.", "Cleared": _CLEARED},
)
BACKWARD_NOT_REPEATED = LOSS_NOT_REPEATED._replace(
    facts={
        "Loss": "The same in both runs, so the fault is in the backward pass.",
        "Cleared": _CLEARED,
    }
)
AFTER_OTHER_SIZES = Reason(
    "not_repeatable",
    "At batch size {size}, the same batch and seed give another gradient once smaller batches have "
    "run, as they now have.",
    "Clear a kernel's workspace before each use; if it is a library's, upgrade it. A short last "
    "batch or validation has the same effect as this check.",
    {"Cleared": _CLEARED},
)
LOSS_NOT_FINITE = Reason("nonfinite", f"The loss{_NOT_FINITE}", facts=_SMALLER_WORK)
GRADIENT_NOT_FINITE = Reason("nonfinite", f"The gradient{_NOT_FINITE}", facts=_SMALLER_WORK)
MIXED = Reason("sample_mixing", _MIXING + "mixes the samples.")
PAIRED = Reason("sample_mixing", _MIXING + "pairs every sample with every other.")
SUMMED = Reason(
    "sum_reduction",
    "The loss, or a term of it, is a sum over the batch and grows with its size.",
    facts=_REPEATED,
)
SCALED = Reason("wrong_scale", "The scale of the loss depends on the batch size.", facts=_REPEATED)
BY_POSITION = Reason(
    "wrong_scale",
    "A sample's weight in the gradient depends on its position in the batch.",
    "Give every sample the same weight; look for an index or a loop that drops some.",
)
WRONG_BACKWARD = Reason(
    "wrong_backward",
    "The loss is the mean over the batch, but its gradient is not: backward is wrong.",
)
DEVICE_DIFFERS = Reason(
    "device_mismatch", "At batch size {size}, {device} gives another gradient than the CPU."
)
UNEVEN_COUNTS = Reason(
    "uneven_weighting",
    "Each batch divides its loss by a count of its own, and {averagers} averages those means, so "
    f"the gradient misses that of the combined batch {_OFF}.",
    facts={"Counts": "{counts} in the batches of one update. Unlike counts warn from {limit:.0%}."},
)
WRONG_COUNT = UNEVEN_COUNTS._replace(
    summary="The loss is a mean over another count than the one that ExactAccumulation gets, so "
    f"the gradient misses that of the combined batch {_OFF}.",
    hint='Return `{{"loss": loss, "count": n}}` with the count that this line divides by.',
)
SHORT_EPOCH = Reason(
    "short_window",
    "The epoch has {short} of the {full} batches that `accumulate_grad_batches` asks for. "
    "Lightning updates at the end of each epoch, so every update has {share:.0%} of the planned "
    "batches and of their mean gradient.",
    "Lower `accumulate_grad_batches` to {short} at most, or make the epoch longer.",
)
UNEQUAL_WINDOWS = Reason(
    "wrong_scale",
    "Every loss is divided by {divisor:g}, but this update has added up {count}, so its gradient "
    "is {share:.0%} of their mean.",
    "Count batches across epochs when you decide to step, or divide by the number of batches that "
    "the update really has.",
)
NOT_DIVIDED = Reason(
    "wrong_scale",
    "The step adds up the gradients of {count} batches for one update and divides by nothing, so "
    "the update is {count} times their mean.",
    "Run backward on `loss / {count}`, as in `manual_backward(loss / {count})`; only the Trainer's "
    "automatic optimization divides for you.",
)
DIVIDED_BY_ACCUMULATION = Reason(
    "wrong_scale",
    "The step divides its loss by {count}, and Lightning does so again.",
    "Return the plain mean over the batch; Lightning averages over batches and ranks.",
)
DIVIDED_BY_RANKS = DIVIDED_BY_ACCUMULATION._replace(
    summary="The step divides its loss by {count}, and DDP does so again."
)
CLEARED_IN_WINDOW = Reason(
    "wrong_scale",
    "Only the last of the accumulated batches reaches the optimizer.",
    "Do not call `zero_grad` yourself: Lightning does, once for each optimizer step.",
)
SUMMED_OVER_RANKS = Reason(
    "wrong_scale",
    "The ranks' gradient is {factor:.3g} times that of their combined batch.",
    "Divide by the world size in your communication hook.",
)
LOST_IN_GATHER = Reason(
    "wrong_scale",
    "The loss uses values from other ranks, but no gradient flows back to them, so DDP's average "
    "is not the gradient of the combined batch.",
    "Gather with `self.all_gather(x, sync_grads=True)`; if every rank computes the same loss, "
    "multiplying it by the world size does as well.",
    {"Measured": "The loss changes {factor:.3g} times as fast as the gradient says."},
)
GLOBAL_COUNT = Reason(
    "wrong_scale",
    "Each rank divides its own sum by the count of all ranks, and DDP then averages, so the "
    "gradient is {ranks} times too small.",
    "Multiply the loss by `self.trainer.world_size`, or divide by the ranks' mean count.",
)
RANKS_DIFFER = Reason(
    "rank_mismatch",
    "Ranks 0 and {rank} end the step with different gradients, so their copies of the model drift "
    "apart.",
    facts={"Differs": "{names}, by up to {error:.3g} of the norm."},
)


def describe(verdict: Verdict, position: Position | None = None) -> Finding:
    reason, site, values = verdict.reason, verdict.site, _values_of(verdict)
    summary = reason.summary.format(**values)
    facts = {label: text.format(**values) for label, text in reason.facts.items()}
    if worst := verdict.worst:
        gap = f"gradient of {worst.parameter} "
        if verdict.cause in ("not_repeatable", "device_mismatch"):
            facts = {"Worst": f"The {gap}differs by {worst.error:.3g} of its norm."} | facts
        else:
            missed = f"misses the mean of its parts by {worst.error:.3g} of their norm"
            facts["Worst"] = f"At batch size {verdict.size}, the {gap}{missed}."
    if verdict.symptom:
        facts["Symptom"] = describe(verdict.symptom).summary
    if values.get("is_local"):
        summary += f" {_OWN_NEGATIVES}"
    for label, topics in (("Also tested", verdict.also_tested), ("Left out", verdict.left_out)):
        if topics and verdict.cause in PASSING:
            summary += f" {label}: {'; '.join(_TOPICS[topic] for topic in topics)}."
    if verdict.cpu:
        facts["CPU"] = _comparison(verdict.cpu, "Not compared")
        summary += f" {_comparison(verdict.cpu, 'The CPU was not compared')}" * verdict.passed
    fields: dict[str, Any] = {**(site.fields() if site else {}), **(position or {})}
    if fields.get("module") is None and fields.get("file") is None:
        fields["module"] = verdict.module
    if verdict.rank is not None:
        fields["rank"] = verdict.rank
    evidence = site.evidence() if site else {"facts": {}}
    evidence["facts"] |= facts
    error = {"gradient_error": values["share"]} if verdict.cause == "uneven_weighting" else {}
    severity: Severity = "error" if verdict.cause in _ERRORS else "warning"
    return Finding(
        check="gradient",
        severity=severity if verdict.is_alarm else "note",
        cause=verdict.cause,
        summary=summary,
        hint=reason.hint.format(**values) if reason.hint else _HINTS.get(verdict.cause),
        evidence=evidence | error | {"first_bad_size": verdict.size, "table": verdict.table},
        **fields,
    )


def _values_of(verdict: Verdict) -> dict[str, Any]:
    values: dict[str, Any] = {"size": verdict.size, "op": verdict.site and verdict.site.op}
    values |= verdict.values
    values["mean"] = "a count-weighted mean" if verdict.is_weighted else "the mean"
    if sizes := values.get("sizes"):
        values["span"] = f"sizes {sizes[0]} to {sizes[-1]}" if sizes[1:] else f"size {sizes[0]}"
    if isinstance(error := values.get("error"), str):
        values["error"] = error.rstrip(".")
    values["names"] = listed(values.get("names", ()))
    counts = values.get("counts", ())
    values["counts"] = ", ".join(f"{count:.6g}" for count in counts)
    if more := values.get("batches", len(counts)) - len(counts):
        values["counts"] += f" and {more} more"
    used = {"gradient accumulation": values.get("accumulates"), "DDP": values.get("has_ranks")}
    values["averagers"] = " with ".join(filter(used.get, used))
    return values


def _comparison(cpu: CpuComparison, not_compared: str) -> str:
    if cpu.shares_fault:
        return "The fault shows on the CPU too, or comes from reduced precision."
    agreed = f"The CPU gives the same gradient at batch size {cpu.agreeing_size}"
    obstacle = _CPU_OBSTACLES[cpu.obstacle].format(cpu.detail)
    return f"{agreed if cpu.agreeing_size else not_compared}{obstacle}."
