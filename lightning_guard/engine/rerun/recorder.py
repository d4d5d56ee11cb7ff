"""Record the start of each step, cheaply."""

from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.tensors import buffer_registry, parameter_registry, version_of
from lightning_guard.engine.host import Host
from lightning_guard.engine.rerun.budget import SHARE_FOR_COPIES, free_on
from lightning_guard.engine.rerun.light_records import LightRecords
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.parts import SMALL_BYTES
from lightning_guard.engine.state.snapshot import Snapshot, plain_tensors
from lightning_guard.engine.state.writes import Writes
from lightning_guard.engine.step import Step
from lightning_guard.engine.tensors.finite import is_inexact
from lightning_guard.engine.tensors.norms import measure, to_cpu
from lightning_guard.findings.fields import Position

STEPS_PER_LESSON = 256
_EARLY_STEPS = 3
_MOST_HELD_ON_THE_CPU = 16
"""More batches are not kept, since one from a worker holds a file descriptor for each tensor."""


class Recorder:
    """Makes a `StepRecord`. Its cost grows with the batch and with what the step writes."""

    def __init__(self, host: Host, *, budget_bytes: float, rerun: bool) -> None:
        self._module, self._device, self._parallelism = host.module, host.device, host.parallelism
        self._tolerate, self._tolerating = host.outputs.tolerate, host.outputs.tolerating
        self._budget = self._most_bytes = budget_bytes
        self._rerun = rerun
        self._steps = self._held = 0
        self._held_bytes = 0.0
        self._writes, self._knows_writes = Writes(host.module), False
        self._buffer_slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._obstacles: dict[str, str | None] = {}
        self._large = _LargeBuffers()
        self._has_lazy_buffers = False
        self._frozen_before: dict[str, Tensor] = {}
        self._edited: dict[int, Tensor] = {}
        self.light, self._has_been_light = LightRecords(host.device), False

    def forget(self) -> None:
        """Let go of the user's containers, which are often replaced between epochs."""
        self._writes.forget()
        self.light.follow([])
        self._knows_writes = False

    def record(self, position: Position, step: Step, batch: Any) -> StepRecord:
        """Return the start of a step. If it cannot be copied, the record only rules out a rerun."""
        try:
            return self._record(position, step, batch)
        except Exception as error:
            self._tolerate("could not copy the start of a step, so it cannot rerun it", error)
            self._frozen_before = {}
            record = StepRecord(position, step, batch, self._device, Snapshot([]))
            record.obstacle = f"lightning_guard could not copy its start ({type(error).__name__})"
            record.is_reversible = not list(self._module.buffers())
            return record

    def light_steps(self) -> int | None:
        """Get ready for light records, and return for how many steps they serve, if they do."""
        self.light.before_next_step()
        if not (self.light.is_safe and self._knows_writes):
            return None
        parts, tensors = self._writes.capture(learn=False)
        if tensors or self._buffer_slots or any(self._obstacles.values()):
            return None
        self.light.follow(parts + self._writes.empty_registries())
        self._has_been_light = True  # the full record after them learns anew
        return -self._steps % STEPS_PER_LESSON if self._steps >= _EARLY_STEPS else 0

    def count_light_steps(self, count: int) -> None:
        self._steps += count

    def _record(self, position: Position, step: Step, batch: Any) -> StepRecord:
        steps = self._steps
        self.light.before_next_step()
        if step.is_training:
            self._steps += 1
            self._frozen_before = self._frozen_norms() if steps < _EARLY_STEPS - 1 else {}
        # Steps add attributes early in a run, and seldom later.
        is_due = steps < _EARLY_STEPS or steps % STEPS_PER_LESSON == 0
        learn = not self._knows_writes or (is_due and step.is_training)
        learn = learn or self._writes.has_new_buffers
        if learn:
            self._find_buffers()
        self._knows_writes = True
        parts, tensors = self._writes.capture(learn=learn)
        tensors += self._edited.values()
        small = tensors and [tensor for tensor in tensors if tensor.nbytes <= SMALL_BYTES]
        snapshot = Snapshot(parts, small, RandomState.capture(self._device))
        buffers = self._all_buffers() if self._buffer_slots else {}
        record = StepRecord(position, step, batch, self._device, snapshot, buffers)
        record.obstacle = self._obstacle(step)
        record.spare_bytes = self._budget - self._held_bytes
        record.is_reversible = not self._has_lazy_buffers
        if len(small) < len(tensors):
            self._large.add_to(record, {id(t) for t in tensors if t.nbytes > SMALL_BYTES})
        if record.obstacle is None:
            record.keep_batch()
        if step.is_training and (learn or self._has_been_light):
            self._has_been_light = False
            self.light.learn_from(record, batch)
        return record

    def hold(self, record: StepRecord) -> None:
        """Let a record outlive its batch. Until `release`, it and later ones share one budget."""
        self._held += 1
        if record.obstacle:
            record.batch = None  # which is the original, and outside the budget
        else:
            self._held_bytes = self._budget - record.spare_bytes
        if record.obstacle or self._held > _MOST_HELD_ON_THE_CPU:
            record.cpu_batch = {}

    def release(self) -> None:
        self._held, self._held_bytes = 0, 0.0

    def after_training_step(self) -> None:
        """Learn which frozen parameters the step edits, such as a momentum encoder's or a codebook.

        From then on they count as buffers. Copying all frozen parameters would cost a backbone.
        """
        self.light.after_step()
        if not self._frozen_before:
            return
        with self._tolerating("could not tell whether the step edits frozen parameters"):
            after = self._frozen_norms()
            names = [name for name in self._frozen_before if name in after]
            changes = [after[name] != self._frozen_before[name] for name in names]
            for name, changed in zip(names, to_cpu(changes, self._device), strict=True):
                if changed:
                    parameter = self._module.get_parameter(name)
                    self._edited[id(parameter)] = parameter
                    self._large.always_copy(parameter)

    def changed_buffers(self, excluded: Container[str]) -> dict[str, Tensor]:
        """Return the floating-point buffers that the step may have written."""
        if not self._buffer_slots:
            return {}
        return {
            name: tensor
            for name, tensor in self._all_buffers().items()
            if is_inexact(tensor) and name not in excluded and not self._large.is_unchanged(tensor)
        }

    def _all_buffers(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, (holder, key) in self._buffer_slots.items()
            if (tensor := holder.get(key)) is not None
        }

    def _find_buffers(self) -> None:
        if self._steps < _EARLY_STEPS + 1:  # by then the optimizer has its state
            self._budget = min(self._most_bytes, SHARE_FOR_COPIES * free_on(self._device))
        self._buffer_slots = {}
        for prefix, child in self._module.named_modules():
            buffers, parameters = buffer_registry(child), parameter_registry(child)
            slots = [(buffers, key) for key in buffers]
            slots += [(parameters, k) for k, p in parameters.items() if id(p) in self._edited]
            self._buffer_slots |= {f"{prefix}.{slot[1]}".lstrip("."): slot for slot in slots}
        self._has_lazy_buffers = any(map(is_lazy, self._all_buffers().values()))
        if self._has_lazy_buffers:
            self._buffer_slots = {}
        self._large.look_for_hidden_edits(plain_tensors(list(self._all_buffers().values())))

    def _frozen_norms(self) -> dict[str, Tensor]:
        if self._parallelism.is_sharded or self._parallelism.opaque_engine:
            return {}
        frozen = {n: p for n, p in self._module.named_parameters() if not p.requires_grad}
        frozen = {n: p for n, p in frozen.items() if not is_lazy(p) and is_inexact(p)}
        return dict(zip(*measure(frozen), strict=True))

    def _obstacle(self, step: Step) -> str | None:
        if step.name not in self._obstacles:
            obstacle = None if self._rerun else "`rerun=False` is set"
            if engine := self._parallelism.opaque_engine:
                obstacle = f"{engine} does not allow it"
            if step.draws_batches:
                obstacle = "it takes `dataloader_iter`, so a rerun would consume data"
            self._obstacles[step.name] = obstacle
        return self._obstacles[step.name]


