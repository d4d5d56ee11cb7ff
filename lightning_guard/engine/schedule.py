"""When the checks take their samples."""

import math
from itertools import count

SAMPLE_EVERY, ROUTINE_EVERY = 16, 32
EARLY_SAMPLES = (4, 8)  # for runs that end soon
_FIRST_UPDATES = 64
_SHORT_PATIENCE = 6


def is_sampled(update: int, *, is_in_doubt: bool = True) -> bool:
    """Say whether the update with this number, counted from 0, is measured.

    After the first few, every other sample is left out while nothing is in doubt. A fault is then
    first seen within 32 updates, and has lasted for the default patience 48 later. Other ranks hear
    of it after 16 more.

    >>> [update for update in range(150) if is_sampled(update, is_in_doubt=False)]
    [0, 4, 8, 16, 32, 48, 64, 96, 128]
    """
    period = SAMPLE_EVERY if is_in_doubt or update < _FIRST_UPDATES else ROUTINE_EVERY
    return update % period == 0 or update in EARLY_SAMPLES


def updates_until_sample(update: int, *, is_in_doubt: bool) -> int:
    """Return how many updates, from this one on, come before the next that is sampled."""
    return next(n for n in count() if is_sampled(update + n, is_in_doubt=is_in_doubt))


def has_outlasted(patience: int, updates: int) -> bool:
    """Say whether a fault that began with the run would have been reported by now."""
    return updates > math.ceil((patience + 1) / SAMPLE_EVERY) * SAMPLE_EVERY + 2


def patience_at_the_end(patience: int, updates: int) -> int:
    """A run that was too short for its patience is judged by the updates that it has made."""
    return patience if has_outlasted(patience, updates) else _SHORT_PATIENCE


def is_power_of_two(number: int) -> bool:
    """Work that is done the 1st, 2nd, 4th and 8th time costs a long run next to nothing."""
    return number.bit_count() == 1
