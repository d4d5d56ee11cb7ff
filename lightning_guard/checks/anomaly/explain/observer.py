"""One rerun of a recorded step, and its non-finite results."""

import math
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.trace.decisions import DecisionTracer
from lightning_guard.checks.anomaly.trace.origins import Origin, Taint
from lightning_guard.checks.anomaly.trace.taint import NanTracer
from lightning_guard.compat.patching import do_nothing
from lightning_guard.compat.tensors import unobserved
from lightning_guard.engine.batches.tree import leaves, tensor_leaves
from lightning_guard.engine.ops.graph import Trace
from lightning_guard.engine.refusals import CannotRerun, current, handled_error
from lightning_guard.engine.rerun.rerun import Attempt, load_weights
from lightning_guard.engine.state.parts import has_memory
from lightning_guard.engine.step import Observer, loss_of
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.engine.tensors.finite import has_nan, is_finite, is_inexact, non_finite
from lightning_guard.engine.tensors.norms import exact_norm

SinkKind = Literal["loss", "buffer", "gradient", "output", "error", "stand_in"]


class Sink(NamedTuple):
    """A non-finite result of a step, or what the step did in place of returning one.

    Attributes:
        has_nan: It holds more than infinities.
        is_number: It is an output of a single number.
    """

    kind: SinkKind
    name: str
    has_nan: bool = False
    is_number: bool = False


def observe(attempt: Attempt, *, measure: bool = False) -> "Observation":
    """Run the step. With `measure`, also compute the gradient's norm."""
    seen = Observation(attempt, measure)
    try:
        raises_again(attempt, seen, seen.on_error)
    except CannotRerun as refusal:
        if type(refusal) is not CannotRerun or not seen.on_refusal():
            raise
        current.refusal = None
    seen.let_go()
    return seen


def raises_again(
    attempt: Attempt, observer: Observer, on_error: Callable[[BaseException], None] = do_nothing
) -> bool:
    """Run the step, and say whether it raises the type of exception that the real step did."""
    outer = sys.exc_info()[1]
    try:
        attempt.step.run(attempt.batch, observer)
    except (Exception, SystemExit) as error:
        if type(error) is not attempt.options.error:
            raise
        on_error(error)
    except CannotRerun as refusal:  # the step's own handler of the exception may have been refused
        handled = handled_error(refusal, outer) if type(refusal) is CannotRerun else None
        if handled is None or type(handled) is not attempt.options.error:
            raise
        current.refusal = None
        on_error(handled)
    else:
        return False
    return True


