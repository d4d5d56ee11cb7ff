"""The hooks of our callbacks, each of which Lightning calls only while it has work to do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from lightning.pytorch import Trainer

from lightning_guard.compat.patching import Method
from lightning_guard.hosts.trainer.base_callback import BaseCallback, Callback
from lightning_guard.hosts.trainer.events import TrainerEvents

_HOOKS = [name for name in dir(Callback) if name.startswith("on_") and name != "on_exception"]
_STEP_HOOKS = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end"),
)
"""The hooks that Lightning calls for each training batch. It skips one that is `None`."""
_LENT = ("log", "log_dict")
"""Lightning gives every callback these methods of the module, and with them the whole model."""


class EventCallback(BaseCallback):
    """The first of our callbacks in a Trainer sends the events for all of them."""

    _senders: Mapping[str, Method | None] = {}
    _subclassed: Sequence[Callback] = ()
    _optional: Sequence[str] = ()

    @contextmanager
    def _connected(self, trainer: Trainer, parts: Sequence[Any] = ()) -> Iterator[TrainerEvents]:
        """Join the Trainer's events. A subclass of one of the `parts` gets the hooks it defines."""
        with TrainerEvents.joined(trainer, self) as events:
            self._senders = events.hooks if events.carrier is self else {}
            self._subclassed = [part for part in parts if _hooks_defined_by(part)]
            needed = set(vars(self)).union(*map(_hooks_defined_by, (self, *parts)))
            self._optional = [hook for hook in _STEP_HOOKS if hook not in needed]
            self._switch_hooks()
            try:
                yield events
            finally:
                for name in ("_senders", "_subclassed", *vars(self).pop("_optional")):
                    vars(self).pop(name, None)

    def _switch_hooks(self) -> None:
        for hook in self._optional:
            if self._senders.get(hook):
                vars(self).pop(hook, None)
            else:
                vars(self)[hook] = None


def own_attributes(callback: Callback, *, but: Iterable[str]) -> dict[str, Any]:
    """Return a callback's attributes without those that belong to a run."""
    excluded = {*_LENT, *_STEP_HOOKS, "_scope", "_senders", "_subclassed", "_optional", *but}
    return {name: value for name, value in vars(callback).items() if name not in excluded}


def _hooks_defined_by(callback: Any) -> list[str]:
    return [h for h in _HOOKS if getattr(type(callback), h) is not getattr(EventCallback, h)]


def _forwarding(hook: str) -> Method:
    @wraps(getattr(Callback, hook))
    def forward(self: EventCallback, *args: Any, **kwargs: Any) -> None:
        if send := self._senders.get(hook):
            send(*args, **kwargs)
        for part in self._subclassed:
            getattr(type(part), hook)(part, *args, **kwargs)

    return forward


for _hook in _HOOKS:
    setattr(EventCallback, _hook, _forwarding(_hook))
