"""The hooks of our callbacks, each of which Lightning calls only while it has work to do."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer

from lightning_guard.compat.patching import Method
from lightning_guard.hosts.misplaced import Misplaced
from lightning_guard.hosts.trainer.events import STEP_HOOKS, TrainerEvents
from lightning_guard.hosts.trainer.namespaces import Callback

_HOOKS = [
    name
    for name in dir(Callback)
    if name.startswith("on_") and name not in (*vars(Misplaced), "on_exception")
]
_LENT = ("log", "log_dict")
"""Lightning gives every callback these methods of the module, and with them the whole model."""


class EventCallback(Callback):
    """The first of our callbacks in a Trainer sends the events for all of them."""

    _listeners: dict[str, list[Method]]

    @contextmanager
    def _connected(self, trainer: Trainer, parts: Sequence[Any] = ()) -> Iterator[TrainerEvents]:
        """Join the Trainer's events. A subclass of one of the `parts` gets the hooks it defines."""
        with TrainerEvents.joined(trainer, self) as events:
            self._own_hooks = {h for h in _HOOKS if any(_defines(part, h) for part in parts)}
            for hook in _HOOKS:
                own = [getattr(part, hook) for part in parts if _defines(part, hook)]
                sends = events.carrier is self and hook in events.hooks
                self._listeners[hook] = [events.hooks[hook], *own] if sends else own
            for hook in STEP_HOOKS:
                self._switch(hook, events.carrier is self)
            try:
                yield events
            finally:
                self._listeners.clear()
                for hook in STEP_HOOKS:
                    self._switch(hook, True)

    def _switch(self, hook: str, is_on: bool) -> None:
        own = vars(self)
        if is_on or hook in self._own_hooks or _defines(self, hook):
            if own.get(hook, True) is None:
                del own[hook]
        else:
            own.setdefault(hook, None)


def own_attributes(callback: Callback, *, but: Iterable[str]) -> dict[str, Any]:
    """Return a callback's attributes without those that belong to a run."""
    excluded = {*_LENT, *STEP_HOOKS, "_listeners", "_own_hooks", *but}
    return {name: value for name, value in vars(callback).items() if name not in excluded}


def _defines(callback: Any, hook: str) -> bool:
    return getattr(type(callback), hook) is not getattr(EventCallback, hook)


def _forwarding(hook: str) -> Method:
    @wraps(getattr(Callback, hook))
    def forward(self: EventCallback, *args: Any, **kwargs: Any) -> None:
        for listener in self._listeners.get(hook, ()):
            listener(*args, **kwargs)

    return forward


for _hook in _HOOKS:
    setattr(EventCallback, _hook, _forwarding(_hook))
