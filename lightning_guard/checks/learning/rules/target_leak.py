"""A prediction depends on the later token that it is meant to predict."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.observe.losses.tokens import TokenFlows


@rule(on=TokenFlows)
def target_leak(seen: TokenFlows) -> Iterator[Diagnosis]:
    for flow in seen.flows:
        pair = flow.alignment
        if pair.shift and flow.target:
            lookup = pair.lookup.site
            yield Diagnosis(
                "target_leak",
                "The model can read the token that it is meant to predict. Its loss will look "
                "wonderful, and what it generates will be nonsense.",
                "Keep each position from seeing later ones: pass a causal mask to attention, pad "
                "convolutions on the left only, and use no bidirectional RNN. An autoencoder is "
                "meant to see them, and can ignore this cause.",
                reason="sees_target",
                site=pair.call.site,
                facts={
                    "Test": (
                        "Changing the target and the tokens after it moved a prediction's logits "
                        f"by {flow.target:.2g}. In a causal model they do not move. Changing the "
                        f"earlier tokens moved them by {flow.past:.2g}."
                    ),
                    "Tokens": f"They enter at {lookup.file}:{lookup.line}.",
                },
                evidence={"shift": pair.shift, "effect": flow.target},
            )
