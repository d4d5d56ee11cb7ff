"""After a resume, state is missing, or the learning rate or the loss has jumped."""

from collections.abc import Iterator
from statistics import median

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.parameter_set import in_backticks
from lightning_guard.engine.rule import rule
from lightning_guard.observe.resume import Resume

_RATE_FACTOR, _SHARE_OF_BASE = 1.5, 0.05
_FEWEST_SAVED, _FEWEST_AFTER = 8, 3


@rule(on=Resume)
def bad_resume(seen: Resume) -> Iterator[Diagnosis]:
    jumps = [
        (saved, now)
        for saved, now, base in seen.rates
        if max(saved, now) > _RATE_FACTOR * min(saved, now)
        and abs(now - saved) > _SHARE_OF_BASE * base
    ]
    if seen.emptied:
        yield Diagnosis(
            "bad_resume",
            f"The state of {in_backticks(seen.emptied)} was not restored from the checkpoint, so "
            "it begins again as if nothing had been trained.",
            "Put its `state_dict()` into the checkpoint, from the callback's `state_dict` or the "
            "module's `on_save_checkpoint`, and load it again. Do not make it anew after that.",
            reason="missing_state",
            evidence={"missing": seen.emptied},
        )
    if jumps:
        saved, now = jumps[0]
        yield Diagnosis(
            "bad_resume",
            f"The learning rate jumps from {saved:.3g} to {now:.3g} at the resume. The schedule "
            "now gives another rate for the same step, as it does when its length has changed.",
            "Resume with the schedule's first length, or warm up to the new rate.",
            reason="rate_jump",
            evidence={"saved_learning_rate": saved, "learning_rate": now},
        )
    if not (seen.emptied or jumps) and _has_jumped(seen.saved_losses, seen.losses):
        before, after = median(seen.saved_losses), median(seen.losses)
        yield Diagnosis(
            "bad_resume",
            f"The loss jumps from {before:.3g} to {after:.3g} at the resume. Unless the data or "
            "the objective has changed, some state was not in the checkpoint.",
            "Keep statistics and counters in buffers, with `register_buffer`, or save them in "
            "`on_save_checkpoint`. Check that vocabularies and label numbers are made the same "
            "way each time.",
            reason="loss_jump",
            evidence={"saved_loss": before, "loss": after},
        )


def _has_jumped(saved: list[float], losses: list[float]) -> bool:
    if len(saved) < _FEWEST_SAVED or len(losses) < _FEWEST_AFTER:
        return False
    highest = max(saved)
    return min(losses) > highest + max(highest - min(saved), abs(highest) / 2)
