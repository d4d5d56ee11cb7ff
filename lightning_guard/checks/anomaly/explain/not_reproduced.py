"""Explain a NaN or Inf that a rerun of its step does not show."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.compat.cudnn import rnns_with_dropout
from lightning_guard.compat.devices import seed_streams
from lightning_guard.compat.dispatch import has_compiled_code
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.findings.render import listed

_SEEDS = (1, 2, 3)


def not_reproduced(
    rerun: Rerun[Observation], symptom: Symptom, *, was_edited: bool, hooks: Sequence[str]
) -> Fault:
    """Say what a rerun does differently from the real step.

    Args:
        was_edited: The backward pass had left the gradients finite.
        hooks: The user's hooks that run after backward, and that a rerun leaves out.
    """
    follows = "edit" if was_edited else _in_compiled_code(rerun)
    but, hint = "an exact rerun with the same batch, weights and random numbers was finite", None
    if follows == "draw":
        but = "only with the random numbers that compiled code drew, which a rerun cannot repeat"
        hint = (
            "Look for an op that fails on a rare draw. With torch._inductor.config.fallback_random "
            "= True, compiled code draws as a rerun does, and the line can be named."
        )
    elif follows == "compiler":
        but = "only in compiled code: the same step is finite in eager mode"
        hint = (
            'Narrow it down with torch.compile(backend="aot_eager") and torch.compiler.disable on '
            "parts of the model, then report it to PyTorch."
        )
    elif any(rnn.training for rnn in rnns_with_dropout(rerun.module)):
        but = "a rerun was finite with other dropout masks: cuDNN cannot repeat an RNN's"
        hint = (
            "Set torch.backends.cudnn.enabled = False, or put nn.Dropout between RNNs of one layer "
            "each. A rerun then draws as the step did, and the line can be named."
        )
    elif was_edited:
        but = "only at the update: the backward pass had left it finite"
        hint = "Check what the loop does to gradients between `backward` and `optimizer.step()`."
    elif hooks and symptom.stage == "backward":
        but = "a rerun, which leaves out the callbacks, was finite"
        hint = f"Check what {listed(hooks, 3)} does to gradients."
    elif rerun.not_rewound:
        but, hint = "a rerun was finite", "Look at what the step does with that state."
    return Fault(
        "not_reproducible",
        f"{symptom.subject} was NaN or Inf, but {but}.",
        hint,
        evidence={"reproducible": bool(follows), "compiled_only": follows == "compiler"},
        position=rerun.record.position,
        stage=symptom.stage,
    )


def _in_compiled_code(rerun: Rerun[Observation]) -> str | None:
    """Say what a fault follows that only the compiled step has. That draws other random numbers."""

    def fails(seed: int, compiled: bool) -> bool:
        return bool(rerun.run(mode=_seeded(seed, rerun.record.device), compiled=compiled).sinks)

    with suppress(CannotRerun):
        if has_compiled_code() and not rerun.options.has_decided and rerun.run(compiled=True).sinks:
            is_compiler = all(fails(seed, True) and not fails(seed, False) for seed in _SEEDS)
            return "compiler" if is_compiler else "draw"
    return None


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    seed_streams(seed, device)  # the sandbox puts them back
    yield
