"""`GuardPrecision`: Lightning's own precision plugin for a precision string, with our clipping."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_guard.engine.options import one_of
from lightning_guard.hosts.precision.clipper import Clipper
from lightning_guard.hosts.trainer.host import TrainerHost
from lightning_guard.hosts.trainer.namespaces import NAMESPACES, lightning_classes
from lightning_guard.hosts.trainer.private import attached_trainer
from lightning_guard.hosts.trainer.strategies import parallelism_of
from lightning_guard.remedies.clipping.functional import clip_grad_norm_, clip_grad_value_

PrecisionName = Literal[
    "32-true",
    "64-true",
    "16-mixed",
    "bf16-mixed",
    "16-true",
    "bf16-true",
    "transformer-engine",
    "transformer-engine-float16",
    "32",
    "64",
    "16",
    "bf16",
    32,
    64,
    16,
]
_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}

if TYPE_CHECKING:
    from lightning.pytorch.plugins import Precision
else:

    class Precision(*lightning_classes("plugins.Precision")):
        """A plugin that the Trainer and the CLI of either namespace accept."""


def _of_stock(method: str) -> Any:
    return lambda plugin, *args, **kwargs: getattr(plugin._stock, method)(*args, **kwargs)


class GuardPrecision(Precision):
    """Clips sparse gradients exactly, and without making them dense.

    Stock Lightning fails on a sparse gradient, and on a fused optimizer under mixed precision.
    Everything but clipping is left to the plugin that `Trainer(precision=...)` would choose. Set
    the limit with `Trainer(gradient_clip_val=..., gradient_clip_algorithm=...)`, or under the same
    two keys in an optimizer's parameter group.

    Args:
        precision: What you would pass as `Trainer(precision=...)`.
        scaler: A scaler for `"16-mixed"` in place of the default one. With it float16 runs on the
            CPU too, where Lightning otherwise switches to bfloat16.

    Example:
        >>> trainer = Trainer(
        ...     plugins=[GuardPrecision("bf16-mixed")],
        ...     gradient_clip_val=1.0,
        ...     gradient_clip_algorithm="value",
        ... )
        >>> trainer.precision
        'bf16-mixed'
    """

    _log_first_step = False

    # The base class defines these, so `__getattr__` would not pass them on.
    tensor_init_context = _of_stock("tensor_init_context")
    module_init_context = _of_stock("module_init_context")
    forward_context = _of_stock("forward_context")
    convert_input, convert_output = _of_stock("convert_input"), _of_stock("convert_output")
    state_dict, load_state_dict = _of_stock("state_dict"), _of_stock("load_state_dict")

    def __init__(
        self, precision: PrecisionName = "32-true", *, scaler: GradScaler | None = None
    ) -> None:
        name = str(one_of("precision", precision, PrecisionName))
        self._requested = _ALIASES.get(name, name)
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise ValueError(f"`scaler` must be a `torch.amp.GradScaler`; got {scaler!r}.")
        if scaler is not None and self._requested != "16-mixed":
            raise ValueError(f"Only precision '16-mixed' uses a `scaler`; got {precision!r}.")
        self.precision: Any = self._requested
        self._given_scaler = scaler
        self._clipper = Clipper(self, strict=True)
        # Only a Trainer tells the namespace and the device. `init_module` needs neither.
        self._place: tuple[str, str] | None = None
        self._stock = _stock_plugin(NAMESPACES[0], self._requested, "cpu", scaler)

    @property
    def scaler(self) -> GradScaler | None:
        """The scaler in use. The default one is made when a Trainer sets up the model."""
        return getattr(self._stock, "scaler", None) if self._place else self._given_scaler

    @scaler.setter
    def scaler(self, scaler: GradScaler | None) -> None:
        self._given_scaler = self._stock.scaler = scaler

    # Lightning files the scaler's state under `plugin.__class__.__qualname__`, and asks
    # `isinstance` for the dtype. Like any proxy, we answer for the object that we stand for.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(vars(self)["_stock"]) if "_stock" in vars(self) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_stock" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._stock, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._requested!r})"

    def convert_module(self, module: nn.Module) -> nn.Module:
        if trainer := attached_trainer(module):
            self._settle(trainer)
        return self._stock.convert_module(module)

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        # A strategy may have wrapped the LightningModule by now.
        if trainer := next(filter(None, map(attached_trainer, model.modules())), None):
            self._settle(trainer)
            if trainer.state.fn == "fit":
                TrainerHost.join(trainer)  # every rank connects its plugin
                self._clipper.begin(trainer, optimizers, log_first_step=self._log_first_step)
        return self._stock.connect(model, optimizers, lr_schedulers)

    def teardown(self) -> None:
        self._clipper.end()
        self._stock.teardown()

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        original = super().clip_gradients
        self._clipper.clip_gradients(original, optimizer, clip_val, gradient_clip_algorithm)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(self.main_params(optimizer), clip_val)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self.main_params(optimizer), clip_val)

    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        if module is None or attached_trainer(module) is None:
            raise TypeError(
                "GuardPrecision needs a Trainer. With Fabric or a plain loop, call "
                "`lightning_guard.clip_grad_value_` or `clip_grad_norm_` instead."
            )
        return self._stock.pre_backward(tensor, module)

    def post_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return self._clipper.post_backward(self._stock.post_backward, tensor, module)

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Any, **kwargs: Any
    ) -> Any:
        original = self._stock.optimizer_step
        return self._clipper.optimizer_step(original, optimizer, model, closure, **kwargs)

    def _settle(self, trainer: Trainer) -> None:
        """Take the plugin that this Trainer would have chosen. A later run keeps its state."""
        if engine := parallelism_of(trainer).opaque_engine:
            raise ValueError(
                f"GuardPrecision cannot be used with {engine}, which clips gradients itself. "
                f"Pass `Trainer(precision={self._requested!r})` instead of the plugin."
            )
        trainers = zip(NAMESPACES, lightning_classes("Trainer"), strict=True)
        namespace = next(name for name, kind in trainers if isinstance(trainer, kind))
        device = trainer.strategy.root_device.type
        if self._place == (namespace, device):
            return
        self._place, self.precision = (namespace, device), self._requested
        if self.precision == "16-mixed" and device == "cpu" and self._given_scaler is None:
            self.precision = "bf16-mixed"
            warnings.warn(
                "GuardPrecision uses 'bf16-mixed' for '16-mixed' on the CPU, as Lightning does. "
                "Pass `scaler=torch.amp.GradScaler('cpu')` to keep float16.",
                stacklevel=2,
            )
        self._stock = _stock_plugin(namespace, self.precision, device, self._given_scaler)


def _stock_plugin(namespace: str, precision: str, device: str, scaler: GradScaler | None) -> Any:
    plugins = import_module(f"{namespace}.plugins")
    if precision.endswith("-mixed"):
        return plugins.MixedPrecision(precision, device, scaler)
    if precision.endswith("16-true"):
        return plugins.HalfPrecision(precision)
    if precision.startswith("transformer-engine"):
        dtype = torch.float16 if precision.endswith("float16") else torch.bfloat16
        return plugins.TransformerEnginePrecision(weights_dtype=dtype)
    return plugins.DoublePrecision() if precision == "64-true" else plugins.Precision()
