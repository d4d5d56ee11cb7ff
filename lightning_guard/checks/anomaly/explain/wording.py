"""Put a located NaN or Inf into words."""

from typing import Any, NamedTuple, cast

import torch

from lightning_guard.checks.anomaly.explain.classify import OpFault, Refused
from lightning_guard.checks.anomaly.explain.located import Fix, Located
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.hints import (
    CHANGE_NAMES,
    FOR_CHANGE,
    IN_A_LIBRARY,
    LEAKED_THROUGH_BACKWARD,
    WRONG_SIGN,
    hint_for,
)
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.findings.fields import Position, Stage
from lightning_guard.findings.render import CALLER, OWN_LINE

_CAUSES = {"input": "bad_input", "state": "bad_state", "constant": "domain"}
_CAUSES |= {"uninitialised": "not_reproducible"}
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


class _Words(NamedTuple):
    """What one kind of origin adds to a fault. No `hint` means the cause's usual one."""

    summary: str
    evidence: dict[str, Any]
    facts: dict[str, str]
    hint: str | None = None


def describe(found: Located, position: Position) -> Fault:
    origin, sink = found.origin, _SINKS[found.sink.kind].format(found.sink.name)
    site, stage = origin.site, "backward" if origin.site and origin.site.backward else "forward"
    if origin.kind in ("input", "state"):
        words, site, stage = _already_there(found, origin.place, sink), None, origin.kind
    elif origin.op_fault and site:
        words = _of_op(found, site, origin.op_fault, sink)
    else:
        words = _brought_in(found, sink)
    summary, evidence, facts, hint = words
    names = [f"{each.op} ({each.module})" if each.module else each.op for each in found.path]
    if len(names) > 1:
        shown = names if len(names) <= 5 else [*names[:3], "...", names[-1]]
        facts["Path"] = " -> ".join([*shown, sink])
    if not found.follows_data:
        doubt = "it may follow their position or a random draw"
        facts["Caveat"] = f"Replacing these samples did not remove the fault: {doubt}."
    if is_handled := found.sink.kind == "stand_in":
        instead = f"a loss of {found.sink.name}" if found.sink.name else "no loss"
        summary += f" The step then gave {instead}."
    path = [s.fields() | {"stage": "backward" if s.backward else "forward"} for s in found.path]
    evidence.update(reached=sink, path=path, reproducible=True, element=origin.element)
    return Fault(
        origin.op_fault.cause if origin.op_fault else _CAUSES.get(origin.kind, "unknown"),
        summary,
        hint,
        site=site,
        facts=facts,
        evidence=evidence,
        position=position,
        stage=cast(Stage, stage),
        place=origin.place,
        origin=origin.kind,
        samples=found.samples,
        batch_size=found.batch_size,
        may_be_from_weights=origin.fed_by.uses_state and not found.traits,
        is_from_data=origin.is_from_data,
        follows_data=found.follows_data,
        is_handled=is_handled,
    )


def _of_op(found: Located, site: Site, fault: OpFault, sink: str) -> _Words:
    if fault.refused:
        words = _refused(found, site, fault, fault.refused)
    else:
        words = _born(site, fault, sink, found)
    fix, hint = found.fix, words.hint
    if fix:
        hint = FOR_CHANGE.get(fix.changes[0].kind, hint)
    if sign := found.sign:
        made = sign.site and f"`{sign.site.op}` at {sign.site.file}:{sign.site.line}"
        source = WRONG_SIGN.format(made or f"`{sign.place}`", sign.lowest)
        # A clamp would only hide a wrong sign under a root. The other hints also fit real data.
        is_root = site.op in ("sqrt", "rsqrt")
        hint, fix = (source, None) if is_root else (f"{hint} {source}", fix)
        words.evidence["sign_from"] = sign.place or made
    if found.underflow:
        words.evidence["underflow"] = True
        lost = f"The operand was lost to underflow or rounding in {fault.dtype}"
        words.facts["Underflow"] = f"{lost}: in {found.underflow} the step is finite."
    traits = " and ".join(_TRAITS[each.kind].format(**each._asdict()) for each in found.traits[:2])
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


def _refused(found: Located, site: Site, fault: OpFault, refused: Refused) -> _Words:
    source, index = refused.source, list(found.origin.element)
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
    summary = f"The step raised {found.sink.name} after `{site.op}` had tested {value}."
    if refused.by_op:
        summary = f"`{site.op}` cannot take {value}, and the step raised {found.sink.name}."
    evidence = {"operands": fault.operands, "dtype": fault.dtype, "value": fault.value}
    return _Words(
        summary, evidence | {"place": source.place} if source.place else evidence, facts, hint
    )


