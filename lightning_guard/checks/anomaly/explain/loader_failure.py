"""Explain an exception in a dataset or in collation, and a worker that has died."""

from dataclasses import replace

from lightning_guard.checks.anomaly.explain.exception import exception_fault, message_of
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.compat.limits import out_of_memory_kills
from lightning_guard.compat.workers import FailedFetch
from lightning_guard.engine.batches.dataset_rows import Rows
from lightning_guard.engine.ops.source_location import parse_stack, site_in
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import counted, listed

_DEATHS = {
    "Killed": (
        "The system killed it, which it usually does because memory has run out.",
        "Lower `num_workers`, `prefetch_factor` or the batch size, or ask for more memory.",
    ),
    "Bus error": (
        "A bus error usually means that the shared memory for its batches is full.",
        "Enlarge /dev/shm, in Docker with `--shm-size`, or lower `num_workers`.",
    ),
    "": (
        "It crashed or exited in the dataset's code, or in a native library that this calls.",
        "Run with `num_workers=0` to see where.",
    ),
}


def dead_worker_fault(error: BaseException, signals: list[str], position: Position) -> Fault:
    # The error that names the signal may be the cause of the one that is raised.
    text = f"{error} {error.__cause__} {signals}"
    why, hint = next(words for signal, words in _DEATHS.items() if signal in text)
    summary = f"A DataLoader worker has died. {why}"
    fault = exception_fault(error, position, summary, hint, "worker_died")
    fault.facts["Raised"] = message_of(error)
    if kills := out_of_memory_kills():
        count = counted(kills, "kill")
        fault.facts["System"] = f"Its control group counts {count} for lack of memory."
    return replace(fault, site=None, stage="input")


def fetch_fault(
    error: BaseException, failure: FailedFetch, position: Position, batch: Rows | None
) -> Fault:
    """Name the row that raised, among those of the batch that was being fetched."""
    # A worker's traceback survives only in the message.
    text, odd, differs = str(error), failure.odd_samples, []
    stack = parse_stack(text.rpartition("Traceback (most recent call last)")[2])
    message = failure.message or message_of(error)
    if odd:
        usual = next(form for n, form in enumerate(failure.forms) if n not in odd)
        differs = [f"Sample {odd[0]} has the form {failure.forms[odd[0]]}; most have {usual}."]
    who, reason = "The dataset", "dataset"
    hint = "Repair this row's data, or leave it out of the dataset."
    if failure.is_in_collation:
        who, reason = "Collation", "collation"
        hint = "Bring the samples to one shape and type, or pad them in a `collate_fn`."
    fault = exception_fault(error, position, f"{who} raised {message}", hint, reason, *differs)
    fault = replace(fault, site=site_in(stack) if stack else fault.site, stage="input")
    fault.evidence["exception"] = message
    if batch is None:
        return fault
    # A `Subset` asks the dataset beneath it directly.
    asked = batch.underlying or batch.indices
    if not (places := [asked.index(failure.row)] if failure.row in asked else odd):
        text = f"It was fetching the rows {listed(batch.indices)}."
        return fault.with_fact("Batch", text, batch_dataset_indices=batch.indices)
    underlying = batch.underlying and [batch.underlying[n] for n in places]
    return fault.with_rows(Rows([batch.indices[n] for n in places], None, underlying), {})
