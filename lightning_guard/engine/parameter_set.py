"""Some of a model's parameters, named as a report names them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_guard.findings.render import listed

OUTSIDE_THE_MODEL = "optimizers["
"""Begins the name of a parameter that only an optimizer holds."""
_MOST_MODULES = 4


@dataclass(frozen=True)
class ParameterSet:
    """Parameters that print as the subject of a sentence.

    >>> print(ParameterSet.of(["a.0.weight", "a.1.weight"], {"a.0.weight": 2, "a.1.weight": 1,
    ...     "b.weight": 1}))
    The weights of `a` (75% of the model)

    Attributes:
        shares: For each of the outermost modules that hold no others, its share of all weights.
    """

    names: list[str] = field(default_factory=list)
    shares: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, names: Collection[str], sizes: Mapping[str, int]) -> "ParameterSet":
        """Take the names, and the number of elements of every parameter of the run."""
        total = sum(n for name, n in sizes.items() if not name.startswith(OUTSIDE_THE_MODEL)) or 1
        mixed = {path for name in sizes.keys() - set(names) for path in _prefixes(name)}
        shares: dict[str, float] = defaultdict(float)
        for name in names:
            paths = [name] if name.startswith(OUTSIDE_THE_MODEL) else _prefixes(name)
            shares[next(path for path in paths if path not in mixed)] += sizes.get(name, 0) / total
        return cls(list(names), dict(shares))

    @property
    def share(self) -> float:
        return min(sum(self.shares.values()), 1.0)

    def __str__(self) -> str:
        modules = in_backticks(list(self.shares))
        return f"The weights of {modules} ({_percent(self.share)} of the model)"

    def evidence(self) -> dict[str, Any]:
        return {"parameters": self.names, "share_of_model": self.share}

    def facts(self) -> dict[str, str]:
        largest = sorted(self.shares.items(), key=lambda pair: -pair[1])
        parts = [f"{path} ({_percent(share)})" for path, share in largest]
        return {"Modules": listed(parts)} if len(parts) > 1 else {}


def in_backticks(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names], _MOST_MODULES)


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def _percent(share: float) -> str:
    return "under 0.1%" if share < 0.001 else f"{100 * share:.3g}%"
