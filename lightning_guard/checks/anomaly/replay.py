"""Diagnose the step that a bundle holds, with code that may have a fix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch

from lightning_guard.checks.anomaly.explain.blame import Scope, diagnose
from lightning_guard.checks.anomaly.explain.exception import exception_fault, message_of
from lightning_guard.checks.anomaly.explain.observer import observe, raises_again
from lightning_guard.checks.anomaly.fault import Symptom
from lightning_guard.engine.batches.dataset_rows import Rows
from lightning_guard.engine.batches.serialize import custom_types, decode
from lightning_guard.engine.batches.tree import to_device
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.bundle_state import rerun_options
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.step import Observer, Step
from lightning_guard.findings.fields import Position
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import listed


def diagnose_again(
    content: dict[str, Any],
    original: Finding,
    step: Step,
    device: torch.device,
    rebuild_batch: Callable[[Any], Any] | None,
) -> Finding:
    """Return the finding again, or a note. The step's module must be in the bundle's state."""
    position = cast(Position, {key: getattr(original, key) for key in Position.__annotations__})
    batch = to_device(decode(content["arguments"])[0], device)
    batch = rebuild_batch(batch) if rebuild_batch else batch
    record = StepRecord(position, step, batch, device, Snapshot([]))
    stored, options = original.evidence, rerun_options(content, step.module, device)
    try:
        if original.cause == "exception":
            return _raise_again(record, options, original)
        with Rerun(record, options, Ranks(), observe).opened() as rerun:
            found = list(diagnose(rerun, Symptom(loss=True), Scope(stored.get("batch_size"))))
    except CannotRerun as obstacle:
        return _note_on(original, "not_checked", f"The step cannot be replayed: {obstacle}.")
    except (AttributeError, TypeError) as error:
        if rebuild_batch or not (types := custom_types(content["arguments"])):
            raise
        raise ValueError(
            f"The step failed on a stand-in for {listed(sorted(types))} ({error}). "
            "Pass `rebuild_batch=` to turn the stored fields into that type."
        ) from error
    if not found or not (fault := found[-1][0]).evidence["reproducible"]:
        return _finite_now(original, content["device"], device.type)
    if fault.samples == original.samples and "dataset_indices" in stored:
        fault = fault.with_rows(Rows(stored["dataset_indices"]), {})
    return replace(fault.to_finding("anomaly"), run_id=original.run_id)


def _raise_again(record: StepRecord, options: RerunOptions, original: Finding) -> Finding:
    work = partial(raises_again, observer=Observer())
    try:
        with Rerun(record, options, Ranks(), work).opened() as rerun:
            rerun.run()
    except Exception as error:
        if message_of(error) == original.evidence["exception"]:
            return original
        summary, hint = f"The step now raises {message_of(error)}", "Look at this line."
        fault = exception_fault(error, record.position, summary, hint, "step")
        return replace(fault.to_finding("anomaly"), run_id=original.run_id)
    return _note_on(original, "resolved", "The step that raised an exception passes now.")


def _finite_now(original: Finding, ran_on: str, runs_on: str) -> Finding:
    if original.cause == "not_reproducible":
        summary = "The step is finite, but it already was when it was first rerun."
        return _note_on(original, "not_checked", summary)
    note = _note_on(original, "resolved", f"The step that gave {original.cause} is finite now.")
    hint = (
        f"It ran on {ran_on}, whose kernels and random numbers differ from {runs_on}'s: make sure "
        "that the unfixed model fails here too."
    )
    return note if ran_on == runs_on else replace(note, hint=hint)


def _note_on(original: Finding, cause: str, summary: str) -> Finding:
    position = {key: getattr(original, key) for key in (*Position.__annotations__, "run_id")}
    return Finding(check="anomaly", severity="note", cause=cause, summary=summary, **position)
