"""Every sentence of the anomaly check. `hints.py` has the advice by cause and op."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lightning_guard.checks.anomaly.explain.classify import OpFault, Refused
from lightning_guard.checks.anomaly.fault import (
    Damaged,
    Diverged,
    Fault,
    Fix,
    Hook,
    Located,
    NotReproduced,
    NotRerun,
    Spiked,
    Symptom,
)
from lightning_guard.checks.anomaly.hints import (
    CHANGE_NAMES,
    FOR_CHANGE,
    IN_A_LIBRARY,
    IN_THE_WEIGHTS,
    LEAKED_THROUGH_BACKWARD,
    TOO_HIGH_A_RATE,
    WRONG_SIGN,
    hint_for,
)
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.findings.errors import who_raised
from lightning_guard.findings.finding import Finding, Position
from lightning_guard.findings.render import CALLER, OWN_LINE, listed

if TYPE_CHECKING:
    from lightning_guard.checks.anomaly.fault_counts import Tally

IN_PROGRESS = "rerunning an anomalous step"
INTERRUPTED = "the run was interrupted"
SHARDED = "one rank cannot run a sharded model alone"
UNLOCATED = {"spike": "spike, not located", "removed": "NaN or Inf that was removed, not located"}
FALLBACK = "from now on only tests the loss and the gradients"
HAS_FAILED = "the diagnosis has failed, as an earlier warning says"
UNWRITABLE = "it could not be written"

_HOW = {
    "domain": "got an argument outside its domain and returned {result}",
    "division_by_zero": "divided by zero and returned {result}",
    "empty_reduction": "had too few elements to reduce and returned {result}",
    "overflow": "overflowed {dtype} and returned {result}",
    "singular_gradient": "is singular here and returned {result}",
    "unknown": "returned {result} from finite operands",
}
_SINKS = {
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "buffer": "the buffer {}",
    "output": "{}",
    "error": "the step's {}",
    "stand_in": "a test in the step",
}
_TRAITS = {
    "large": "`{place}` reaches {value:.3g}",
    "negative": "`{place}` has negative values, such as {value:.3g}",
    "constant": "`{place}` is {value:.3g} throughout a sample",
    "zero": "`{place}` has zeros",
}
_MOST_NAMED = 3
# What happened, and the fix.
_DAMAGE = {
    "option": ("ran with {key} = {setting}", "Look at the scheduler or the code that sets {key}."),
    "state": (
        "overflowed {dtype} in its state `{key}`, although the gradient was finite",
        "Find what made the gradient so large, set gradient_clip_val, and resume from an earlier "
        "checkpoint: this state does not recover.",
    ),
    "eps": (
        "divided by zero: `{key}` is 0 there, and eps = {setting} is 0 in {dtype}",
        "Keep the trained weights in float32 (16-mixed, not 16-true), or raise eps (to 1e-4 for "
        "float16).",
    ),
    "weights": (
        "overflowed {dtype}, although the gradient was finite",
        "Lower the learning rate or set gradient_clip_val, and keep weights in float32.",
    ),
    "unknown": (
        "made it NaN, although the gradient was finite",
        "Look for 0/0 in the optimizer's formula, and at hooks that edit gradients or weights.",
    ),
}
_OUTCOMES = {
    "scale_fell": (
        "Scaler",
        "The loss scale has fallen to {scale:.3g}; {times} batches in a row failed.",
    ),
    "scaler_skips": (
        "Scaler",
        "The GradScaler skips non-finite gradients; its scale is {scale:.3g}.",
    ),
    "skipped": ("Skipped", "The batch was skipped; repeats are counted and not printed."),
    "removed": (
        "No harm",
        "No update has applied this value: your code has removed it, or has left the update out. "
        "Repeats are counted and not printed.",
    ),
    "in_state": ("No skip", "A skip cannot repair the model's state."),
    "impatient": ("No skip", "{times} batches in a row were bad, more than `patience`."),
    "irreversible": ("No skip", "This batch had changed the model beyond undoing."),
    "no_undo": ("No skip", "Undoing the batch failed: {error}"),
    "rolled_back": (
        "Rollback",
        "Number {times}: the run goes on with the weights and the optimizer of global step {step}.",
    ),
    "backed_off": ("New rate", "The learning rate is now {scale:.3g} times the scheduled one."),
    "exhausted": ("Rollback", "None is left: `max_rollbacks` is {times}."),
    "no_state": ("Rollback", "No earlier state that would mend this is kept."),
}


class _Words(NamedTuple):
    """What one kind of diagnosis adds to a finding. No `hint` means the cause's usual one."""

    summary: str
    evidence: dict[str, Any]
    facts: dict[str, str]
    hint: str | None = None


