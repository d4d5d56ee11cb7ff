import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.checks.memory.isolation import in_fork


@pytest.fixture(scope="session")
def clean_interpreter():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as interpreter:
        yield interpreter


@pytest.fixture
def isolate(clean_interpreter, tmp_path):
    """Call a function in a fork of an unused interpreter, whose heap no other test has shaped."""

    def call(function, *args, **kwargs):
        return clean_interpreter.submit(in_fork, tmp_path, function, args, kwargs).result()

    return call
