"""Put a diagnosis into the words and fields of a finding."""

from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_guard.checks.anomaly.explain.classify import Verdict, spell
from lightning_guard.checks.anomaly.explain.observer import Sink
from lightning_guard.checks.anomaly.explain.origins import Origin, Trail
from lightning_guard.checks.anomaly.fixes import INSIDE_A_LIBRARY, LEAKED_THROUGH_BACKWARD, hint_for
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.findings.finding import Finding, Stage
from lightning_guard.findings.outputs import Position
from lightning_guard.findings.render import OWN_LINE, listed

LONGEST_PATH = 24
_HOW = {
    "domain": "got an argument outside its domain and returned {result}",
    "division_by_zero": "divided by zero and returned {result}",
    "empty_reduction": "had too few elements to reduce and returned {result}",
    "overflow": "overflowed {dtype} and returned {result}",
    "singular_gradient": "is singular here and returned {result}",
    "unknown": "returned {result} from finite operands",
}


@dataclass(frozen=True, eq=False)
class Symptom:
    """What the cheap test saw."""

    loss: bool = False
    gradients: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    """Buffers, or an evaluation step's outputs."""

    def __bool__(self) -> bool:
        return bool(self.loss or self.gradients or self.results)

    def __or__(self, other: "Symptom") -> "Symptom":
        return Symptom(
            self.loss or other.loss,
            list(dict.fromkeys(self.gradients + other.gradients)),
            list(dict.fromkeys(self.results + other.results)),
        )

    def __str__(self) -> str:
        if self.loss:
            return "the loss"
        return self.results[0] if self.results else f"the gradient of {self.gradients[-1]}"

    @property
    def stage(self) -> Stage:
        return "forward" if self.loss or self.results else "backward"


NO_SYMPTOM = Symptom()


def anomaly(position: Position, cause: str, summary: str, **fields: Any) -> Finding:
    if "hint" not in fields:
        fields["hint"] = hint_for(cause, fields.get("op"))
    fields.setdefault("severity", "error")
    return Finding(check="anomaly", cause=cause, summary=summary, **position, **fields)


def located(position: Position, sink: Sink, origin: Origin) -> Finding:
    """Describe a fault whose origin is known."""
    site = origin.site
    evidence = site.evidence() if site else {"facts": {}}
    path = _path(sink.taint[origin])
    evidence |= {"reached": str(sink), "path": [_step(site) for site in path], "reproducible": True}
    fields: dict[str, Any] = {"evidence": evidence}
    if origin.kind in ("input", "state"):
        cause, summary = _already_there(origin, sink, fields)
    else:
        fields |= site.fields() if site else {}
        fields["stage"] = "backward" if site and site.backward else "forward"
        if origin.verdict and site:
            cause, summary = _born(site, origin.verdict, sink, fields)
        else:
            cause, summary = _brought_in(origin, sink, fields)
    if len(path) > 1:
        evidence["facts"]["Path"] = _spell_path(path, sink)
    return anomaly(position, cause, summary, **fields)


def inexact(not_rewound: list[str]) -> str:
    return (
        f"The rerun began with {listed(not_rewound, 3)} as the step had left it, so was not exact."
    )


def not_reproduced(
    position: Position, symptom: Symptom, not_rewound: list[str], *, compiled_only: bool
) -> Finding:
    evidence: dict[str, Any] = {"reproducible": compiled_only, "compiled_only": compiled_only}
    fields: dict[str, Any] = {"stage": symptom.stage, "evidence": evidence}
    rerun = "an exact rerun with the same batch, weights and random numbers was finite"
    if compiled_only:
        rerun = "only in compiled code: the same step is finite in eager mode"
        fields["hint"] = (
            'Narrow it down with torch.compile(backend="aot_eager") and torch.compiler.disable on '
            "parts of the model, then report it to PyTorch."
        )
    elif not_rewound:
        rerun = "a rerun was finite"
        evidence["facts"] = {"Inexact": inexact(not_rewound)}
        fields["hint"] = "Look at what the step does with that state. Keep it on the module."
    summary = f"{_sentence(symptom)} was NaN or Inf, but {rerun}."
    return anomaly(position, "not_reproducible", summary, **fields)


def not_located(
    position: Position, symptom: Symptom, reason: str, facts: dict[str, str]
) -> Finding:
    """Say what is known when no rerun could tell more."""
    if not symptom.loss and symptom.gradients:
        facts = facts | {
            "Clean": "The loss was finite.",
            "Affected": f"The gradients of {listed(symptom.gradients[::-1], 4)}.",
        }
    summary = f"{_sentence(symptom)} is NaN or Inf, and the step could not be rerun: {reason}."
    evidence = {"facts": facts, "not_rerun": reason}
    return anomaly(position, "unknown", summary, stage=symptom.stage, evidence=evidence)


def limited_by(engine: str) -> Finding:
    summary = f"Under {engine} only the loss and the buffers are tested, and no step is rerun."
    hint = "To locate a fault, run the model under DDP or ModelParallelStrategy."
    return anomaly({}, "not_checked", summary, severity="note", hint=hint)


