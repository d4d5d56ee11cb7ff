import inspect
from graphlib import TopologicalSorter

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
    others = {"preset", "ignore", "clipping", "exact_accumulation", "notify"}
    assert set(inspect.signature(Guard).parameters) == {*CHECKS, *others}


def test_no_module_imports_itself_through_others():
    graph = pytest.importorskip("grimp").build_graph("lightning_guard", cache_dir=None)
    modules = graph.modules - {"lightning_guard"}  # it imports the public names when they are used
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    TopologicalSorter(imports).prepare()
