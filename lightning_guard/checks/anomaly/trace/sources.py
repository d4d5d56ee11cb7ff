"""What each tensor of a rerun was computed from."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from lightning_guard.compat.tensors import storage_key
from lightning_guard.engine.ops.source_location import Site

COPYING_OPS = frozenset({"clone", "to", "cat", "stack", "index", "index_select", "copy", "gather"})


class Source(NamedTuple):
    """Where a tensor's values came from.

    Attributes:
        site: The op that computed them, unless they are only copies of the tensor named `place`.
        inputs: The members of the batch that they depend on.
    """

    site: Site | None = None
    place: str | None = None
    inputs: frozenset[str] = frozenset()
    uses_state: bool = False


class Sources:
    def __init__(self) -> None:
        self._of_storage: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._of_site: dict[Site, Source] = {}

    def name(self, place: str, tensor: Tensor, *, is_input: bool) -> None:
        source = Source(None, place, frozenset([place] * is_input), not is_input)
        self._of_storage.setdefault(storage_key(tensor), source)

    def of(self, tensor: Tensor) -> Source:
        return self._of_storage.get(storage_key(tensor), Source())

    def feeding(self, site: Site) -> Source:
        """Return what the op at a site read. For a derivative, that is the forward op."""
        return self._of_site.get(site._replace(backward=False, derivative=False), Source())

    def note(self, site: Site, reads: list[Tensor], outputs: Iterable[Tensor]) -> None:
        read = list(map(self.of, reads))
        inputs = frozenset[str]().union(*(each.inputs for each in read))
        source = Source(site, None, inputs, any(each.uses_state for each in read))
        if site.op in COPYING_OPS and read:
            source = source._replace(site=read[0].site, place=read[0].place)
        self._of_site[site] = source
        for output in outputs:
            self._of_storage[storage_key(output)] = source
