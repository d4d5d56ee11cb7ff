"""The Guard of a Trainer whose code passes none."""

from collections.abc import Callable
from traceback import walk_stack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_guard.engine.check import Check
from lightning_guard.findings import terminal
from lightning_guard.hosts.trainer.accumulation import ExactAccumulation
from lightning_guard.hosts.trainer.guard import Guard
from lightning_guard.hosts.trainer.namespaces import lightning_classes


class StandInGuard(Guard):
    """Added from outside the program. It makes way for a Guard or a check that the code passes."""

    makes_way = True
    _users_list: list[Any]

    @property
    def state_key(self) -> str:
        return Guard.__name__  # a run may be resumed with either

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning has appended us to the caller's own list, which libraries save with the model.
        if self in (users_list := vars(self).pop("_users_list", [])):
            users_list.remove(self)
        others = [each for each in vars(trainer)["callbacks"] if each is not self]
        if _makes_way(others):  # `configure_callbacks` has been called since
            vars(trainer)["callbacks"] = others
            return
        if any(isinstance(each, ExactAccumulation) for each in others):
            self.exact_accumulation = False
        super().setup(trainer, pl_module, stage)


def add_to_new_trainer(make: Callable[[], StandInGuard]) -> list[StandInGuard]:
    """Return what a `callbacks_factory` gives the Trainer that is being made."""
    given = _callbacks_of_new_trainer()
    if _makes_way(given):
        return []
    guard = make()
    guard._users_list = given
    return [guard]


def _makes_way(callbacks: list[Any]) -> bool:
    ours = [each for each in callbacks if isinstance(each, (Guard, Check))]
    if own := [type(each).__name__ for each in ours if not isinstance(each, StandInGuard)]:
        rank_zero_only(terminal.say)(
            f"This Trainer keeps its own {own[0]}, and gets nothing from LIGHTNING_GUARD or "
            "`lightning-guard run`."
        )
    return bool(ours)


def _callbacks_of_new_trainer() -> list[Any]:
    """Look up the stack, since Lightning tells a factory nothing. Failing that, `setup` decides."""
    owners = (frame.f_locals.get("self") for frame, _ in walk_stack(None))
    trainer = next(
        (each for each in owners if isinstance(each, lightning_classes("Trainer"))), None
    )
    return getattr(trainer, "callbacks", [])