class Observation(Observer):
    """What one run showed. With several optimizers there is a loss and a norm for each update.

    Attributes:
        sinks: The non-finite results, each with its origins if the run was traced.
        raised: The lines of the traceback, if the step raised.
        refused_by_op: A finite value for which an op raised.
        refused_by_code: One that the step tested just before it raised, which is no proof.
        decisions: How many tests of values it had made by then.
    """

    def __init__(self, attempt: Attempt, measure: bool) -> None:
        self.sinks: dict[Sink, Taint] = {}
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []
        self.raised: list[int] = []
        self.refused_by_op: Origin | None = None
        self.refused_by_code: Origin | None = None
        self.decisions = 0
        self.tracer = attempt.mode if isinstance(attempt.mode, NanTracer) else None
        self._attempt, self._measure = attempt, measure
        self._aside: Callable[[], Any] = self.tracer.paused if self.tracer else unobserved
        self._updates = iter(attempt.options.weights[1:])
        if self.tracer:
            with self._aside():
                self.tracer.name("input", tensor_leaves(attempt.batch))
                self.tracer.name("state", state_of(attempt.step.module))
        elif isinstance(attempt.mode, Trace):
            with attempt.mode.paused():
                attempt.mode.name(tensor_leaves(attempt.batch) | state_of(attempt.step.module))

    def has(self, kind: SinkKind) -> bool:
        return any(sink.kind == kind for sink in self.sinks)

    def let_go(self) -> None:
        del self._attempt, self._aside, self.tracer

    def on_error(self, error: BaseException) -> None:
        taint: Taint = {}
        self.raised = [line for _, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(tracer := self.tracer, DecisionTracer):
            taint, self.decisions = tracer.tested | tracer.last_read, tracer.decisions
            with self._aside():
                self.refused_by_op = tracer.refused_by_op(error)
                self.refused_by_code = tracer.refused_by_code(error)
        self.sinks = {Sink("error", type(error).__name__.lstrip("_")): taint} | self.sinks

    def on_refusal(self) -> bool:
        """Treat a blocked side effect as the step's own error handling, which often writes a file.

        A value is then blamed only if the step avoids that side effect once the value is replaced.
        """
        error, stand_in = self._attempt.options.error, self._attempt.options.stand_in
        if error is not None:
            self.sinks[Sink("error", error.__name__.lstrip("_"))] = self._tested
        elif stand_in is not None:
            self._note_stand_in(stand_in)
        return error is not None or stand_in is not None

    def on_loss(self, loss: Tensor) -> float | None:
        self._test("loss", "loss", loss)
        with self._aside():
            self.losses.append(float(loss.detach().sum()))
        attempt = self._attempt
        is_needed = attempt.has_company or attempt.step.updates_itself or not self.has("loss")
        return attempt.options.loss_factor if is_needed and loss.requires_grad else None

    def on_gradients(self) -> None:
        parameters = self._attempt.parameters
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        with self._aside():
            # The parameter nearest to the loss has passed the fewest other origins.
            for name in non_finite(gradients, next(iter(parameters.values())).device)[-1:]:
                self._test("gradient", name, gradients[name])

    def on_update(self, optimizer: Optimizer | None) -> None:
        parameters = self._attempt.parameters
        updated = list(parameters.values())
        if optimizer is not None:
            self.on_gradients()
            updated = [p for group in optimizer.param_groups for p in group["params"]]
        with self._aside():
            if self._measure:
                parts = [exact_norm(p.grad) for p in updated if p.grad is not None]
                self.gradient_norms.append(math.hypot(*parts))
            load_weights(weights := next(self._updates, {}), parameters)
            if self.tracer:
                self.tracer.name("state", {name: parameters[name] for name in weights})

    def on_logged(self, name: str, value: Any) -> None:
        self._test_result(logged_name(name), value)

    def on_output(self, output: Any) -> None:
        step = self._attempt.step
        if not step.is_training:
            for name, value in outputs_of(output).items():
                self._test_result(name, value)
            return
        stand_in = self._attempt.options.stand_in
        if stand_in is not None and self.losses in ([], [stand_in]):
            self._note_stand_in(stand_in)
        state = dict(step.module.named_buffers(remove_duplicate=False))
        for name in self._attempt.options.results:
            if (tensor := state.get(name, self._attempt.parameters.get(name))) is not None:
                self._test("buffer", name, tensor)
        if step.updates_itself:
            self.on_gradients()
            if (loss := loss_of(output)) is not None:
                self.on_loss(loss)

    @property
    def _tested(self) -> Taint:
        tracer = self.tracer
        return tracer.tested or tracer.born if isinstance(tracer, DecisionTracer) else {}

    def _note_stand_in(self, loss: float) -> None:
        self.sinks[Sink("stand_in", "" if math.isnan(loss) else spell(loss))] = self._tested

    def _test_result(self, name: str, value: Any) -> None:
        if name not in self._attempt.options.results:
            return
        if isinstance(value, Tensor):
            self._test("output", name, value)
        elif isinstance(value, float) and not math.isfinite(value):
            sink = Sink("output", name, math.isnan(value), is_number=True)
            self.sinks[sink] = self.tracer.last_extracted if self.tracer else {}

    def _test(self, kind: SinkKind, name: str, tensor: Tensor) -> None:
        with self._aside():
            if not is_finite(tensor):
                sink = Sink(kind, name, has_nan(tensor), kind == "output" and not tensor.ndim)
                self.sinks.setdefault(sink, self.tracer.taint_of(tensor) if self.tracer else {})


def logged_name(name: str) -> str:
    return f'the logged value "{name}"'


def outputs_of(output: Any) -> dict[str, Tensor | float]:
    """Return the numbers that an evaluation step returned; for `tensor.numpy()`, the tensor."""
    found = {place: getattr(leaf, "base", leaf) for place, leaf in leaves(output, "output")}
    return {place: leaf for place, leaf in found.items() if isinstance(leaf, (Tensor, float))}


def state_of(module: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, child in module.named_modules():
        for name, value in vars(child).items():
            if isinstance(value, Tensor) and is_inexact(value) and has_memory(value):
                state[f"{prefix}.{name}".lstrip(".")] = value
    return state