def describe(fault: Fault) -> Finding:
    words = _words_for(fault)
    code = fault.site.evidence() if fault.site else {"facts": {}}
    evidence, facts = code | words.evidence, words.facts
    if rows := fault.rows:
        doubt = ", if your collate_fn keeps the samples in order" * (rows.of_batch is not None)
        beneath = f" ({listed(rows.underlying)} beneath its Subset)" if rows.underlying else ""
        facts = {"Rows": f"{listed(rows.indices)} of the dataset{beneath}{doubt}"} | facts
    if names := list(fault.identifiers.items())[:_MOST_NAMED]:
        named = (f"{place} = {listed(values, _MOST_NAMED)}" for place, values in names)
        facts = {"Named": "; ".join(named)} | facts
    optional = {
        "place": fault.place,
        "batch_size": fault.batch_size,
        "follows_data": None if fault.follows_data else False,
        "dataset_indices": rows and rows.indices,
        "batch_dataset_indices": rows and rows.of_batch,
        "underlying_dataset_indices": rows and rows.underlying,
        "sample_identifiers": fault.identifiers or None,
        "handled_by_step": fault.is_handled or None,
        "checkpoint": fault.checkpoint and fault.checkpoint[0],
        "dataloader_idx": fault.dataloader_idx,
        "bundle": fault.bundle,
    }
    evidence |= {key: value for key, value in optional.items() if value is not None}
    hint = words.hint or hint_for(fault.cause)
    if fault.early:
        updates, rate = fault.early
        hint = f"{TOO_HIGH_A_RATE.format(f'{updates} update' + 's' * (updates > 1), rate)} {hint}"
    return Finding(
        check="anomaly",
        severity=fault.severity,
        cause="not_checked" if fault.severity == "note" else fault.cause,
        summary=words.summary,
        hint=hint,
        stage=fault.stage,
        samples=fault.samples,
        time=fault.time,
        evidence=evidence | {"facts": facts | code["facts"] | dict(_remarks(fault))},
        **fault.position,
        **fault.where,
    )


def limited_by(engine: str) -> Finding:
    summary = f"Under {engine} only the loss and the buffers are tested, and no step is rerun."
    hint = "To locate a fault, run the model under DDP or ModelParallelStrategy."
    return Finding(
        check="anomaly", severity="note", cause="not_checked", summary=summary, hint=hint
    )


def not_replayed(original: Finding, reason: str) -> Finding:
    return _note_on(original, "not_checked", f"The step cannot be replayed: {reason}.")


def finite_now(original: Finding, ran_on: str, runs_on: str) -> Finding:
    if original.cause == "not_reproducible":
        summary = "The step is finite, but it already was when it was first rerun."
        return _note_on(original, "not_checked", summary)
    note = _note_on(original, "resolved", f"The step that gave {original.cause} is finite now.")
    hint = (
        f"It ran on {ran_on}, whose kernels and random numbers differ from {runs_on}'s: make sure "
        "that the unfixed model fails here too."
    )
    return note if ran_on == runs_on else replace(note, hint=hint)


def summary_of(tally: "Tally", rows: dict[str, list[int | str]]) -> list[str]:
    total = tally.faults.total()
    batches = "batch" if total == 1 else "batches"
    rollbacks = f", {tally.rollbacks} rolled back" if tally.rollbacks else ""
    lines = [f"{total} anomalous {batches}, {tally.skipped_batches} skipped{rollbacks}."]
    lines += [f"  {count} x {tally.labels[key]}" for key, count in tally.faults.items()]
    for phase, indices in rows.items():
        lines.append(f"  Rows of the {phase} dataset: {', '.join(map(str, indices))}")
    return lines


