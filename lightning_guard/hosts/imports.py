"""Import Lightning's second namespace without disturbing the one that the user has set up."""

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
