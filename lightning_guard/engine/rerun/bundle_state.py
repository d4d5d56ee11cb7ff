"""Put a module into the state that a replay bundle holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.tensors import buffer_registry
from lightning_guard.engine.batches.serialize import decode
from lightning_guard.engine.rerun.bundle import own_generators, plain_name
from lightning_guard.engine.rerun.rerun import RerunOptions
from lightning_guard.engine.state.saved import Attributes, Items
from lightning_guard.engine.state.saved_native import Generator
from lightning_guard.findings.render import listed


@contextmanager
def loaded(content: dict[str, Any], module: nn.Module, device: torch.device) -> Iterator[None]:
    """Give the module the bundle's state, for a while."""
    _check_same_model(content, module)
    with ExitStack() as stack:
        stack.callback(RandomState.capture(device).restore)
        for name, parameter in module.named_parameters():
            name = plain_name(name)
            for attribute in ("requires_grad", "grad", "data"):
                stack.callback(setattr, parameter, attribute, getattr(parameter, attribute))
            parameter.grad, parameter.data = None, content["parameters"][name].to(device)
            parameter.requires_grad_(name not in content["frozen"])
        for prefix, child in module.named_modules():
            stack.callback(Attributes(child).restore)
            stack.callback(Items(registry := buffer_registry(child)).restore)
            child.training = plain_name(prefix) not in content["evaluating"]
            for key in registry:
                value = content["buffers"].get(plain_name(f"{prefix}.{key}".lstrip(".")))
                if value is not None:
                    registry[key] = value.to(device)
        owners = {plain_name(prefix): child for prefix, child in module.named_modules()}
        for name, value in content["attributes"].items():
            prefix, _, key = name.rpartition(".")
            if prefix in owners:
                vars(owners[prefix])[key] = value.to(device) if isinstance(value, Tensor) else value
        generators = own_generators(module)
        for generator, state in zip(generators, content["generators"], strict=False):
            if getattr(generator, "device", device).type in ("cpu", content["device"]):
                stack.callback(Generator(generator).restore)
                Generator(generator, decode(state)).restore()
        python, numpy, host, on_device = decode(content["random"])
        on_device = on_device if content["device"] == device.type else None
        RandomState(python, numpy, host, device, on_device).restore()
        yield


def rerun_options(content: dict[str, Any], module: nn.Module, device: torch.device) -> RerunOptions:
    tensors = (*module.named_parameters(), *module.named_buffers())
    names = {plain_name(name): name for name, _ in tensors}
    later = [
        {names[name]: tensor.to(device) for name, tensor in weights.items()}
        for weights in content["weights_after_updates"]
    ]
    watched = [names[name] for name in content["watched_buffers"] if name in names]
    return RerunOptions(watched, content["loss_factor"], [{}, *later], is_broken=True)


def _check_same_model(content: dict[str, Any], module: nn.Module) -> None:
    own = {plain_name(name): p.shape for name, p in module.named_parameters()}
    saved = {name: tensor.shape for name, tensor in content["parameters"].items()}
    problems = [f"it lacks {name}" for name in saved if name not in own]
    problems += [f"the bundle lacks {name}" for name in own if name not in saved]
    problems += [
        f"{name} is {list(own[name])} and not {list(shape)}"
        for name, shape in saved.items()
        if own.get(name, shape) != shape
    ]
    if problems:
        name, reasons = type(module).__name__, listed(problems, 4)
        raise ValueError(f"This {name} is a different model from the bundle's: {reasons}.")
