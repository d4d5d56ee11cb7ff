"""Which of an optimizer's parameters are clipped together, how, and to what limit."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, cast

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.engine.options import at_least, one_of

Algorithm = Literal["norm", "value"]

LIMIT = "gradient_clip_val"
ALGORITHM = "gradient_clip_algorithm"


class ClippingRule(NamedTuple):
    """How to clip. As in Lightning, a limit of zero means not at all."""

    algorithm: Algorithm
    limit: float


class Portion(NamedTuple):
    """Parameters that are clipped together, and so share one norm."""

    rule: ClippingRule
    parameters: list[Tensor]


def algorithm_named(name: Any, option: str = ALGORITHM) -> Algorithm:
    """Accept what Lightning accepts: its enum, a string in any case, or `None` for the norm."""
    name = "norm" if name is None else getattr(name, "value", name)
    name = name.lower() if isinstance(name, str) else name
    return cast(Algorithm, one_of(option, name, Algorithm))


def group_rules(optimizer: Optimizer, default: ClippingRule) -> dict[int, ClippingRule]:
    """Return the checked rules of the parameter groups that carry one, by group number."""
    return {
        number: _rule_of(group, f"param_groups[{number}]", default)
        for number, group in enumerate(optimizer.param_groups)
        if group.get(LIMIT) is not None or group.get(ALGORITHM) is not None
    }


def portions(
    optimizer: Optimizer,
    parameters: Iterable[Tensor],
    default: ClippingRule,
    rules: Mapping[int, ClippingRule],
) -> list[Portion]:
    """Give each group with a rule a portion of its own, and all other parameters one together."""
    if not rules:
        return [Portion(default, list(parameters))]
    number_of = {p: number for number in rules for p in optimizer.param_groups[number]["params"]}
    members: dict[int, list[Tensor]] = {}
    for parameter in parameters:
        members.setdefault(number_of.get(parameter, -1), []).append(parameter)
    return [Portion(rules.get(number, default), members[number]) for number in members]


def _rule_of(group: Mapping[str, Any], place: str, default: ClippingRule) -> ClippingRule:
    algorithm, limit = default
    if group.get(ALGORITHM) is not None:
        algorithm = algorithm_named(group[ALGORITHM], f"{place}[{ALGORITHM!r}]")
    if group.get(LIMIT) is not None:
        limit = at_least(f"{place}[{LIMIT!r}]", group[LIMIT], 0)
    return ClippingRule(algorithm, limit)
