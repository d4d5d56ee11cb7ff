"""Run a saved bad step again, in any process."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_guard.checks.anomaly.explain.blame import diagnose
from lightning_guard.checks.anomaly.explain.observer import Script
from lightning_guard.checks.anomaly.messages import Symptom
from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.tensors import buffer_registry
from lightning_guard.engine.batches.serialize import custom_types, decode
from lightning_guard.engine.batches.tree import rebuild
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun import bundle as bundles
from lightning_guard.engine.rerun.rerun import reenacting
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.saved import Attributes, Generator, Items
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position
from lightning_guard.findings.render import listed
from lightning_guard.findings.store import Location, from_record
from lightning_guard.hosts.trainer.namespaces import NAMESPACES
from lightning_guard.hosts.trainer.private import set_progress


def replay(
    bundle: Location,
    module: LightningModule,
    *,
    rebuild_batch: Callable[[Any], Any] | None = None,
) -> Finding:
    """Run the step that a bundle holds with `module`'s code, on `module`'s device.

    The weights, buffers, random numbers and precision come from the bundle. The module is left as
    it was. Opening a bundle runs no code from it.

    Args:
        bundle: The path or URL in `finding.evidence["bundle"]`.
        module: The same model, perhaps with a fix.
        rebuild_batch: Turns the stored batch into your own type. Custom mappings and objects
            arrive as dicts whose items are also attributes.

    Returns:
        The finding again, or a `resolved` note if the step is finite now.

    Raises:
        ValueError: The file is damaged, is no bundle, or belongs to a different model.
    """
    content = bundles.read(bundle)
    original = from_record(content["finding"])
    _check_same_model(content, module)
    position: Position = {key: getattr(original, key) for key in Position.__annotations__}  # type: ignore[assignment]
    batch, *others = decode(content["arguments"])
    batch = rebuild(batch, lambda x: x.to(module.device) if isinstance(x, Tensor) else x)
    arguments = (rebuild_batch(batch) if rebuild_batch else batch, *others)

    with _loaded(content, module, original), torch.enable_grad():
        record = StepRecord(position, "training_step", arguments, Snapshot([]))
        try:
            with reenacting(module, record, _script(content, module), Ranks()) as reenactment:
                reenactment.sandbox.review_next(None)  # it starts from the present
                size = original.evidence.get("batch_size")
                finding = diagnose(reenactment, Symptom(loss=True), size)
        except CannotRerun as obstacle:
            return _note(original, "not_checked", f"The step cannot be replayed: {obstacle}.")
        except (AttributeError, TypeError) as error:
            if rebuild_batch or not (types := custom_types(content["arguments"])):
                raise
            raise ValueError(
                f"The step failed on a stand-in for {listed(sorted(types))} ({error}). "
                "Pass `rebuild_batch=` to turn the stored fields into that type."
            ) from error

    if finding is None or finding.evidence.get("reproducible") is False:
        return _finite_now(content, module, original)
    if finding.samples == original.samples and "dataset_indices" in original.evidence:
        finding.evidence["dataset_indices"] = original.evidence["dataset_indices"]
    return replace(finding, run_id=original.run_id)


def _finite_now(content: dict[str, Any], module: LightningModule, original: Finding) -> Finding:
    if original.cause == "not_reproducible":
        summary = "The step is finite, but it already was when it was first rerun."
        return _note(original, "not_checked", summary)
    summary = f"The step that gave {original.cause} is finite now."
    if content["device"] == module.device.type:
        return _note(original, "resolved", summary)
    hint = (
        f"It ran on {content['device']}, whose kernels and random numbers differ from "
        f"{module.device.type}'s: make sure that the unfixed model fails here too."
    )
    return replace(_note(original, "resolved", summary), hint=hint)


def _note(original: Finding, cause: str, summary: str) -> Finding:
    position = {key: getattr(original, key) for key in (*Position.__annotations__, "run_id")}
    return Finding(check="anomaly", severity="note", cause=cause, summary=summary, **position)


def _check_same_model(content: dict[str, Any], module: LightningModule) -> None:
    own = {bundles.plain_name(name): p.shape for name, p in module.named_parameters()}
    saved = {name: tensor.shape for name, tensor in content["parameters"].items()}
    problems = [f"it lacks {name}" for name in saved if name not in own]
    problems += [f"the bundle lacks {name}" for name in own if name not in saved]
    problems += [
        f"{name} is {list(own[name])} and not {list(shape)}"
        for name, shape in saved.items()
        if own.get(name, shape) != shape
    ]
    if problems:
        name = type(module).__name__
        raise ValueError(
            f"This {name} is a different model from the bundle's: {listed(problems, 4)}."
        )


def _script(content: dict[str, Any], module: LightningModule) -> Script:
    tensors = (*module.named_parameters(), *module.named_buffers())
    names = {bundles.plain_name(name): name for name, _ in tensors}
    later = [
        {names[name]: tensor.to(module.device) for name, tensor in weights.items()}
        for weights in content["weights_after_updates"]
    ]
    watched = [names[name] for name in content["watched_buffers"] if name in names]
    script = Script(watched, content["loss_factor"], [{}, *later], is_broken=True)
    script.reaches_update = content["reaches_update"]
    return script


@contextmanager
def _loaded(content: dict[str, Any], module: LightningModule, original: Finding) -> Iterator[None]:
    """Give the module the bundle's state and a Trainer of the bundle's precision, for a while."""
    device = module.device
    with ExitStack() as stack:
        stack.callback(RandomState.capture(device).restore)
        for child in module.modules():
            stack.callback(Attributes(child).restore)
            stack.callback(Items(buffer_registry(child)).restore)
        for name, parameter in module.named_parameters():
            name = bundles.plain_name(name)
            for attribute in ("requires_grad", "grad", "data"):
                stack.callback(setattr, parameter, attribute, getattr(parameter, attribute))
            parameter.grad, parameter.data = None, content["parameters"][name].to(device)
            parameter.requires_grad_(name not in content["frozen"])
        for prefix, child in module.named_modules():
            child.training = bundles.plain_name(prefix) not in content["evaluating"]
            registry = buffer_registry(child)
            for key in registry:
                value = content["buffers"].get(bundles.plain_name(f"{prefix}.{key}".lstrip(".")))
                if value is not None:
                    registry[key] = value.to(device)
        owners = {bundles.plain_name(prefix): child for prefix, child in module.named_modules()}
        for name, value in content["attributes"].items():
            prefix, _, key = name.rpartition(".")
            if prefix in owners:
                vars(owners[prefix])[key] = value.to(device) if isinstance(value, Tensor) else value
        _attach_trainer(module, content, original)
        generators = bundles.own_generators(module)
        for generator, state in zip(generators, content["generators"], strict=False):
            if getattr(generator, "device", device).type in ("cpu", content["device"]):
                stack.callback(Generator(generator).restore)
                Generator(generator, decode(state)).restore()
        python, numpy, host, on_device = decode(content["random"])
        on_device = on_device if content["device"] == device.type else None
        RandomState(python, numpy, host, device, on_device).restore()
        yield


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
