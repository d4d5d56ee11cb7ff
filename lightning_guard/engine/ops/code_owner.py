"""Tell the user's modules from those of libraries, frameworks, Python and this package."""

import inspect
import sys
import sysconfig
from functools import lru_cache
from types import CodeType
from typing import Literal

Owner = Literal["user", "library", "framework", "python", "ours"]
BUILT_IN = ("framework", "python")

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")
_FRAMEWORKS = frozenset({"torch", "torchmetrics", "numpy", *LIGHTNING})
# Their Python objects mirror what they have built on disk and in native code.
_COMPILERS = (
    *("torch._inductor", "torch.utils.cpp_extension", "triton", "numba", "llvmlite"),
    *("cupy", "jax", "jaxlib", "keopscore", "pykeops", "taichi", "warp"),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@lru_cache(maxsize=4096)
def code_owner(module: object) -> Owner:
    """Classify a module by its name.

    >>> [code_owner(name) for name in ("torch.nn", "json", "pytest", "__main__")]
    ['framework', 'python', 'library', 'user']
    """
    package = str(module).partition(".")[0]
    if package == "lightning_guard":
        return "ours"
    if package in _FRAMEWORKS:
        return "framework"
    file = str(vars(sys.modules.get(package, sys)).get("__file__") or "")
    if is_installed(file) and package != "__main__":
        return "library"
    is_shadowed = bool(file) and not file.startswith(_STANDARD_LIBRARY)
    return "python" if package in sys.stdlib_module_names and not is_shadowed else "user"


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_within(module: object, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


@lru_cache(maxsize=4096)
def is_compiler(module: object) -> bool:
    return is_within(module, _COMPILERS)


def is_overridden(instance: object, method: str) -> bool:
    """Say whether a method is the user's or a library's, rather than a framework's or ours."""
    if (function := getattr(instance, method)) is None:  # a hook that is switched off
        return False
    owner = code_owner(getattr(inspect.unwrap(function), "__module__", None))
    return owner not in ("framework", "ours")


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that a function or its inner functions mention."""
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
