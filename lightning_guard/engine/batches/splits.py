"""Guess how a batch can be taken apart. Only running the step on the parts confirms a guess."""

from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, default_collate

from lightning_guard.engine.batches.layout import Layout, layouts
from lightning_guard.engine.batches.ragged import has_cross_references, has_owners

Splitter = Callable[[Any, list[int]], Any]

_MOST_GUESSES = 6
_MOST_OTHER_SIZES = 2


class Loader(NamedTuple):
    """What the data loader says about its batches.

    Attributes:
        stacks: The samples are along axis 0.
        last_size: Of an epoch's last batch, if that is shorter.
    """

    size: int | None = None
    stacks: bool = False
    last_size: int = 0

    @classmethod
    def of(cls, loaders: Any) -> "Loader":
        """Read a loader, or the first of a collection."""
        if isinstance(loaders, (dict, list, tuple)) and loaders:
            loaders = next(iter(loaders.values() if isinstance(loaders, dict) else loaders))
        # A subclass that iterates in its own way may never have set its base's attributes.
        if not isinstance(loaders, DataLoader) or type(loaders).__iter__ is not DataLoader.__iter__:
            return cls()
        batches, stacks = loaders.batch_sampler, loaders.collate_fn is default_collate
        size = loaders.batch_size or getattr(batches, "batch_size", None)
        if not isinstance(size, int):
            return cls(None, stacks)
        indices = batches.sampler if type(batches) is BatchSampler and not batches.drop_last else ()
        return cls(size, stacks, len(indices) % size if isinstance(indices, Sized) else 0)


class SplitGuess(NamedTuple):
    """A guess that a batch has `size` samples, from which `select` makes other batches.

    Attributes:
        is_rival: It is as plausible as the first guess, so it may overrule that one's alarm.
    """

    size: int
    select: Splitter
    is_rival: bool = False


UNSPLIT = SplitGuess(1, lambda batch, samples: batch)


def guess_splits(batch: Any, loader: Loader) -> list[SplitGuess]:
    """Return the guesses, the likeliest first."""
    found = layouts(batch, loader.size)
    if not found:
        return []
    best, is_confirmed = found[0], found[0].size == loader.size
    # The likeliest layout of a batch with owners would take points or nodes for samples.
    if has_cross_references(batch, best) or (not is_confirmed and has_owners(batch)):
        return []
    guesses = [SplitGuess(best.size, best.select)]
    if best.is_ambiguous(batch):
        crosswise = Layout(best.size, 1 - best.axis)
        guesses.append(SplitGuess(best.size, crosswise.select, is_rival=not loader.stacks))
    if not is_confirmed:
        others = [each for each in found if each.size not in (1, best.size)]
        others = [each for each in others if not has_cross_references(batch, each)]
        for other in others[:_MOST_OTHER_SIZES]:
            is_rival = other.count_batched(batch) >= best.count_batched(batch)
            guesses.append(SplitGuess(other.size, other.select, is_rival))
    guesses += [SplitGuess(best.size, other.select) for other in best.with_one_shared(batch)]
    return guesses[:_MOST_GUESSES]


def guess_size(batch: Any, loader: Loader, stated: int) -> int:
    """Return the size of a batch that the user's function splits, or 0 if nothing tells."""
    has_length = isinstance(batch, Sized) and not isinstance(batch, (Mapping, list, tuple))
    guessed = next((layout.size for layout in layouts(batch)), 0)
    return loader.size or (len(batch) if has_length else stated or guessed)