def label_of(fault: Fault) -> str:
    """Name a fault in a list."""
    if isinstance(fault.detail, Diverged):
        return f"divergence since global step {fault.detail.foot.step}"
    if fault.site and fault.site.file:
        return f"{fault.cause} at {fault.site.file}:{fault.site.line}"
    return f"{fault.cause} in {fault.place or fault.where['module'] or fault.position['phase']}"


def logged_name(name: str) -> str:
    return f'the logged value "{name}"'


def raised(error: Exception) -> str:
    who = "the rerun" if who_raised(error) == "the step" else "lightning_guard"
    return f"{who} raised {type(error).__name__}: {error}".splitlines()[0]


def timed_out(seconds: float) -> str:
    return f"the ranks' reruns did not finish in {seconds:g} s"


def _note_on(original: Finding, cause: str, summary: str) -> Finding:
    position = {key: getattr(original, key) for key in (*Position.__annotations__, "run_id")}
    return Finding(check="anomaly", severity="note", cause=cause, summary=summary, **position)


def _remarks(fault: Fault) -> Iterator[tuple[str, str]]:
    if fault.not_rewound:
        state = listed(fault.not_rewound, 3)
        yield "Inexact", f"The rerun began with {state} as the step had left it, so was not exact."
    if not fault.follows_data:
        doubt = "it may follow their position or a random draw"
        yield "Caveat", f"Replacing these samples did not remove the fault: {doubt}."
    if fault.has_other_draws:
        cause = "Compiled code draws other random numbers than a rerun can"
        yield "Caveat", f"{cause}; this is how the step fails on other, or extreme, draws."
    if fault.cut_short:
        yield "Cut short", f"No samples were sought: {fault.cut_short}."
    if fault.bundle or fault.not_bundled:
        yield "Bundle", fault.bundle or f"Not saved: {fault.not_bundled}."
    for outcome in fault.outcomes:
        label, text = _OUTCOMES[outcome.kind]
        yield label, text.format(**outcome._asdict())
    if fault.checkpoint:
        yield "Resume", "From {}, with the weights of global step {}.".format(*fault.checkpoint)


def _words_for(fault: Fault) -> _Words:
    match detail := fault.detail:
        case Located():
            words = _located(detail, fault.place)
            return _between_steps(fault, words) if fault.noticed_at else words
        case NotReproduced():
            return _not_reproduced(detail, fault.hooks, is_exact=not fault.not_rewound)
        case NotRerun():
            return _not_rerun(detail)
        case Spiked():
            return _spiked(detail)
        case Diverged():
            return _diverged(detail)
        case Damaged():
            return _damaged(detail, str(fault.place), fault.cause)


def _located(origin: Located, place: str | None) -> _Words:
    sink = _SINKS[origin.sink.kind].format(origin.sink.name)
    if origin.kind in ("input", "state"):
        words = _already_there(origin, place, sink)
    elif origin.op_fault and origin.site:
        words = _of_op(origin, origin.site, origin.op_fault, sink)
    else:
        words = _brought_in(origin, sink)
    names = [f"{site.op} ({site.module})" if site.module else site.op for site in origin.path]
    if len(names) > 1:
        shown = names if len(names) <= 5 else [*names[:3], "...", names[-1]]
        words.facts["Path"] = " -> ".join([*shown, sink])
    path = [s.fields() | {"stage": "backward" if s.backward else "forward"} for s in origin.path]
    words.evidence.update(reached=sink, path=path, reproducible=True, element=origin.element)
    if origin.sink.kind == "stand_in":
        instead = f"a loss of {origin.sink.name}" if origin.sink.name else "no loss"
        words = words._replace(summary=f"{words.summary} The step then gave {instead}.")
    return words


