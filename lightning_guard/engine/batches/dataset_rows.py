"""Name the dataset rows behind a finding's samples."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import default_collate

from lightning_guard.compat.dataloader import IndexTap
from lightning_guard.compat.patching import wrapped
from lightning_guard.engine.batches.tree import leaves
from lightning_guard.findings.finding import Finding, json_safe
from lightning_guard.findings.outputs import Run, phase_of
from lightning_guard.findings.render import listed

_LOADERS = {
    "train": "train_dataloader",
    "validation": "val_dataloaders",
    "test": "test_dataloaders",
    "predict": "predict_dataloaders",
}


class RowFinder:
    """Taps every loader that the Trainer prepares, after it has added a distributed sampler."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._taps: dict[int, tuple[IndexTap, ExitStack]] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with wrapped(self._trainer.strategy, "process_dataloader", self._tap):
                for phase in _LOADERS:  # Lightning keeps loaders from an earlier call
                    for _, loader in self._loaders(phase):
                        self._tap(lambda loader: loader, loader)
                yield
        finally:
            self._release(keep=set())

    def release_replaced_loaders(self) -> None:
        """Let go of loaders that were reloaded, so that their workers can exit."""
        if len(self._taps) > 1:
            self._release(keep={id(x) for phase in _LOADERS for _, x in self._loaders(phase)})

    def batch_size(self, dataloader_idx: int | None) -> int | None:
        """Return how many samples the loader put in the current batch, as far as it tells."""
        tap = self._tap_behind(dataloader_idx, "")
        indices = json_safe(tap.latest_batch()) if tap else None
        if isinstance(indices, list):
            return len(indices)
        loaders = self._loaders(phase_of(self._trainer))[dataloader_idx or 0 :]
        return getattr(loaders[0][1], "batch_size", None) if loaders else None

    def with_rows(self, finding: Finding, dataloader_idx: int | None) -> Finding:
        tap = self._tap_behind(dataloader_idx, finding.evidence.get("place") or "")
        indices = json_safe(tap.latest_batch()) if tap and finding.samples else None
        if tap is None or indices is None or not finding.evidence.get("follows_data", True):
            return finding
        if not isinstance(indices, list):  # the dataset's items are whole batches
            rows = [indices]
        elif len(indices) == finding.evidence.get("batch_size"):
            rows = [indices[sample] for sample in finding.samples or ()]
        else:
            return finding
        evidence: dict[str, Any] = finding.evidence | {"dataset_indices": rows}
        fact = f"{listed(rows)} of the dataset"
        if tap.loader.batch_sampler is not None and tap.loader.collate_fn is not default_collate:
            evidence["batch_dataset_indices"] = indices
            fact += ", if your collate_fn keeps the samples in order"
        evidence["facts"] = {"Rows": fact} | evidence.get("facts", {})
        return replace(finding, evidence=evidence)

    def _tap_behind(self, dataloader_idx: int | None, place: str) -> IndexTap | None:
        loaders = self._loaders(phase_of(self._trainer))
        if dataloader_idx is not None:
            loaders = loaders[dataloader_idx : dataloader_idx + 1]
        elif len(loaders) > 1:  # combined: the batch has the loaders' own structure
            loaders = [(prefix, loader) for prefix, loader in loaders if place.startswith(prefix)]
        entry = self._taps.get(id(loaders[0][1])) if len(loaders) == 1 else None
        return entry[0] if entry else None

    def _loaders(self, phase: str) -> list[tuple[str, Any]]:
        loaders = getattr(self._trainer, _LOADERS[phase])
        is_collection = isinstance(loaders, (dict, list, tuple)) and len(loaders) <= 64
        return list(leaves(loaders)) if is_collection else [("batch", loaders)]

    def _tap(self, process: Callable[[Any], Any], loader: Any) -> Any:
        loader = process(loader)
        with Run.of(self._trainer).tolerating("could not follow a loader's rows"):
            if IndexTap.fits(loader) and id(loader) not in self._taps:
                tap, stack = IndexTap(loader, lambda: phase_of(self._trainer)), ExitStack()
                stack.enter_context(tap.installed())
                self._taps[id(loader)] = tap, stack
        return loader

    def _release(self, keep: set[int]) -> None:
        for key in self._taps.keys() - keep:
            self._taps.pop(key)[1].close()
