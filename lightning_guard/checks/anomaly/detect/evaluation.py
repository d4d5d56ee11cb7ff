"""Test what a validation, test or predict step returns and logs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.observer import outputs_of
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.engine.host import Host
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.rerun import RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.step import Step
from lightning_guard.engine.tensors.finite import is_finite, is_inexact
from lightning_guard.engine.tensors.norms import exact_values, measure, to_cpu

MOST_DIAGNOSED_PER_LOOP = 100


class EvaluationDetector:
    """Each rank tests by itself, because ranks may evaluate different numbers of batches."""

    def __init__(self, host: Host, recorder: Recorder, explainer: Explainer) -> None:
        self._host, self._recorder, self._explainer = host, recorder, explainer
        self._diagnoses_left = 0
        self._next: tuple[int, int] | None = None
        self._running: tuple[StepRecord, int] | None = None
        self._results: dict[str, Tensor] = {}
        # Results that were found to hold a mask (Inf) or missing targets (NaN) on purpose.
        self._deliberate: set[tuple[str, str, str]] = set()

    @property
    def running(self) -> tuple[StepRecord | None, int | None]:
        """The record of the step that is running, and its loader's index."""
        return self._running or (None, None)

    def begin_loop(self, *, is_pointless: bool) -> None:
        self._diagnoses_left = 0 if is_pointless else MOST_DIAGNOSED_PER_LOOP

    def begin_batch(self, batch_idx: int, loader_idx: int) -> None:
        self._next = (batch_idx, loader_idx) if self._diagnoses_left else None

    def before_step(self, step: Step, batch: Any, cpu_batch: dict[str, Tensor]) -> None:
        if self._next is not None:
            (batch_idx, loader_idx), self._next = self._next, None
            record = self._recorder.record(self._host.position(batch_idx), step, batch)
            record.cpu_batch = cpu_batch
            self._running, self._results = (record, loader_idx), {}

    def keep(self, name: str, value: Any) -> None:
        if self._running is not None and isinstance(value, Tensor):
            self._results[name] = value

    def explain_exception(self, error: BaseException) -> Fault | None:
        if self._running is None:
            return None
        (record, loader_idx), self._running = self._running, None
        options = RerunOptions(error=type(error))
        fault = self._explainer.lone_fault(record, options, loader_idx=loader_idx)
        return fault and _in_loader(fault, loader_idx)

    def after_step(self, output: Any) -> Fault | None:
        if self._running is None:
            return None
        (record, loader_idx), self._running = self._running, None
        results, self._results = self._results, {}
        for name, value in outputs_of(output).items():
            if isinstance(value, Tensor) or not math.isfinite(value):
                results[name] = torch.as_tensor(value)
        results = {n: exact_values(tensor) for n, tensor in results.items() if is_inexact(tensor)}
        if not results:
            return None
        reading = measure(results)
        norms = to_cpu(reading.norms, record.device)
        bad = {
            name: kind
            for name, norm in zip(reading.names, norms, strict=True)
            if not math.isfinite(norm)
            and (kind := (record.step.name, name, _worst(results[name], norm)))
            not in self._deliberate
            and not is_finite(results[name])
        }
        if not bad:
            return None
        self._diagnoses_left -= 1
        options, symptom = RerunOptions(list(bad)), Symptom(results=list(bad))
        fault = self._explainer.harmless_fault(record, options, symptom, loader_idx)
        # With no rerun to tell, an array more often holds a mask or padding than a fault.
        is_unproven = fault and not fault.was_rerun and all(results[name].ndim for name in bad)
        is_masked = all(worst == "-inf" for _, _, worst in bad.values())
        if fault is None or (is_unproven and (is_masked or not record.obstacle)):
            self._deliberate.update(bad.values())
            return None if fault is None or is_masked else replace(fault, severity="note")
        return _in_loader(replace(fault, severity="warning"), loader_idx)


def _in_loader(fault: Fault, loader_idx: int) -> Fault:
    return replace(fault, evidence=fault.evidence | {"dataloader_idx": loader_idx})


def _worst(tensor: Tensor, norm: float) -> str:
    if math.isnan(norm):
        return "nan"
    return "inf" if (exact_values(tensor) == math.inf).any() else "-inf"