def _between_steps(fault: Fault, words: _Words) -> _Words:
    noticed = fault.noticed_at or {}
    where = f"{noticed['phase']} batch {noticed['batch_idx']} of epoch {noticed['epoch']}"
    reached = words.evidence["reached"]
    summary = f"{fault.place} became NaN or Inf after this batch's step,"
    summary += f" and reached {reached} in {where}."
    hooks = [hook for hook in fault.hooks if hook.names_it] or fault.hooks
    if not hooks:
        return words._replace(summary=summary)
    why = "mention it" if hooks[0].names_it else "ran in between"
    places = [f"{hook.name} at {hook.file}:{hook.line}" for hook in hooks]
    words.facts["Hooks"] = f"Those that {why}: {listed(places, _MOST_NAMED)}"
    words.evidence["hooks"] = names = [hook.name for hook in hooks]
    suspects = listed(names, _MOST_NAMED)
    hint = f"Check what {suspects} may write to {fault.place}, such as a mean of nothing or 0/0."
    return words._replace(summary=summary, hint=hint)


def _of_op(origin: Located, site: Site, fault: OpFault, sink: str) -> _Words:
    if fault.refused:
        words = _refused(origin, site, fault, fault.refused)
    else:
        words = _born(site, fault, sink, origin)
    fix, hint = origin.fix, words.hint
    if fix:
        hint = FOR_CHANGE.get(fix.changes[0].kind, hint)
    if sign := origin.sign:
        made = sign.site and f"`{sign.site.op}` at {sign.site.file}:{sign.site.line}"
        source = WRONG_SIGN.format(made or f"`{sign.place}`", sign.lowest)
        # A clamp would only hide a wrong sign under a root. The other hints also fit real data.
        is_root = site.op in ("sqrt", "rsqrt")
        hint, fix = (source, None) if is_root else (f"{hint} {source}", fix)
        words.evidence["sign_from"] = sign.place or made
    if origin.underflow:
        words.evidence["underflow"] = True
        lost = f"The operand was lost to underflow or rounding in {fault.dtype}"
        words.facts["Underflow"] = f"{lost}: in {origin.underflow} the step is finite."
    traits = " and ".join(_TRAITS[each.kind].format(**each._asdict()) for each in origin.traits[:2])
    if site.is_in_library:
        hint = f"{IN_A_LIBRARY} Here {traits}." if traits else f"{IN_A_LIBRARY} {hint}"
    elif traits:
        words.facts["Data"] = f"{traits}."
    if fix:
        words.evidence["fix_verified"] = fix.is_verified
        hint = f"{hint} {_proof(fix)}"
    return words._replace(hint=hint)


def _proof(fix: Fix) -> str:
    names = (CHANGE_NAMES[kind].format(spell(setting)) for kind, setting in fix.changes)
    changes = " and ".join(name.removesuffix(" here") for name in names)
    changes += " here" * CHANGE_NAMES[fix.changes[0].kind].endswith(" here")
    losses = " and ".join(f"{loss:.3g}" for loss in fix.losses)
    subject = "losses are" if len(fix.losses) > 1 else "loss is"
    if not fix.is_finite:
        return f"With {changes}, the step still fails, so that is not enough."
    if fix.is_huge:
        return (
            f"With {changes}, this step's {subject} {losses}: finite, but far too large for that "
            "to be a fix. Look at the scale of the data, and at the learning rate."
        )
    if not fix.losses:
        return f"With {changes}, this step's results are finite."
    return f"With {changes}, this step's {subject} {losses} and every gradient is finite."


def _refused(origin: Located, site: Site, fault: OpFault, refused: Refused) -> _Words:
    source, index = refused.source, list(origin.element)
    value = f"the value {fault.result}"
    hint = "Bring this value into range where it is made: by a clamp, or by scaling it."
    if refused.operand == "matrix":
        value = f"a matrix whose least eigenvalue or singular value is {fault.result}"
        hint = "Add a small multiple of the identity to the matrix, or compute it in float64."
    facts = {"Operands": f"{refused.operand} = {fault.operands[refused.operand]}"}
    facts["Operands"] += f", at index {index}" * bool(index)
    if made := source.site:
        facts["From"] = f"`{made.op}` at {made.file}:{made.line}"
    elif source.place:
        facts["From"], value = source.place, f"{value} in {source.place}"
        hint = hint if source.uses_state else "Repair or drop these samples in the data pipeline."
    summary = f"The step raised {origin.sink.name} after `{site.op}` had tested {value}."
    if refused.by_op:
        summary = f"`{site.op}` cannot take {value}, and the step raised {origin.sink.name}."
    evidence = {"operands": fault.operands, "dtype": fault.dtype, "value": fault.value}
    return _Words(
        summary, evidence | {"place": source.place} if source.place else evidence, facts, hint
    )


