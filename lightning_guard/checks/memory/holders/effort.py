"""In which order a census searches, and how far it may go."""

from enum import IntEnum
from typing import NamedTuple


class Tier(IntEnum):
    """The order of the search. Each tier has its own effort, so that none starves another."""

    DATA = 0
    USER_CODE = 1
    TRAINER = 2
    CALLERS = 3
    LIBRARY_CODE = 4


class Effort(NamedTuple):
    """How far a census may go.

    Attributes:
        objects: How many each tier may touch.
        neighbour_cost: What an object counts for if it lies on a page that was touched before.
        sample: How many items stand for a large container.
        nodes: How many nodes of autograd graphs are followed.
    """

    objects: tuple[int, int, int, int, int]
    neighbour_cost: float
    sample: int
    nodes: int


IN_MAIN = Effort((60_000, 10_000, 10_000, 5_000, 10_000), 1.0, 128, 20_000)
IN_WORKER = Effort((800, 300, 0, 0, 200), 0.1, 32, 500)
"""A forked worker copies each page that a census touches."""
THOROUGH_IN_MAIN = IN_MAIN._replace(objects=(120_000, 30_000, 30_000, 15_000, 10_000))
THOROUGH_IN_WORKER = IN_WORKER._replace(objects=(3000, 1000, 0, 0, 500))