def _already_there(found: Located, place: str | None, sink: str) -> _Words:
    facts, site = (
        {"Values": f"{place}: {found.origin.description}{_first_at(found)}"},
        found.origin.site,
    )
    # The op that first read the value is innocent, so it is a fact and not the finding's place.
    evidence = site.evidence() if site else {}
    evidence.pop("source", None)
    if site and site.file:
        caller = evidence["facts"].get(OWN_LINE) or evidence["facts"].get(CALLER)
        use = f"{site.op} at {site.file}:{site.line}"
        facts["First use"] = f"{use}, called from {caller}" if caller else use
    if found.finite_on_cpu is not None:
        evidence["finite_on_host"] = found.finite_on_cpu
    if found.finite_on_cpu:
        hint = (
            "Check on_after_batch_transfer and transfer_batch_to_device if you define them, and "
            "any cast to half precision; otherwise suspect the copy: a pinned buffer reused "
            "during a non_blocking transfer, or faulty device memory."
        )
        summary = f"{place} was finite on the CPU and holds NaN or Inf on the device."
        return _Words(summary, evidence, facts, hint)
    if found.finite_on_cpu is False:
        facts["Transfer"] = "Not at fault: the values were bad on the CPU already."
    when = "when it arrived" if found.origin.kind == "input" else "before the step"
    return _Words(f"{place} already held NaN or Inf {when}, which reached {sink}.", evidence, facts)


def _born(site: Site, fault: OpFault, sink: str, found: Located) -> _Words:
    evidence: dict[str, Any] = {key: getattr(fault, key) for key in ("operands", "result", "dtype")}
    operands = "; ".join(f"{name} = {value}" for name, value in fault.operands.items())
    if site.derivative:
        operands = f"the derivative ran {fault.op} with {operands}"
    if fault.elements > 1:
        operands += f" (the first of {fault.elements:,} elements)"
    if found.origin.element:
        operands += f", for the result's index {list(found.origin.element)}"
    facts, hint = {"Operands": operands}, hint_for(fault.cause, site.op)
    if fault.cause == "overflow":
        evidence |= {"wider_dtype": fault.wider, "true_magnitude": fault.true_magnitude}
        facts["Verdict"] = _overflow_verdict(fault)
        if fault.wider and fault.dtype == "float16":
            hint = f"Run this op in {fault.wider}, or train with bf16-mixed. {hint}"
    elif fault.finite_on_repeat:
        facts["Verdict"] = "The same op on the same operands is finite on the CPU: not overflow."
        hint = hint_for("not_reproducible")
    if found.sink.kind == "gradient" and not site.backward:
        hint = f"{hint} {LEAKED_THROUGH_BACKWARD}"
    subject = f"The derivative of {site.op}" if site.derivative else f"`{site.op}`"
    how = _HOW[fault.cause]
    if site.backward and not site.derivative:
        subject += " in a custom backward"
        how = "returned {result}" if fault.cause == "singular_gradient" else how
    how = how.format(result=fault.result, dtype=fault.dtype)
    return _Words(f"{subject} {how}, which reached {sink}.", evidence, facts, hint)


def _brought_in(found: Located, sink: str) -> _Words:
    facts = {"Values": found.origin.description} if found.origin.description else {}
    if found.origin.kind == "uninitialised":
        hint = "Write every element before it is read, or allocate with torch.zeros."
        return _Words(
            f"Uninitialised memory held NaN or Inf, which reached {sink}.", {}, facts, hint
        )
    if found.origin.kind == "kernel":
        facts["Values"] += _first_at(found)
        hint = "Compare the kernel with a plain torch version of it on this batch."
        summary = "Code outside torch wrote NaN or Inf to the tensor that this line allocates"
        return _Words(f"{summary}, which reached {sink}.", {}, facts, hint)
    if found.origin.kind == "constant":
        hint = (
            "Keep this value out of the result; for a mask, use torch.finfo(dtype).min. If it "
            "comes from Python or NumPy arithmetic, look there."
        )
        return _Words(f"A NaN or Inf given as a constant reached {sink}.", {}, facts, hint)
    source = (
        "another rank" if found.origin.kind == "remote" else "a global, NumPy or a custom kernel"
    )
    hint = "Test the operands of this line, and the code that computes them."
    summary = f"A NaN or Inf came in from {source} and reached {sink}."
    return _Words(summary, {"from_another_rank": found.origin.kind == "remote"}, facts, hint)


def _first_at(found: Located) -> str:
    return f", the first at index {list(found.origin.element)}" if found.origin.element else ""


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
