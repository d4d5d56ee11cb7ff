import gc
import sys
import threading

import pytest

from lightning_guard.compat.frames import current_frames


@pytest.mark.parametrize("is_on", [True, False])
def test_no_collection_can_start_while_the_stacks_are_read(monkeypatch, is_on):
    states, read = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: states.append(gc.isenabled()) or read())
    (gc.enable if is_on else gc.disable)()
    try:
        assert threading.get_ident() in current_frames()
        assert (set(states), gc.isenabled()) == ({False}, is_on)
    finally:
        gc.enable()