def _already_there(origin: Located, place: str | None, sink: str) -> _Words:
    facts, site = {"Values": f"{place}: {origin.values}{_first_at(origin)}"}, origin.site
    # The op that first read the value is innocent, so it is a fact and not the finding's place.
    evidence = site.evidence() if site else {}
    evidence.pop("source", None)
    if site and site.file:
        caller = evidence["facts"].get(OWN_LINE) or evidence["facts"].get(CALLER)
        use = f"{site.op} at {site.file}:{site.line}"
        facts["First use"] = f"{use}, called from {caller}" if caller else use
    if origin.finite_on_cpu is not None:
        evidence["finite_on_host"] = origin.finite_on_cpu
    if origin.finite_on_cpu:
        hint = (
            "Check on_after_batch_transfer and transfer_batch_to_device if you define them, and "
            "any cast to half precision; otherwise suspect the copy: a pinned buffer reused "
            "during a non_blocking transfer, or faulty device memory."
        )
        summary = f"{place} was finite on the CPU and holds NaN or Inf on the device."
        return _Words(summary, evidence, facts, hint)
    if origin.finite_on_cpu is False:
        facts["Transfer"] = "Not at fault: the values were bad on the CPU already."
    when = "when it arrived" if origin.kind == "input" else "before the step"
    return _Words(f"{place} already held NaN or Inf {when}, which reached {sink}.", evidence, facts)


def _born(site: Site, fault: OpFault, sink: str, origin: Located) -> _Words:
    evidence: dict[str, Any] = {key: getattr(fault, key) for key in ("operands", "result", "dtype")}
    operands = "; ".join(f"{name} = {value}" for name, value in fault.operands.items())
    if site.derivative:
        operands = f"the derivative ran {fault.op} with {operands}"
    if fault.elements > 1:
        operands += f" (the first of {fault.elements:,} elements)"
    if origin.element:
        operands += f", for the result's index {list(origin.element)}"
    facts, hint = {"Operands": operands}, hint_for(fault.cause, site.op)
    if fault.cause == "overflow":
        evidence |= {"wider_dtype": fault.wider, "true_magnitude": fault.true_magnitude}
        facts["Verdict"] = _overflow_verdict(fault)
        if fault.wider and fault.dtype == "float16":
            hint = f"Run this op in {fault.wider}, or train with bf16-mixed. {hint}"
    elif fault.finite_on_repeat:
        facts["Verdict"] = "The same op on the same operands is finite on the CPU: not overflow."
        hint = hint_for("not_reproducible")
    if origin.sink.kind == "gradient" and not site.backward:
        hint = f"{hint} {LEAKED_THROUGH_BACKWARD}"
    subject = f"The derivative of {site.op}" if site.derivative else f"`{site.op}`"
    how = _HOW[fault.cause]
    if site.backward and not site.derivative:
        subject += " in a custom backward"
        how = "returned {result}" if fault.cause == "singular_gradient" else how
    how = how.format(result=fault.result, dtype=fault.dtype)
    return _Words(f"{subject} {how}, which reached {sink}.", evidence, facts, hint)


