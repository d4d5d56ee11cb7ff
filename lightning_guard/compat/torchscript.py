"""The state of TorchScript modules."""

from typing import Any

import torch

from lightning_guard.compat.private import private

SCRIPT_CORES = (torch.ScriptModule,) if hasattr(torch, "ScriptModule") else ()
"""The C++ side of a TorchScript module, which torch is removing."""


def is_scripted(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


@private
def plain_script_attributes(module: Any) -> dict[str, Any]:
    """Return the numbers and strings that the C++ side of a TorchScript module holds."""
    described: Any = torch._C.ConcreteModuleType.from_jit_type(module._type())
    values = {name: module.getattr(name) for name in described.get_attributes()}
    return {name: value for name, value in values.items() if isinstance(value, (int, float, str))}


def set_script_attributes(module: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        module.setattr(name, value)
