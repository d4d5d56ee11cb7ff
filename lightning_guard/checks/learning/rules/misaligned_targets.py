"""A causal model's targets are not shifted, or are shifted twice."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.losses.tokens import TokenFlows


@rule(on=TokenFlows)
def misaligned_targets(seen: TokenFlows) -> Iterator[Diagnosis]:
    for flow in seen.flows:
        pair = flow.alignment
        if not flow.past or flow.neighbour or pair.shift == 1:
            continue
        targets = int((pair.rows >= 0).sum())
        if pair.shift == 0 and flow.target:
            reason = "not_shifted"
            summary = (
                "Each target is the very token that the model has just read, so it learns to "
                "copy its input."
            )
            fix = "Shift the targets by one: compare `logits[:, :-1]` with `tokens[:, 1:]`."
        elif pair.shift and not flow.target:
            reason = "shifted_twice"
            summary = (
                f"Each target lies {pair.shift} tokens after the last one that the model has "
                "read, so it never learns to predict the next token."
            )
            fix = (
                "Shift the targets exactly once. The models of transformers shift their `labels` "
                "themselves, so give them `labels=input_ids`."
            )
        else:
            continue
        yield Diagnosis(
            "misaligned_targets",
            summary,
            fix,
            reason=reason,
            site=pair.call.site,
            facts={
                "Targets": (
                    f"The {targets:,} targets of this batch are its input tokens, shifted by "
                    f"{pair.shift}, and no prediction depends on a later token."
                )
            },
            evidence={"shift": pair.shift},
        )
