"""Python runs this at its start, where `lightning-guard run` has put this folder on PYTHONPATH.

transformers has no entry point for callbacks, so we wait for its Trainer to be imported.
"""

import importlib.util
import os
import sys
from typing import Any


class _TrainerFinder:
    """Finds no module itself, but adds a step to the import of one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "transformers.trainer":
            return None
        specs = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        # A child process may be another Python, which lacks our package.
        if spec is not None and importlib.util.find_spec("lightning_guard") is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                from lightning_guard.cli.entry_points import for_transformers

                execute(module)
                for_transformers(module.Trainer)

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _TrainerFinder())

# The environment may have a `sitecustomize` of its own, which this one hides.
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
_this = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize") is None:
    sys.modules["sitecustomize"] = _this
else:
    importlib.import_module("sitecustomize")
