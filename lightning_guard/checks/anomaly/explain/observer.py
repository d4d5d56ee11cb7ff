"""One run of a recorded step, and its non-finite results."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.explain.origins import Taint
from lightning_guard.checks.anomaly.explain.taint import Tracer
from lightning_guard.compat.patching import do_nothing, replaced
from lightning_guard.engine.batches.tree import leaves, tensor_leaves
from lightning_guard.engine.tensors.finite import exact_norm, is_finite, is_inexact, non_finite
from lightning_guard.hosts.trainer.step import call_step, loss_of, manual_optimization_intercepted

Weights = dict[str, Tensor]


class Sink(NamedTuple):
    """A non-finite result of a step. `taint` is empty unless the run was traced."""

    kind: Literal["loss", "buffer", "gradient", "output", "error"]
    name: str
    taint: Taint

    def __str__(self) -> str:
        labels = {"loss": "the loss", "gradient": f"the gradient of {self.name}"}
        return labels.get(
            self.kind, f"the buffer {self.name}" if self.kind == "buffer" else self.name
        )


@dataclass
class Outcome:
    """What one run showed. With several optimizers there is a loss and a norm for each step."""

    sinks: list[Sink] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)


@dataclass
class Script:
    """How to repeat a step, beyond its record.

    Attributes:
        results: Names of the buffers, or of an evaluation step's outputs, that went bad.
        loss_factor: What the loss was multiplied by: the scaler's scale, over the accumulation.
        weights: Those that differ from the module's at the start, and after each manual update.
        reaches_update: The module's hooks before the optimizer's step have run too.
        error: The type of the exception that the step raised.
        is_broken: The run has gone NaN, so a rerun may do what it may not to a healthy one.
        measure: Also compute the loss and the gradient's norm.
    """

    results: Sequence[str] = ()
    loss_factor: float = 1.0
    weights: list[Weights] = field(default_factory=list)
    steps_taken: int = 0
    reaches_update: bool = False
    error: type[Exception] | None = None
    measure: bool = False
    is_broken: bool = False


class Observation:
    """Runs the step once, inside a sandbox's attempt, and notes what goes bad."""

    def __init__(
        self,
        module: LightningModule,
        hook: str,
        script: Script,
        parameters: Mapping[str, Tensor],
        tracer: Tracer | None,
    ) -> None:
        self.module = module
        self.hook = hook
        self.script = script
        self.parameters = parameters
        self.tracer = tracer
        self.outcome = Outcome()
        self._aside: Callable[[], AbstractContextManager[Any]] = (
            tracer.paused if tracer else nullcontext
        )
        self._updates = iter(self.script.weights[1:])

    def introduce(self, batch: Any) -> None:
        if self.tracer:
            with self._aside():
                self.tracer.name("input", tensor_leaves(batch))
                self.tracer.name("state", _state_of(self.module))

    def step(self, arguments: tuple[Any, ...], always_backward: bool) -> None:
        if self.hook != "training_step":
            self._evaluate(arguments)
        elif self.module.automatic_optimization:
            loss = loss_of(call_step(self.module, "training_step", *arguments))
            self._look_at_loss(loss)
            self._look_at_buffers()
            has_verdict = any(sink.kind == "loss" for sink in self.outcome.sinks)
            if loss is not None and loss.requires_grad and (always_backward or not has_verdict):
                self.module.backward(loss * self.script.loss_factor)
                self.module.on_after_backward()
                if self.script.reaches_update:
                    self._run_update_hooks()
                self._look_at_gradients()
                self._measure_gradients(self.parameters.values())
        else:
            with manual_optimization_intercepted(
                self.module,
                on_backward=self._manual_backward,
                on_step=self._manual_update,
                steps_taken=self.script.steps_taken,
            ):
                output = call_step(self.module, "training_step", *arguments)
            self._look_at_buffers()
            self._look_at_gradients()
            self._look_at_loss(loss_of(output))

    def _run_update_hooks(self) -> None:
        # Through the class, because the instance's hooks lead back to the locator.
        module, hooks, trainer = self.module, type(self.module), self.module.trainer
        with replaced(module, "clip_gradients", do_nothing):
            for optimizer in trainer.optimizers:
                hooks.on_before_optimizer_step(module, optimizer)
                limit, algorithm = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
                hooks.configure_gradient_clipping(module, optimizer, limit, algorithm)

    def _manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self._look_at_loss(loss)
        self.module.backward(loss * self.script.loss_factor, *args, **kwargs)
        self._look_at_gradients()

    def _manual_update(self, optimizer: Optimizer) -> None:
        self._look_at_gradients()
        self._measure_gradients(p for group in optimizer.param_groups for p in group["params"])
        with self._aside():
            weights = next(self._updates, {})
            load_weights(weights, self.parameters)
            if self.tracer:
                self.tracer.name("state", {name: self.parameters[name] for name in weights})

    def _evaluate(self, arguments: tuple[Any, ...]) -> None:
        results: dict[str, Any] = {}
        extracted: dict[str, Taint] = {}

        def log_under(name: str, value: Any) -> None:
            results[name] = value
            extracted[name] = self.tracer.last_extracted if self.tracer else {}

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            log_under(logged_name(name), value)

        def log_dict(dictionary: Any, *args: Any, **kwargs: Any) -> None:
            for name, value in dictionary.items():
                log(name, value)

        with replaced(self.module, "log", log), replaced(self.module, "log_dict", log_dict):
            output = call_step(self.module, self.hook, *arguments)
        for name, value in outputs_of(output).items():
            log_under(name, value)
        for name in self.script.results:
            value = results.get(name, 0.0)
            if isinstance(value, Tensor):
                self._look_at("output", name, value)
            elif isinstance(value, float) and not math.isfinite(value):
                self.outcome.sinks.append(Sink("output", name, extracted[name]))

    def _look_at_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self._look_at("loss", "loss", loss)
            if self.script.measure:
                self.outcome.losses.append(float(loss.detach().sum()))

    def _look_at_buffers(self) -> None:
        buffers = {**self.parameters, **dict(self.module.named_buffers(remove_duplicate=False))}
        for name in self.script.results:
            if name in buffers:
                self._look_at("buffer", name, buffers[name])

    def _look_at_gradients(self) -> None:
        parameters = self.parameters
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        with self._aside():
            # The parameter nearest to the loss has passed the fewest other origins.
            for name in non_finite(gradients, self.module.device)[-1:]:
                self._look_at("gradient", name, gradients[name])

    def _measure_gradients(self, parameters: Any) -> None:
        if self.script.measure:
            with self._aside():
                parts = [exact_norm(p.grad) for p in parameters if p.grad is not None]
            self.outcome.gradient_norms.append(math.hypot(*parts))

    def _look_at(self, kind: Any, name: str, tensor: Tensor) -> None:
        with self._aside():
            if not is_finite(tensor):
                taint = self.tracer.taint_of(tensor) if self.tracer else {}
                self.outcome.sinks.append(Sink(kind, name, taint))


def outputs_of(output: Any) -> dict[str, Tensor | float]:
    """Return the numbers that an evaluation step returned; for `tensor.numpy()`, the tensor."""
    found = {place: getattr(leaf, "base", leaf) for place, leaf in leaves(output, "output")}
    return {place: leaf for place, leaf in found.items() if isinstance(leaf, (Tensor, float))}


def logged_name(name: str) -> str:
    return f'the logged value "{name}"'


def load_weights(weights: Weights, parameters: Mapping[str, Tensor]) -> None:
    # The sandbox puts `.data` back; the copy keeps a step's own edits out of the record.
    for name, value in weights.items():
        parameters[name].data = value.clone()


def _state_of(module: LightningModule) -> dict[str, Tensor]:
    state: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, child in module.named_modules():
        for name, value in vars(child).items():
            if isinstance(value, Tensor) and is_inexact(value):
                state[f"{prefix}.{name}".lstrip(".")] = value
    return state