def _brought_in(origin: Located, sink: str) -> _Words:
    facts = {"Values": origin.values} if origin.values else {}
    if origin.kind == "uninitialised":
        hint = "Write every element before it is read, or allocate with torch.zeros."
        return _Words(
            f"Uninitialised memory held NaN or Inf, which reached {sink}.", {}, facts, hint
        )
    if origin.kind == "kernel":
        facts["Values"] += _first_at(origin)
        hint = "Compare the kernel with a plain torch version of it on this batch."
        summary = "Code outside torch wrote NaN or Inf to the tensor that this line allocates"
        return _Words(f"{summary}, which reached {sink}.", {}, facts, hint)
    if origin.kind == "constant":
        hint = (
            "Keep this value out of the result; for a mask, use torch.finfo(dtype).min. If it "
            "comes from Python or NumPy arithmetic, look there."
        )
        return _Words(f"A NaN or Inf given as a constant reached {sink}.", {}, facts, hint)
    source = "another rank" if origin.kind == "remote" else "a global, NumPy or a custom kernel"
    hint = "Test the operands of this line, and the code that computes them."
    summary = f"A NaN or Inf came in from {source} and reached {sink}."
    return _Words(summary, {"from_another_rank": origin.kind == "remote"}, facts, hint)


def _not_reproduced(detail: NotReproduced, hooks: Sequence[Hook], *, is_exact: bool) -> _Words:
    rerun, hint = "an exact rerun with the same batch, weights and random numbers was finite", None
    if detail.follows == "draw":
        rerun = "only with the random numbers that compiled code drew: with others it is finite"
        hint = (
            "Look for an op that fails on a rare draw. With torch._inductor.config.fallback_random "
            "= True, compiled code draws as a rerun does, and the line can be named."
        )
    elif detail.follows == "compiler":
        rerun = "only in compiled code: the same step is finite in eager mode"
        hint = (
            'Narrow it down with torch.compile(backend="aot_eager") and torch.compiler.disable on '
            "parts of the model, then report it to PyTorch."
        )
    elif detail.has_other_masks:
        rerun = "a rerun was finite with other dropout masks: cuDNN cannot repeat an RNN's"
        hint = (
            "Set torch.backends.cudnn.enabled = False, or put nn.Dropout between RNNs of one layer "
            "each. A rerun then draws as the step did, and the line can be named."
        )
    elif detail.follows == "edit":
        rerun = "only at the update: the backward pass had left it finite"
        hint = "Check what the loop does to gradients between `backward` and `optimizer.step()`."
    elif hooks:
        rerun = "a rerun, which leaves out the callbacks, was finite"
        hint = f"Check what {listed([hook.name for hook in hooks], _MOST_NAMED)} does to gradients."
    elif not is_exact:
        rerun, hint = "a rerun was finite", "Look at what the step does with that state."
    evidence = {"reproducible": bool(detail.follows), "compiled_only": detail.follows == "compiler"}
    return _Words(f"{_subject(detail.symptom)} was NaN or Inf, but {rerun}.", evidence, {}, hint)


def _not_rerun(detail: NotRerun) -> _Words:
    symptom, reason, bad_inputs = detail
    facts = {}
    if bad_inputs is not None:
        listing = "; ".join(f"{place}: {values}" for place, values in list(bad_inputs.items())[:3])
        facts["Batch"] = listing or "Every tensor in it is finite."
    if not symptom.loss and symptom.gradients:
        facts["Clean"] = "The loss was finite."
        facts["Affected"] = f"The gradients of {listed(symptom.gradients[::-1], 4)}."
    summary = f"{_subject(symptom)} is NaN or Inf, and the step could not be rerun: {reason}."
    return _Words(summary, {"not_rerun": reason}, facts)


def _spiked(detail: Spiked) -> _Words:
    spike, facts = detail.spike, {}
    summary = f"The {spike.quantity} is {spike.value:.3g}: finite, but close to overflowing."
    if spike.recent:
        recent = "it was recently between {:.3g} and {:.3g}".format(*spike.recent)
        summary = f"The {spike.quantity} leapt to {spike.value:.3g}; {recent}."
    if leap := detail.leap:
        usual = f"{leap.usual:.3g} on ordinary samples"
        facts["Start"] = f"This op's result reaches {leap.peak:.3g}, against {usual}."
    if detail.largest:
        facts["Largest"] = "The gradient of {}, with norm {:.3g}.".format(*detail.largest)
    if detail.is_in_weights:
        facts["Verdict"] = "An earlier batch spikes now too: the weights are at fault."
    if detail.not_rerun:
        facts["No rerun"] = f"The step could not be rerun: {detail.not_rerun}."
    again = {} if detail.on_rerun is None else {"on_rerun": detail.on_rerun}
    hint = IN_THE_WEIGHTS if detail.is_in_weights else None
    return _Words(summary, spike._asdict() | again, facts, hint)


