"""Watch one real optimizer step: is its gradient the mean over its batches and ranks?"""

import hashlib
from contextlib import ExitStack
from functools import partial

import numpy as np
from torch import Tensor, nn

from lightning_guard.checks.gradient.averaging.divisors import PlainLoss, is_averaged
from lightning_guard.checks.gradient.averaging.outside import Weighting
from lightning_guard.checks.gradient.compare.projection import Sketch, Sketcher, condensed
from lightning_guard.checks.gradient.compare.tolerance import Rounding
from lightning_guard.checks.gradient.verdict import GradientVerdict, owner_of
from lightning_guard.engine.ranks import Ranks
from lightning_guard.findings.render import listed

# Wide enough for gradients that are compressed to half precision on their way between ranks.
_MATCH = 0.03
# An all-reduce gives every rank the same bits; only the sketch's own rounding may differ.
_SAME_ON_ALL_RANKS = 1e-4


class Overflowed(Exception):
    """The gradient is not finite, as in a loss scaler's first steps. Raised on every rank."""


class Unexplained(Exception):
    """Something has edited the gradient in a way that is no known fault. Raised on every rank."""


class RealUpdate:
    """Sketches what each backward pass adds, as it happens, so nothing has to run again."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self._sketcher = Sketcher(self._parameters)
        self._ranks = ranks
        self._hooks = ExitStack()
        self.batches: set[int] = set()
        self._earlier: dict[str, Tensor] = {}
        self._latest: dict[str, Tensor] = {}

    def before_backward(self, batch: int) -> None:
        self.batches.add(batch)
        self._earlier |= {n: self._earlier.get(n, 0) + row for n, row in self._latest.items()}
        self._latest = {}
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                self._hooks.callback(parameter.register_hook(partial(self._add, name)).remove)

    def close(self) -> None:
        self._hooks.close()

    def verdict(self) -> GradientVerdict | None:
        """Compare, after the window's last backward. Only a known pattern of fault is an alarm."""
        actual, expected, latest = self._sketches()
        if _matches(actual, expected):
            return None
        if _matches(actual, latest):
            summary = "Only the last of the accumulated batches reaches the optimizer."
            hint = "Do not call `zero_grad` yourself: Lightning does, once for each optimizer step."
            return GradientVerdict("wrong_scale", summary, hint)
        factor = float(np.vdot(actual, expected) / max(np.vdot(expected, expected), 1e-300))
        if self._ranks.world_size > 1 and factor > 1 and _matches(actual, factor * expected):
            summary = f"The ranks' gradient is {factor:.3g} times that of their combined batch."
            hint = "Divide by the world size in your communication hook."
            return GradientVerdict("wrong_scale", summary, hint)
        raise Unexplained

    def undivided(
        self,
        loss: PlainLoss | None,
        batches: int,
        scale: float,
        outside: Weighting,
        only_clips: bool,
    ) -> GradientVerdict | None:
        """Compare before a manual step's update. A GradScaler's `scale` may be out by then."""
        actual, expected, _ = self._sketches()
        if only_clips:
            actual = actual * np.linalg.norm(expected) / (np.linalg.norm(actual) or 1)
        shares, scaled = (1, 1 / batches), (actual, actual * scale)
        matching = [s for s in shares if any(_matches(each, s * expected) for each in scaled)]
        is_divided = loss and is_averaged(loss.terms, batches, loss.size)
        if outside.is_mean and matching == [1] and not is_divided:
            return None
        if outside.is_mixed or not outside.is_absent:
            raise Unexplained
        if matching == [1 / batches] or (matching and is_divided):
            return None
        if not matching or loss is None or is_divided is None:
            raise Unexplained
        return GradientVerdict(
            "wrong_scale",
            f"The step adds up the gradients of {batches} batches for one update and divides by "
            f"nothing, so the update is {batches} times their mean.",
            f"Run backward on `loss / {batches}`, as in `manual_backward(loss / {batches})`; only "
            "the Trainer's automatic optimization divides for you.",
            site=next((f.site for term in loss.terms for f in term if f.is_count), None),
        )

    def _sketches(self) -> Sketch:
        """Return the gradient, the sum of the passes and the latest, each as the ranks' mean."""
        gradients = {name: parameter.grad for name, parameter in self._parameters.items()}
        earlier, latest = map(self._sketcher.collect, (self._earlier, self._latest))
        with np.errstate(invalid="ignore"):  # infinities of both signs may meet
            own = self._sketcher(gradients), earlier + latest, latest
            means = self._ranks.mean(np.stack(list(map(condensed, own))))
        if not np.isfinite(means).all():
            raise Overflowed
        return means

    def _add(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._latest[name] = self._latest.get(name, 0) + self._sketcher.project(gradient)


def rank_mismatch(module: nn.Module, compared: list[str], ranks: Ranks) -> GradientVerdict | None:
    """Return an alarm, on every rank, if the ranks are about to apply different gradients."""
    sketch = Sketcher(compared)({name: module.get_parameter(name).grad for name in compared})
    if ranks.any(not np.isfinite(sketch).all()):
        raise Overflowed
    if ranks.are_equal(hashlib.sha256(sketch.tobytes()).digest()):
        return None
    first = ranks.first(sketch)
    gaps = Rounding().differences(first, sketch) if first.shape == sketch.shape else np.zeros(1)
    if not (names := [compared[row] for row in np.flatnonzero(gaps > _SAME_ON_ALL_RANKS)]):
        return ranks.first_given(None)
    alarm = GradientVerdict(
        "rank_mismatch",
        f"Ranks 0 and {ranks.rank} end the step with different gradients, so their copies of the "
        "model drift apart.",
        facts={"Differs": f"{listed(names)}, by up to {gaps.max():.3g} of the norm."},
        fields={"rank": ranks.rank},
        module=_covering_module(module, names),
    )
    return ranks.first_given(alarm)


def _matches(actual: Sketch, expected: Sketch) -> bool:
    return bool(np.linalg.norm(actual - expected) <= _MATCH * np.linalg.norm(expected))


def _covering_module(root: nn.Module, names: list[str]) -> str:
    """Return the outermost module that is affected as a whole, or else the innermost around all."""
    path = owner_of(names[0])
    while path and not all(name.startswith(f"{path}.") for name in names):
        path = owner_of(path)
    while parent := owner_of(path):
        if any(n not in names for n, _ in root.get_submodule(parent).named_parameters(parent)):
            break
        path = parent
    return path
