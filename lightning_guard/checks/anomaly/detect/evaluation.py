"""Test what a validation, test or predict step returns and logs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_guard.checks.anomaly.explain.explainer import Investigator
from lightning_guard.checks.anomaly.explain.observer import logged_name, outputs_of
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.tensors.finite import (
    exact_values,
    is_finite,
    is_inexact,
    measure,
    to_host,
)
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position, position_of
from lightning_guard.hosts.trainer.private import logging_tapped

MOST_DIAGNOSED_PER_LOOP = 100


@dataclass
class EvaluationBatch:
    position: Position
    dataloader_idx: int
    record: StepRecord | None = None
    results: dict[str, Tensor] = field(default_factory=dict)


class EvaluationWatch:
    """Works on each rank alone, with no collective: ranks may see different numbers of batches."""

    def __init__(
        self,
        trainer: Trainer,
        module: LightningModule,
        recorder: Recorder,
        investigator: Investigator,
    ) -> None:
        self.batch: EvaluationBatch | None = None
        self._trainer = trainer
        self._module = module
        self._recorder = recorder
        self._investigator = investigator
        self._diagnoses_left = 0
        # Results that were found to hold a mask (Inf) or missing targets (NaN) on purpose.
        self._deliberate: set[tuple[str, str, str]] = set()

    def begin_loop(self, *, is_pointless: bool) -> None:
        self._diagnoses_left = 0 if is_pointless else MOST_DIAGNOSED_PER_LOOP

    def begin_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        if self._diagnoses_left:
            self.batch = EvaluationBatch(position_of(self._trainer, batch_idx), dataloader_idx)

    def before_step(
        self, batch: EvaluationBatch, hook: str, arguments: tuple[Any, ...], host_batch: Any
    ) -> None:
        batch.record = self._recorder.record(batch.position, hook, arguments)
        batch.record.host_batch = host_batch

    @contextmanager
    def collecting_logged_values(self, batch: EvaluationBatch) -> Iterator[None]:
        def keep(name: str, value: Any) -> None:
            if isinstance(value, Tensor):
                batch.results[logged_name(name)] = value

        with logging_tapped(self._trainer, keep):
            yield

    def after_step(self, batch: EvaluationBatch, output: Any) -> Finding | None:
        assert batch.record is not None
        results = dict(batch.results)
        for name, value in outputs_of(output).items():
            if isinstance(value, Tensor) or not math.isfinite(value):
                results[name] = torch.as_tensor(value)
        results = {n: exact_values(tensor) for n, tensor in results.items() if is_inexact(tensor)}
        if not results:
            return None
        reading = measure(results)
        norms = to_host(reading.norms, self._module.device)
        bad = {
            name: kind
            for name, norm in zip(reading.names, norms, strict=True)
            if not math.isfinite(norm)
            and (kind := (batch.record.hook, name, _worst(results[name], norm)))
            not in self._deliberate
            and not is_finite(results[name])
        }
        if not bad:
            return None
        self._diagnoses_left -= 1
        finding = self._investigator.evaluation_fault(batch.record, list(bad), batch.dataloader_idx)
        if finding is None or (
            "not_rerun" in finding.evidence and _may_be_meant(bad, results, batch.record)
        ):
            self._deliberate.update(bad.values())
            return None
        evidence = finding.evidence | {"dataloader_idx": batch.dataloader_idx}
        return replace(finding, severity="warning", evidence=evidence)


def _may_be_meant(
    bad: dict[str, tuple[str, str, str]], results: dict[str, Tensor], record: StepRecord
) -> bool:
    """With no rerun to tell, an array more often holds a mask or missing targets than a fault."""
    inputs = tensor_leaves(record.batch).values()
    passed_along = [tensor for tensor in inputs if not is_finite(tensor)]

    def is_meant(result: Tensor, worst: str) -> bool:
        return worst == "-inf" or any(result.numel() == each.numel() for each in passed_along)

    return all(
        results[name].ndim and is_meant(results[name], kind[2]) for name, kind in bad.items()
    )


def _worst(tensor: Tensor, norm: float) -> str:
    if math.isnan(norm):
        return "nan"
    return "inf" if (exact_values(tensor) == math.inf).any() else "-inf"
