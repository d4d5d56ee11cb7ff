from contextlib import ExitStack

import pytest

from lightning_guard.compat.patching import wrapped


class Greeter:
    def greet(self):
        return "hello"


@pytest.mark.parametrize(("first_out", "left"), [(0, "hello?"), (1, "hello!")])
def test_wrappers_come_off_in_any_order(first_out, left):
    greeter, stacks = Greeter(), [ExitStack(), ExitStack()]
    stacks[0].enter_context(wrapped(greeter, "greet", lambda greet: greet() + "!"))
    stacks[1].enter_context(wrapped(greeter, "greet", lambda greet: greet() + "?"))
    assert greeter.greet() == "hello!?"
    stacks[first_out].close()
    assert greeter.greet() == left
    stacks[1 - first_out].close()
    assert vars(greeter) == {}