def _already_there(origin: Origin, sink: Sink, fields: dict[str, Any]) -> tuple[str, str]:
    evidence, site = fields["evidence"], origin.site
    evidence["place"] = origin.place
    evidence["facts"] = {"Values": f"{origin.place}: {origin.description}"} | evidence["facts"]
    # The op that first read the value is innocent, so it is a fact and not the finding's place.
    evidence.pop("source", None)
    if site and site.file:
        caller = evidence["facts"].pop(OWN_LINE, None)
        use = f"{site.op} at {site.file}:{site.line}"
        evidence["facts"]["First use"] = f"{use}, called from {caller}" if caller else use
    fields["stage"] = origin.kind
    when = "when it arrived" if origin.kind == "input" else "before the step"
    summary = f"{origin.place} already held NaN or Inf {when}, which reached {sink}."
    return f"bad_{origin.kind}", summary


def _born(site: Site, verdict: Verdict, sink: Sink, fields: dict[str, Any]) -> tuple[str, str]:
    evidence = fields["evidence"]
    evidence |= {"operands": verdict.operands, "result": verdict.result, "dtype": verdict.dtype}
    operands = "; ".join(f"{name} = {value}" for name, value in verdict.operands.items())
    if site.derivative:
        operands = f"the derivative ran {verdict.op} with {operands}"
    if verdict.elements > 1:
        operands += f" (the first of {verdict.elements:,} elements)"
    facts = {"Operands": operands}
    hint = hint_for(verdict.cause, site.op)
    if verdict.cause == "overflow":
        evidence |= {"wider_dtype": verdict.wider, "true_magnitude": verdict.true_magnitude}
        facts["Verdict"] = _overflow_verdict(verdict)
        if verdict.wider and verdict.dtype == "float16":
            hint = f"Run this op in {verdict.wider}, or train with bf16-mixed. {hint}"
    elif verdict.finite_on_repeat:
        facts["Verdict"] = "The same op on the same operands is finite on the CPU: not overflow."
        hint = hint_for("not_reproducible")
    if sink.kind == "gradient" and not site.backward:
        hint = f"{hint} {LEAKED_THROUGH_BACKWARD}"
    if site.own_line:
        hint = f"{hint} {INSIDE_A_LIBRARY}"
    evidence["facts"] = facts | evidence["facts"]
    fields["hint"] = hint
    subject = f"The derivative of {site.op}" if site.derivative else f"`{site.op}`"
    how = _HOW[verdict.cause]
    if site.backward and not site.derivative:
        subject += " in a custom backward"
        how = "returned {result}" if verdict.cause == "singular_gradient" else how
    how = how.format(result=verdict.result, dtype=verdict.dtype)
    return verdict.cause, f"{subject} {how}, which reached {sink}."


def _brought_in(origin: Origin, sink: Sink, fields: dict[str, Any]) -> tuple[str, str]:
    if origin.description:
        fields["evidence"]["facts"]["Values"] = origin.description
    if origin.kind == "uninitialised":
        fields["hint"] = "Write every element before it is read, or allocate with torch.zeros."
        return "not_reproducible", f"Uninitialised memory held NaN or Inf, which reached {sink}."
    if origin.kind == "constant":
        fields["hint"] = (
            "Keep this value out of the result; for a mask, use torch.finfo(dtype).min. If it "
            "comes from Python or NumPy arithmetic, look there."
        )
        return "domain", f"A NaN or Inf given as a constant reached {sink}."
    source = "another rank" if origin.kind == "remote" else "a global, NumPy or a custom kernel"
    fields["hint"] = "Test the operands of this line, and the code that computes them."
    fields["evidence"]["from_another_rank"] = origin.kind == "remote"
    return "unknown", f"A NaN or Inf came in from {source} and reached {sink}."


def _overflow_verdict(verdict: Verdict) -> str:
    opening = "Overflow, not memory corruption: it recurs on an exact rerun."
    if verdict.true_magnitude is None:
        return f"{opening} No wider dtype would hold the largest value, not even float64."
    largest = torch.finfo(getattr(torch, verdict.dtype)).max
    size = f"The true value reaches {verdict.true_magnitude:.3g}"
    if verdict.true_magnitude <= largest:
        size += ", but a step on the way to it is too large"
    remedy = f"{verdict.wider} would hold it" if verdict.wider else "no wider dtype is available"
    return f"{opening} {size}; {verdict.dtype} ends at {spell(largest)}, and {remedy}."


def _path(trail: Trail | None) -> list[Site]:
    """Return one site for each source line that the value passed, from its origin on."""
    sites: list[Site] = []
    while trail is not None:
        site, trail = trail
        if sites and sites[-1][1:] == site[1:]:
            sites[-1] = site
        elif site.file:
            sites.append(site)
    sites.reverse()
    half = LONGEST_PATH // 2
    return sites if len(sites) <= LONGEST_PATH else sites[:half] + sites[-half:]


def _step(site: Site) -> dict[str, Any]:
    return site.fields() | {"stage": "backward" if site.backward else "forward"}


def _spell_path(path: list[Site], sink: Sink) -> str:
    names = [f"{site.op} ({site.module})" if site.module else site.op for site in path]
    if len(names) > 5:
        names = [*names[:3], "...", names[-1]]
    return " -> ".join([*names, str(sink)])


def _sentence(subject: object) -> str:
    text = str(subject)
    return "T" + text[1:] if text.startswith("the ") else text
