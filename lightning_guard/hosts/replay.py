"""Run a saved bad step again, in any process."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule

from lightning_guard.checks.anomaly.replay import diagnose_again
from lightning_guard.engine.batches.serialize import decode
from lightning_guard.engine.rerun.bundle import read_bundle
from lightning_guard.engine.rerun.bundle_state import loaded
from lightning_guard.engine.step import Step
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.store import Location, from_record
from lightning_guard.hosts.loop.parts import Models, Parts
from lightning_guard.hosts.loop.step import LoopStep, precision_of
from lightning_guard.hosts.trainer.namespaces import NAMESPACES, lightning_classes
from lightning_guard.hosts.trainer.private import set_progress
from lightning_guard.hosts.trainer.step import TrainerStep
from lightning_guard.hosts.transformers.host import is_transformers_trainer
from lightning_guard.hosts.transformers.loss import mean_loss

_NEEDS_FUNCTION = (
    "A Trainer's bundle needs its LightningModule. One from a loop needs the function that "
    "`watch.step` was given: `replay(bundle, model, loss_of)`."
)


def replay(
    bundle: Location,
    module: Models,
    loss_of: Callable[..., Any] | None = None,
    *,
    rebuild_batch: Callable[[Any], Any] | None = None,
) -> Finding:
    """Run the step that a bundle holds with `module`'s code, on `module`'s device.

    The weights, buffers, random numbers and precision come from the bundle. The module is left as
    it was. Opening a bundle runs no code from it.

    Args:
        bundle: The path or URL in `finding.evidence["bundle"]`.
        module: The same model, perhaps with a fix, or the transformers Trainer that holds it.
        loss_of: What `watch.step` was given, for a bundle from a loop. It must use `module`.
        rebuild_batch: Turns the stored batch into your own type. Custom mappings and objects
            arrive as dicts whose items are also attributes.

    Returns:
        The finding again, or a `resolved` note if the step is finite now.

    Raises:
        ValueError: The file is damaged, is no bundle, or belongs to a different model.
        TypeError: `module` has no `training_step`, and `loss_of` is missing.
    """
    content = read_bundle(bundle)
    original = from_record(content["finding"])
    if is_transformers_trainer(module):
        module, loss_of = cast(Any, module).model, partial(mean_loss, module)
    _, *others = decode(content["arguments"])
    if loss_of is not None:
        parts = _checked_parts(content, module)
        autocast, device = content["loop"]["autocast"], parts.device
        step: Step = LoopStep(
            parts.module, others=tuple(others), function=loss_of, parts=parts, autocast=autocast
        )
    elif "loop" in content or not isinstance(module, lightning_classes("LightningModule")):
        raise TypeError(_NEEDS_FUNCTION)
    else:
        hooks: Any = "before_update" if content["reaches_update"] else "after_backward"
        step = TrainerStep(cast(LightningModule, module), others=tuple(others), hooks=hooks)
        device = step.module.device
    with loaded(content, step.module, device), torch.enable_grad():
        if isinstance(step, TrainerStep):
            _attach_trainer(step.module, content, original)
        return diagnose_again(content, original, step, device, rebuild_batch)


def _checked_parts(content: dict[str, Any], module: Models) -> Parts:
    parts = Parts.of_model(module)
    if "loop" not in content:
        raise ValueError("This bundle is a Trainer's: pass its LightningModule, and no `loss_of`.")
    if (precision := content["precision"]) != precision_of(parts):
        raise ValueError(
            f"The step ran in {precision} precision, and this model has {precision_of(parts)}. "
            f'Set it up with `Fabric(precision="{precision}")`.'
        )
    parts.look_around()
    return parts


def _attach_trainer(module: LightningModule, content: dict[str, Any], original: Finding) -> None:
    precision = content["precision"]
    packages = map(import_module, NAMESPACES)
    package = next(p for p in packages if isinstance(module, p.LightningModule))
    options: dict[str, Any] = {"precision": precision}
    if precision.endswith("-mixed"):  # on a CPU, Lightning would turn 16-mixed into bf16-mixed
        scaler = torch.GradScaler(enabled=False) if precision == "16-mixed" else None
        options = {"plugins": package.plugins.MixedPrecision(precision, module.device.type, scaler)}
    with _quiet():
        trainer = package.Trainer(
            accelerator="cpu",  # it moves nothing: the module stays where it is
            devices=1,
            logger=package.loggers.logger.DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
            **content["trainer"],
        )
    trainer.strategy.connect(module)
    module.trainer = trainer
    set_progress(trainer, original.epoch or 0, original.global_step or 0)
    # Most steps never ask for them, and configuring them may need the data.
    with suppress(Exception) if module.automatic_optimization else nullcontext():
        trainer.strategy.setup_optimizers(trainer)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back a new Trainer's announcements, which would describe a run that never starts."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))
    try:
        yield
    finally:
        logging.disable(disabled)
