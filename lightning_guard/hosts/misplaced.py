"""Say what to do instead, where a callback of ours is given to something that is no Trainer."""

from typing import Any

from lightning_guard.findings.errors import GuardWarning, warn

_IN_FABRIC = (
    "{name} checks nothing as a callback of Fabric, which does not show it the steps. Take it out "
    "of `callbacks`, put the loop in `with Guard().watch(model, optimizer, fabric=fabric) as "
    "watch:`, and compute the loss with `loss = watch.step(loss_of, batch)`."
)
_IN_TRANSFORMERS = (
    "{name} is a callback for Lightning's Trainer, and not for transformers'. Take it out of "
    "`callbacks`, and train in its block: `with Guard().watch(trainer): trainer.train()`."
)


class Misplaced:
    """The first hooks that Fabric and transformers call. Lightning's Trainer has none of them."""

    def on_after_setup(self, *args: Any, **kwargs: Any) -> None:
        warn(_IN_FABRIC.format(name=type(self).__name__), GuardWarning)

    def on_after_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """`Fabric.setup_module` calls no hook. Python shows a repeated warning once."""
        Misplaced.on_after_setup(self)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(_IN_TRANSFORMERS.format(name=type(self).__name__))

    on_train_begin = on_init_end  # after `add_callback`
