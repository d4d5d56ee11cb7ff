"""A rule is a function from one observation to the diagnoses that follow from it."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Generic, TypeVar

from lightning_guard.engine.diagnosis import Diagnosis

T = TypeVar("T")


@dataclass(frozen=True)
class Rule(Generic[T]):
    """The runner calls it with every observation of the type `on` that its check makes."""

    on: type[T]
    function: Callable[[T], Iterable[Diagnosis]]

    def __call__(self, observation: T) -> list[Diagnosis]:
        return list(self.function(observation))


def rule(*, on: type[T]) -> Callable[[Callable[[T], Iterable[Diagnosis]]], Rule[T]]:
    """Mark a function in a check's `rules` folder as a rule."""
    return lambda function: Rule(on, function)


@cache
def rules_in(package: str) -> list[Rule[object]]:
    """Return the rules of all files in a folder, so that a new file needs no registration."""
    files = pkgutil.iter_modules(import_module(package).__path__, f"{package}.")
    members = (member for file in files for member in vars(import_module(file.name)).values())
    return [member for member in members if isinstance(member, Rule)]
