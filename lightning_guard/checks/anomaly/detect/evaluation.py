"""Test what a validation, test or predict step returns and logs."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.observer import logged_name, outputs_of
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
    """Each rank tests by itself, because ranks may evaluate different numbers of batches.

    Attributes:
        running: The record of the step that is running, if that is to be tested.
    """

    def __init__(self, host: Host, recorder: Recorder, explainer: Explainer) -> None:
        self._host, self._recorder, self._explainer = host, recorder, explainer
        self._diagnoses_left = 0
        self._batch_idx: int | None = None
        self.running: StepRecord | None = None
        self._results: dict[str, Tensor] = {}
        # Results that were found to hold a mask (Inf) or missing targets (NaN) on purpose.
        self._deliberate: set[tuple[str, str, str]] = set()

    def begin_loop(self, *, is_pointless: bool) -> None:
        self._diagnoses_left = 0 if is_pointless else MOST_DIAGNOSED_PER_LOOP

    def begin_batch(self, batch_idx: int, loader_idx: int) -> None:
        self._explainer.evaluated_loader = loader_idx
        self._batch_idx = batch_idx if self._diagnoses_left else None

    def before_step(self, step: Step, batch: Any, cpu_batch: dict[str, Tensor]) -> None:
        batch_idx, self._batch_idx = self._batch_idx, None
        if batch_idx is not None:
            self.running = self._recorder.record(self._host.position(batch_idx), step, batch)
            self.running.cpu_batch, self._results = cpu_batch, {}

    def keep(self, name: str, value: Any) -> None:
        if self.running and isinstance(value, Tensor):
            self._results[logged_name(name)] = value

    def explain_exception(self, error: BaseException) -> Fault | None:
        record, self.running = self.running, None
        if record is None:
            return None
        fault = self._explainer.lone_fault(record, RerunOptions(error=type(error)))
        return fault and self._with_loader(fault)

    def after_step(self, output: Any) -> Fault | None:
        record, results, self.running, self._results = self.running, self._results, None, {}
        if record is None:
            return None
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
        fault = self._explainer.harmless_fault(record, options, symptom)
        # With no rerun to tell, an array more often holds a mask or padding than a fault.
        is_unproven = fault and not fault.was_rerun and all(results[name].ndim for name in bad)
        is_masked = all(worst == "-inf" for _, _, worst in bad.values())
        if fault is None or (is_unproven and (is_masked or not record.obstacle)):
            self._deliberate.update(bad.values())
            return None if fault is None or is_masked else replace(fault, severity="note")
        return self._with_loader(fault)

    def _with_loader(self, fault: Fault) -> Fault:
        fault.evidence["dataloader_idx"] = self._explainer.evaluated_loader
        return fault


def _worst(tensor: Tensor, norm: float) -> str:
    if math.isnan(norm):
        return "nan"
    return "inf" if (exact_values(tensor) == math.inf).any() else "-inf"
