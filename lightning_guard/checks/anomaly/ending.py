"""Say in one sentence how a run has come out of its skips, rollbacks and divergence."""

from statistics import median

from lightning_guard.checks.anomaly.detect.batch_state import TrainingState
from lightning_guard.findings.render import counted

_LATEST = 9


def ending(state: TrainingState, has_ended: bool) -> str:
    """Return the empty string if none of them has occurred."""
    counts, histories, parts = state.reporter.counts.own, list(state.histories.values()), []
    if rollbacks := len(counts.rollbacks):
        parts.append(f"rolled back {'once' if rollbacks == 1 else counted(rollbacks, 'time')}")
    if skipped := counts.skipped_batches:
        parts.append(f"skipped {skipped:,} batch{'es' * (skipped > 1)}")
    rising = [each for each in histories if each.diverged and each.curve.streak]
    if rising and (diverged := rising[0].diverged):
        outcome = "did not recover" if has_ended else "has not recovered"
        parts.append(f"diverged at global step {diverged.start_of_rise.step:,} and {outcome}")
    if not parts:
        return ""
    sentence = ", ".join(parts).capitalize()
    shown = rising[:1] or histories  # no one figure speaks for a GAN's losses
    if len(shown) == 1 and (points := shown[0].curve.points):
        loss = median(point.loss for point in points[-1 if rising else -_LATEST :])
        verb = "loss ended at" if has_ended else "loss was last at"
        sentence += f"; the {'last finite loss was' if state.streak else verb} {loss:.3g}"
    return f"{sentence}."
