"""One step's cheap test of the loss, the gradients and the buffers."""

import math
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.fault import NO_SYMPTOM, Symptom
from lightning_guard.compat.autograd import hook_registries
from lightning_guard.compat.grad_scaler import keep_flags_on_cpu, overflow_flags, unscales_in_step
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.readback import Measurements, Readings, Sections, read_now
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.tensors.finite import is_finite, non_finite, suspects
from lightning_guard.engine.tensors.norms import Norms, exact_norm, measure
from lightning_guard.findings.fields import Position

_PLAIN_DTYPES = (torch.float32, torch.float64, torch.bfloat16)


@dataclass
class Scan:
    """The result of one test. Only `own`, `losses` and the values by name differ between ranks.

    Attributes:
        symptom: What any rank found non-finite; `own` is what this rank did.
        all_finite: Every value that was read is finite, including the extra ones.
        parameters: Those that were tested, by name.
        names: The parameters that have a gradient. `norms` holds those gradients' unscaled norms.
        unclipped: Their norms as a manual backward left them, where those were measured.
        trains_new: Some of them have a gradient for the first time.
    """

    all_finite: bool
    loss: float
    gradient_norm: float
    names: tuple[str, ...]
    norms: list[float]
    scale: float | None
    trains_new: bool
    parameters: dict[str, Tensor]
    losses: list[float]
    symptom: Symptom = NO_SYMPTOM
    own: Symptom = NO_SYMPTOM
    unclipped: list[float] | None = None


class _Measured(NamedTuple):
    """What was measured. `names`, `unclipped` and `buffers` are in the order of their readings."""

    record: StepRecord | None
    stepping: Optimizer | None
    parameters: dict[str, Tensor]
    names: tuple[str, ...]
    unclipped: list[str]
    buffers: dict[str, Tensor]
    trains_new: bool