class _LargeBuffers:
    """Copies of large buffers, renewed only when one changes: most are constant tables."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._edited_through_data: set[int] = set()

    def is_unchanged(self, tensor: Tensor) -> bool:
        entry = self._copies.get(id(tensor))
        if entry is None or id(tensor) in self._edited_through_data:
            return False
        return entry[1] == version_of(tensor)

    def always_copy(self, tensor: Tensor) -> None:
        self._edited_through_data.add(id(tensor))

    def add_to(self, record: StepRecord, large: set[int]) -> None:
        copies = {}
        for tensor in record.buffers.values():
            if id(tensor) in large and id(tensor) not in copies:
                record.spare_bytes -= tensor.nbytes
                if record.spare_bytes < 0:
                    record.is_reversible = False
                    continue
                is_current = self.is_unchanged(tensor)
                kept = self._copies[id(tensor)][2] if is_current else tensor.detach().clone()
                copies[id(tensor)] = (tensor, version_of(tensor), kept)
                record.snapshot.include(tensor, kept)
        self._copies = copies

    def look_for_hidden_edits(self, buffers: list[Tensor]) -> None:
        """Find buffers that change without their version counter, and copy those every step."""
        for tensor in buffers:
            if self.is_unchanged(tensor) and not tensor.equal(self._copies[id(tensor)][2]):
                self.always_copy(tensor)
