"""Use other libraries without changing what the user has imported and set up."""

import sys
import warnings
from importlib import import_module
from types import ModuleType


def import_undisturbed(name: str) -> ModuleType:
    """Import a module that may load a copy of Lightning.

    Each copy points the `lightning_utilities` logger, which they share, at its own. That would
    defeat the user's `logging.getLogger("lightning.pytorch").setLevel(...)`.
    """
    shared = sys.modules.get("lightning_utilities.core.rank_zero")
    is_set_up = any(name in sys.modules for name in ("lightning.pytorch", "pytorch_lightning"))
    logger, format_warning = getattr(shared, "log", None), warnings.formatwarning
    module = import_module(name)
    if is_set_up and logger is not None:
        vars(shared)["log"], warnings.formatwarning = logger, format_warning
    return module


def is_instance(value: object, module: str, name: str) -> bool:
    """Test for a class without importing it. If nobody has imported it, it has no instances.

    This goes by the value's real type, since Accelerate's loaders claim another `__class__`.
    """
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