def _diverged(detail: Diverged) -> _Words:
    foot, last = detail.foot, detail.course[-1]
    began = f"from {foot.loss:.3g} at global step {foot.step}"
    summary = f"Training is diverging: the loss has climbed {began} to {last.loss:.3g}."
    if detail.has_ended:
        by_way_of = f" to {last.loss:.3g}, and then" * (last != foot)
        summary = f"Training has diverged: the loss went {began}{by_way_of} to NaN or Inf."
    rate = detail.learning_rate if foot.learning_rate is None else foot.learning_rate
    rates = f"was {rate:.3g} when the climb began, and is {detail.learning_rate:.3g} now"
    if rate == detail.learning_rate:
        rates = f"is {rate:.3g}"
    schedule = f"set by {listed(detail.schedulers)}" if detail.schedulers else "with no scheduler"
    facts, hint = {"Rate": f"The learning rate {rates}, {schedule}."}, hint_for("divergence")
    if detail.first_to_grow:
        module, growth = detail.first_to_grow
        facts["Grew"] = f"First the weights of {module or 'the model itself'}"
        facts["Grew"] += "." if detail.has_ended else f", to {growth:.3g} times their size."
    if detail.scaled_back is not None:
        loss = f"this batch's loss is {detail.scaled_back:.3g}"
        facts["Verdict"] = f"With the weights scaled back to their earlier size, {loss}."
    if detail.leap_at is not None:
        leap = f"The loss leapt at global step {detail.leap_at}, before the weights had grown"
        hint = f"{leap}: look at that batch too. {hint}"
    table = [point._asdict() for point in detail.course]
    return _Words(
        summary, {"since_step": foot.step, "learning_rate": rate, "table": table}, facts, hint
    )


def _first_at(origin: Located) -> str:
    return f", the first at index {list(origin.element)}" if origin.element else ""


def _damaged(detail: Damaged, parameter: str, cause: str) -> _Words:
    values = {"key": detail.key, "dtype": detail.dtype, "setting": spell(float(detail.setting))}
    what, hint = (text.format(**values) for text in _DAMAGE[detail.by])
    who = detail.optimizer or "An update"
    state_key = None if detail.by == "option" else detail.key
    evidence = {"parameter": parameter, "state_key": state_key, "optimizer": who}
    if cause == "overflow":
        evidence["wider_dtype"] = {"float16": "float32", "float64": None}.get(
            detail.dtype, "float64"
        )
    facts = {"Values": f"{detail.key if detail.by == 'state' else parameter}: {detail.values}"}
    if detail.last_clean_step is not None:
        facts["Clean"] = f"The last full scan was at global step {detail.last_clean_step}."
    if detail.after:
        facts["Before"] = _spiked(detail.after).summary
    return _Words(f"{who}'s update of {parameter} {what}.", evidence, facts, hint)


def _subject(symptom: Symptom) -> str:
    if symptom.loss:
        return "The loss"
    if not symptom.results:
        return f"The gradient of {(symptom.gradients or symptom.removed)[-1]}"
    return re.sub("^the ", "The ", symptom.results[0])


def _overflow_verdict(fault: OpFault) -> str:
    opening = "Overflow, not memory corruption: it recurs on an exact rerun."
    if fault.true_magnitude is None:
        return f"{opening} No wider dtype would hold the largest value, not even float64."
    largest = torch.finfo(getattr(torch, fault.dtype)).max
    size = f"The true value reaches {fault.true_magnitude:.3g}"
    if fault.true_magnitude <= largest:
        size += ", but a step on the way to it is too large"
    remedy = f"{fault.wider} would hold it" if fault.wider else "no wider dtype is available"
    return f"{opening} {size}; {fault.dtype} ends at {spell(largest)}, and {remedy}."
