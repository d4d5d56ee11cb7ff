"""At which updates the check looks."""

LOOK_EVERY, ROUTINE_EVERY = 16, 32
EARLY_LOOKS = (4, 8)  # for runs that end soon
FIRST_WINDOW = 64


def is_look(update: int, *, is_in_doubt: bool = True) -> bool:
    """After the first window, every other look is left out while nothing is in doubt.

    A fault is then first seen within 32 updates, and has lasted for the default patience 48
    later. Other ranks hear of it after 16 more.

    >>> [update for update in range(150) if is_look(update, is_in_doubt=False)]
    [0, 4, 8, 16, 32, 48, 64, 96, 128]
    """
    period = LOOK_EVERY if is_in_doubt or update < FIRST_WINDOW else ROUTINE_EVERY
    return update % period == 0 or update in EARLY_LOOKS