class StepScanner:
    """Collects a step's losses and tests them with its gradients and buffers in one sync.

    Attributes:
        latest: What the last read brought, in case its diagnosis fails.
        sound_at: For each buffer that went bad outside a step, the last step that left it finite.
    """

    def __init__(self, host: Host, ranks: Ranks, recorder: Recorder) -> None:
        self.losses: list[Tensor] = []
        self.latest: list[Readings] | None = None
        self.sound_at: dict[str, Position] = {}
        self._tested: tuple[Position, list[str]] = {}, []
        self._host, self._ranks, self._recorder = host, ranks, recorder
        self._module, self._device, self._scaler = host.module, host.device, host.scaler
        self._are_gradients_hidden = host.parallelism.opaque_engine is not None
        self._members: dict[Optimizer, tuple[int, dict[str, Tensor]]] = {}
        self._unclipped: dict[str, Tensor] = {}
        self._unclipped_norms: dict[str, Tensor] = {}
        self._deliberate_buffers: set[str] = set()
        self._seen: set[str] = set()
        self._names: tuple[str, ...] = ()
        self._held: list[_Measured] = []
        self._earlier: list[Measurements] = []

    def add_loss(self, loss: Tensor | None) -> None:
        if loss is None or not loss.dtype.is_floating_point:
            return
        try:
            if type(loss) is not Tensor:  # a DTensor cannot be stacked with the gradients' norms
                loss = stored_values(loss.detach())
            self.losses.append(loss.detach().sum() if loss.ndim else loss)
        except Exception as error:
            self._host.outputs.tolerate("could not test the loss", error)

    def measure_before_edits(self, *, for_metrics: bool) -> None:
        """Measure what backward has left, since the user's code may clip or clean it next."""
        gradients = self._gradients(self._all_parameters())
        # An L1 norm, because it cannot be confirmed later and does not overflow early.
        self._unclipped = dict(zip(*self._norms(gradients, "gradients", 1), strict=True))
        if for_metrics:
            self._unclipped_norms = dict(zip(*self._norms(gradients, "gradients"), strict=True))

    def bad_gradients(self, optimizer: Optimizer | None) -> bool:
        """Test an optimizer's gradients again, or all of them. A collective."""
        parameters = self._parameters_of(optimizer) if optimizer else self._all_parameters()
        return self._ranks.any(bool(non_finite(self._gradients(parameters), self._device)))

    def watch_all_buffers_but(self, names: set[str]) -> None:
        """Watch excused buffers again: a running minimum starts at Inf and then is finite."""
        self._deliberate_buffers = set(names)

    def _parameters_of(self, optimizer: Optimizer) -> dict[str, Tensor]:
        count = sum([len(group["params"]) for group in optimizer.param_groups])
        if self._members.get(optimizer, (None,))[0] != count:
            names = {id(p): name for name, p in self._module.named_parameters()}
            members = (p for group in optimizer.param_groups for p in group["params"])
            named = {names.get(id(p), f"parameter {n}"): p for n, p in enumerate(members)}
            self._members[optimizer] = count, named
        return self._members[optimizer][1]

    def hold(self, record: StepRecord, extra: list[Tensor]) -> None:
        """Measure now, and leave the result on the device until the next test."""
        test, sections = self._measure(record, None, extra)
        self._held.append(test)
        self._earlier.append(Measurements.of(sections, test.trains_new, self._device))

    def scan(
        self, record: StepRecord | None, stepping: Optimizer | None, extra: list[Tensor]
    ) -> Iterator[Scan]:
        """Read the held batches' results, and then this one's, if there is one. A collective.

        Args:
            stepping: Test the gradients that it is about to apply, rather than all.

        Returns:
            The results. One that is not finite takes another collective when its turn comes.
        """
        tests, readings = self.read(record, stepping, extra, len(self._held))
        return map(self._judge, tests, readings)

    def read(
        self, record: StepRecord | None, stepping: Optimizer | None, extra: list[Tensor], held: int
    ) -> tuple[list[_Measured], list[Readings]]:
        """Make the step's one sync, after so many `held` batches. A collective.

        This needs no record and no other part of the check, so it outlives their failures.
        """
        tests, earlier, self._held, self._earlier = self._held, self._earlier, [], []
        earlier += [Measurements.of({}, False, self._device) for _ in range(held - len(earlier))]
        test, sections = self._measure(record, stepping, extra)
        self.latest = []
        self.latest = read_now(earlier, sections, test.trains_new, self._device, self._ranks)
        if self._scaler is not None and (flags := self.latest[-1].sections.get("overflows")):
            keep_flags_on_cpu(self._scaler, stepping, flags)
        return [*tests, test], self.latest

    def _norms(self, tensors: dict[str, Tensor], what: str, order: int = 2) -> Norms:
        """Measure the tensors. If that fails, leave out only those that cannot be measured."""
        try:
            return measure(tensors, order)
        except Exception as error:
            self._host.outputs.tolerate(f"could not test some {what}", error)
        result = Norms([], [])
        for name, tensor in tensors.items():
            with suppress(Exception):
                result.norms.extend(measure({name: tensor}, order).norms)
                result.names.append(name)
        return result

    def _measure(
        self, record: StepRecord | None, stepping: Optimizer | None, extra: list[Tensor]
    ) -> tuple[_Measured, Sections]:
        sections, scaler = {"losses": self.losses, "extra": extra, "buffers": []}, self._scaler
        self.losses = []
        parameters = self._parameters_of(stepping) if stepping else self._all_parameters()
        gradients = self._gradients(parameters)
        reading = self._norms(gradients, "gradients")
        if buffers := self.buffers() if record else {}:
            names, sections["buffers"] = self._norms(buffers, "buffers")
            buffers = {name: buffers[name] for name in names}
        unclipped: list[str] = []
        if self._unclipped:
            unclipped = [name for name in parameters if name in self._unclipped]
            sections["unclipped"] = [self._unclipped.pop(name) for name in unclipped]
        # Each serves once: a later backward may bypass Lightning, and leave them stale.
        if self._unclipped_norms and self._unclipped_norms.keys() >= gradients.keys():
            sections["unclipped_norms"] = [self._unclipped_norms.pop(n) for n in reading.names]
        if scaler is not None and scaler.is_enabled():
            sections["scale"] = [scaler.scale(torch.ones((), device=self._device))]
            sections["overflows"] = overflow_flags(scaler, stepping)
        sections["gradients"], is_new = reading.norms, self._note_names(reading.names)
        test = _Measured(record, stepping, parameters, self._names, unclipped, buffers, is_new)
        return test, sections

    def _judge(self, test: _Measured, readings: Readings) -> Scan:
        assert test.record is not None
        values, spoiled = readings.sections, list[str]()
        scale = values["scale"][0] if "scale" in values else None
        is_scaled = scale and (test.stepping is None or unscales_in_step(test.stepping))
        factor = 1 / scale if scale and is_scaled else 1
        result = Scan(
            readings.all_finite,
            readings.loss,
            readings.gradient_norm * factor,
            test.names,
            [norm * factor for norm in values["gradients"]] if is_scaled else values["gradients"],
            scale,
            readings.flag,
            test.parameters,
            values["losses"],
        )
        if unclipped := values.get("unclipped_norms"):
            result.unclipped = [norm / (scale or 1) for norm in unclipped]
        if not readings.all_finite:
            gradients = self._gradients(test.parameters)
            spoiled = suspects(list(test.buffers), values["buffers"])
            buffers = self._newly_bad(test.record, {name: test.buffers[name] for name in spoiled})
            result.own = _symptom(test, readings, gradients, buffers)
            result.symptom = self._ranks.reduce(result.own, operator.or_)
            if not (result.symptom or math.isfinite(result.gradient_norm)):
                self._measure_exactly(result, gradients, factor)
        if test.buffers:
            self._tested = test.record.position, [n for n in test.buffers if n not in spoiled]
        return result

    def is_plain(self, scan: Scan) -> bool:
        """Say whether one kernel can measure all of a test's gradients. They must still exist."""
        gradients = self._gradients(scan.parameters).values()
        kinds = {(type(g), g.layout, g.dtype, g.device) for g in gradients}
        plain = {(Tensor, torch.strided, dtype, self._device) for dtype in _PLAIN_DTYPES}
        return len(kinds) == 1 and kinds <= plain and len(gradients) == len(scan.names)

    def note_sound_buffers(self, position: Position) -> None:
        self._tested = position, self._tested[1]

    def narrowed(self, scan: Scan, optimizer: Optimizer) -> Scan:
        """Return a test of all gradients with only this optimizer's parameters."""
        parameters = self._parameters_of(optimizer)
        return scan if parameters is scan.parameters else replace(scan, parameters=parameters)

    def _all_parameters(self) -> dict[str, Tensor]:
        if len(optimizers := self._host.reached or self._host.optimizers) == 1:
            return self._parameters_of(optimizers[0])
        groups = map(self._parameters_of, optimizers)
        return {name: parameter for group in groups for name, parameter in group.items()}

    def _gradients(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._are_gradients_hidden:
            return {}
        return {name: g for name, p in parameters.items() if (g := p.grad) is not None}

    def buffers(self) -> dict[str, Tensor]:
        try:
            return self._recorder.changed_buffers(self._deliberate_buffers)
        except Exception as error:
            self._host.outputs.tolerate("could not test the buffers", error)
            return {}

    def _note_names(self, names: list[str]) -> bool:
        if tuple(names) == self._names:
            return False
        self._names, known = tuple(names), len(self._seen)
        self._seen.update(names)
        return len(self._seen) > known

    def _newly_bad(self, record: StepRecord, buffers: dict[str, Tensor]) -> list[str]:
        bad = [name for name, buffer in buffers.items() if not is_finite(buffer)]
        # A hook may have reset these on purpose, so they count only once they do harm.
        arrived_bad, (position, tested) = {n for n in bad if not record.was_finite(n)}, self._tested
        self.sound_at |= dict.fromkeys(arrived_bad.intersection(tested), position)
        self._deliberate_buffers |= arrived_bad
        return [name for name in bad if name not in self._deliberate_buffers]

    def _measure_exactly(self, result: Scan, gradients: dict[str, Tensor], factor: float) -> None:
        """Replace norms that have overflowed. Next to those, later batches' gradients are tiny."""
        result.norms = [
            factor * exact_norm(gradients[name]) if math.isinf(norm) and name in gradients else norm
            for name, norm in zip(result.names, result.norms, strict=True)
        ]
        result.unclipped = None  # these have overflowed too
        result.gradient_norm = self._ranks.reduce(math.hypot(*result.norms), max)


def _symptom(
    test: _Measured, readings: Readings, gradients: dict[str, Tensor], buffers: list[str]
) -> Symptom:
    values = readings.sections
    # A norm of Inf may only have overflowed.
    bad = [
        name
        for name, norm in zip(test.names, values["gradients"], strict=True)
        if math.isnan(norm)
        or (math.isinf(norm) and name in gradients and not is_finite(gradients[name]))
    ]
    has_bad_loss = not all(map(math.isfinite, values["losses"]))
    removed = suspects(test.unclipped, values.get("unclipped", ()))
    if has_bad_loss and not removed:
        # A hook on a parameter cleans its gradient within backward, where we cannot measure.
        removed = [name for name, p in test.parameters.items() if hook_registries(p)[0]]
    return Symptom(has_bad_loss, bad, buffers, removed)
