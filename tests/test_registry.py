import inspect

import pytest

import lightning_guard
from lightning_guard import Guard
from lightning_guard.registry import CHECKS


@pytest.mark.parametrize("name", CHECKS)
def test_a_registered_check_is_public_and_part_of_the_guard(name):
    part = getattr(Guard(), name)
    assert type(part) is getattr(lightning_guard, CHECKS[name].callback)
    assert part.check == name
    assert getattr(Guard(**{name: False}), name) is None


def test_the_guard_has_no_check_that_is_not_registered():
    others = {"clipping", "exact_accumulation", "notify"}
    assert set(inspect.signature(Guard).parameters) == {*CHECKS, *others}
