"""Leave a run as if one batch had never come."""

from collections.abc import Iterable

from torch.optim import Optimizer

from lightning_guard.compat.tensors import local_part
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.threads import OtherThreads
from lightning_guard.engine.state.undo_writes import overwrite


def undo_batch(record: StepRecord) -> None:
    """Take back the batch's updates and what its step wrote. Its random draws stay drawn."""
    for update in filter(None, reversed(record.updates)):
        weights = update.weights
        overwrite([local_part(p) for p in weights], [local_part(w) for w in weights.values()])
        for parameter, state in (update.state or {}).items():
            if state is None:
                update.optimizer.state.pop(parameter, None)
            else:
                update.optimizer.state[parameter] = state
    record.snapshot.restore(OtherThreads(), random_streams=False)


def clear_gradients(optimizers: Iterable[Optimizer]) -> None:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        for parameter in group["params"]:
            parameter.grad = None
