"""Put a located NaN or Inf into words."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.checks.anomaly.explain.observer import Sink
from lightning_guard.checks.anomaly.explain.sign import Sign
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.fix import log_space
from lightning_guard.checks.anomaly.fix.proof import Fix
from lightning_guard.checks.anomaly.hints import SAFE_WHERE, hint_for
from lightning_guard.checks.anomaly.trace.origins import Origin
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.findings.fields import Position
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
_TEST_THE_OPERANDS = "Test the operands of this line, and the code that computes them."
# For the values that no op has computed: how the summary begins, and the hint.
_BROUGHT_IN = {
    "uninitialised": (
        "Uninitialised memory held NaN or Inf, which",
        "Write every element before it is read, or allocate with torch.zeros.",
    ),
    "kernel": (
        "Code outside torch wrote NaN or Inf to the tensor that this line allocates, which",
        "Compare the kernel with a plain torch version of it on this batch.",
    ),
    "constant": (
        "A NaN or Inf given as a constant",
        "Keep this value out of the result; for a mask, use torch.finfo(dtype).min. If it comes "
        "from Python or NumPy arithmetic, look there.",
    ),
    "remote": ("A NaN or Inf came in from another rank and", _TEST_THE_OPERANDS),
    "outside": (
        "A NaN or Inf came in from a global, NumPy or a custom kernel and",
        _TEST_THE_OPERANDS,
    ),
}


@dataclass
class Located:
    """A NaN or Inf whose origin is known. Each further rerun fills in some of this.

    Attributes:
        path: One site for each line that the value passed.
        finite_on_cpu: For an input on a device, whether it was finite before its transfer.
        follows_data: Replacing the `samples` removes the fault.
        traits: What sets those samples apart, in words.
        sign: For an operand that is too negative for rounding to explain, where that began.
        underflow: The op's operand had vanished, and in this dtype the step is finite.
    """

    origin: Origin
    sink: Sink
    path: list[Site]
    finite_on_cpu: bool | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    follows_data: bool = True
    traits: Sequence[str] = ()
    sign: Sign | None = None
    fix: Fix | None = None
    underflow: str | None = None


def describe(found: Located, position: Position) -> Fault:
    origin, sink = found.origin, _SINKS[found.sink.kind].format(found.sink.name)
    site, op_fault = origin.site, origin.op_fault
    path = [s.fields() | {"stage": "backward" if s.backward else "forward"} for s in found.path]
    fault = Fault(
        op_fault.cause if op_fault else _CAUSES.get(origin.kind, "unknown"),
        "",
        site=site,
        evidence={"reached": sink, "path": path, "reproducible": True, "element": origin.element},
        position=position,
        stage="backward" if site and site.backward else "forward",
        place=origin.place,
        origin=origin.kind,
        samples=found.samples,
        batch_size=found.batch_size,
        may_be_from_weights=origin.fed_by.uses_state and not found.traits,
        is_from_data=origin.is_from_data,
        follows_data=found.follows_data,
        is_handled=found.sink.kind == "stand_in",
    )
    if origin.kind == "input" or origin.kind == "state":
        fault.site, fault.stage = None, origin.kind
        _describe_old_value(fault, found, sink)
    elif op_fault and site:
        if op_fault.refused_by:
            _describe_refusal(fault, found, op_fault)
        else:
            _describe_op(fault, found, site, op_fault, sink)
        _add_advice(fault, found, site, op_fault)
    else:
        subject, fault.hint = _BROUGHT_IN[origin.kind]
        fault.summary = f"{subject} reached {sink}."
        if origin.description:
            fault.facts["Values"] = _values(origin)
        if origin.kind in ("remote", "outside"):
            fault.evidence["from_another_rank"] = origin.kind == "remote"
    names = [f"{each.op} ({each.module})" if each.module else each.op for each in found.path]
    if len(names) > 1:
        shown = names if len(names) <= 5 else [*names[:3], "...", names[-1]]
        fault.facts["Path"] = " -> ".join([*shown, sink])
    if not found.follows_data:
        doubt = "it may follow their position or a random draw"
        fault.facts["Caveat"] = f"Replacing these samples did not remove the fault: {doubt}."
    if fault.is_handled:
        instead = f"a loss of {found.sink.name}" if found.sink.name else "no loss"
        fault.summary += f" The step then gave {instead}."
    return fault


def _describe_old_value(fault: Fault, found: Located, sink: str) -> None:
    """Describe a value that the batch or the model already held."""
    place, site = found.origin.place, found.origin.site
    when = "when it arrived" if fault.stage == "input" else "before the step"
    fault.summary = f"{place} already held NaN or Inf {when}, which reached {sink}."
    fault.facts["Values"] = f"{place}: {_values(found.origin)}"
    # The op that first read the value is innocent, so it is a fact and not the finding's place.
    if site and site.file:
        fault.evidence |= {k: v for k, v in site.evidence().items() if k != "source"}
        caller = fault.evidence["facts"].get(OWN_LINE) or fault.evidence["facts"].get(CALLER)
        use = f"{site.op} at {site.file}:{site.line}"
        fault.facts["First use"] = f"{use}, called from {caller}" if caller else use
    if found.finite_on_cpu is not None:
        fault.evidence["finite_on_host"] = found.finite_on_cpu
    if found.finite_on_cpu:
        fault.summary = f"{place} was finite on the CPU and holds NaN or Inf on the device."
        fault.hint = (
            "Check on_after_batch_transfer and transfer_batch_to_device if you define them, and "
            "any cast to half precision; otherwise suspect the copy: a pinned buffer reused "
            "during a non_blocking transfer, or faulty device memory."
        )
    elif found.finite_on_cpu is False:
        fault.facts["Transfer"] = "Not at fault: the values were bad on the CPU already."


def _describe_refusal(fault: Fault, found: Located, op: OpFault) -> None:
    """Describe a finite value for which the step raised."""
    source, index = found.origin.fed_by, list(found.origin.element)
    [(operand, description)] = op.operands.items()
    value = f"the value {op.result}"
    fault.hint = "Bring this value into range where it is made: by a clamp, or by scaling it."
    if operand == "matrix":
        value = f"a matrix whose least eigenvalue or singular value is {op.result}"
        fault.hint = "Add a small multiple of the identity to the matrix, or compute it in float64."
    fault.facts["Operands"] = f"{operand} = {description}" + f", at index {index}" * bool(index)
    fault.evidence |= {"operands": op.operands, "dtype": op.dtype, "value": op.value}
    if source.site:
        fault.facts["From"] = _op_at(source.site)
    elif source.place:
        fault.facts["From"] = fault.evidence["place"] = source.place
        value = f"{value} in {source.place}"
        if not source.uses_state:
            fault.hint = "Repair or drop these samples in the data pipeline."
    fault.summary = f"The step raised {found.sink.name} after `{op.op}` had tested {value}."
    if op.refused_by == "op":
        fault.summary = f"`{op.op}` cannot take {value}, and the step raised {found.sink.name}."


def _describe_op(fault: Fault, found: Located, site: Site, op: OpFault, sink: str) -> None:
    """Describe a value that an op has made from its operands."""
    operands = "; ".join(f"{name} = {value}" for name, value in op.operands.items())
    if site.derivative:
        operands = f"in backward, its formula ran {op.op} with {operands}"
    if op.elements > 1:
        operands += f" (the first of {op.elements:,} elements)"
    if found.origin.element:
        operands += f", for the result's index {list(found.origin.element)}"
    fault.facts["Operands"], fault.hint = operands, hint_for(op.cause, site.op)
    fault.evidence |= {"operands": op.operands, "result": op.result, "dtype": op.dtype}
    if op.cause == "overflow":
        fault.evidence |= {"wider_dtype": op.wider, "true_magnitude": op.true_magnitude}
        fault.facts["Verdict"] = _overflow_verdict(op)
        if op.wider and op.dtype == "float16":
            fault.hint = f"Run this op in {op.wider}, or train with bf16-mixed. {fault.hint}"
    elif op.finite_on_repeat:
        verdict = "The same op on the same operands is finite on the CPU: not overflow."
        fault.facts["Verdict"], fault.hint = verdict, hint_for("not_reproducible")
    if found.sink.kind == "gradient" and not site.backward:
        fault.hint += f" The forward pass discarded the value but backward used it: {SAFE_WHERE}."
    subject = f"The derivative of {site.op}" if site.derivative else f"`{site.op}`"
    how = _HOW[op.cause].format(result=op.result, dtype=op.dtype)
    if site.backward and not site.derivative:
        subject += " in a custom backward"
        how = f"returned {op.result}" if op.cause == "singular_gradient" else how
    fault.summary = f"{subject} {how}, which reached {sink}."


def _add_advice(fault: Fault, found: Located, site: Site, op: OpFault) -> None:
    """Add what the further reruns have shown about an op's operands and its fix."""
    fix, hint = found.fix, fault.hint
    if fix:
        hint = log_space.HINTS.get(fix.changes[0], hint)
    if sign := found.sign:
        made = _op_at(sign.site) if sign.site else f"`{sign.place}`"
        source = f"The negative sign comes from {made}, which goes down to {sign.lowest:.3g}."
        # A clamp would only hide a wrong sign under a root. The other hints also fit real data.
        hint, fix = (source, None) if site.op in ("sqrt", "rsqrt") else (f"{hint} {source}", fix)
        hint += " Correct it there."
        fault.evidence["sign_from"] = sign.place or made
    if found.underflow:
        fault.evidence["underflow"] = True
        lost = f"The operand was lost to underflow or rounding in {op.dtype}"
        fault.facts["Underflow"] = f"{lost}: in {found.underflow} the step is finite."
    traits = " and ".join(found.traits[:2])
    if site.is_in_library:
        advice = "The op is inside a library: change the data or the settings that reach it."
        hint = f"{advice} Here {traits}." if traits else f"{advice} {hint}"
    elif traits:
        fault.facts["Data"] = f"{traits}."
    if fix:
        fault.evidence["fix_verified"] = fix.is_verified
    fault.hint = f"{hint} {fix}" if fix else hint


def _op_at(site: Site) -> str:
    return f"`{site.op}` at {site.file}:{site.line}"


def _values(origin: Origin) -> str:
    first = f", the first at index {list(origin.element)}" if origin.element else ""
    return origin.description + first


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
