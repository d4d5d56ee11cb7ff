"""A heat map that has a row for every layer of the model, also for those that are not trained."""

from lightning_guard.board.heat_map_writer import LayerHistory, layer_of
from lightning_guard.engine.host import Host
from lightning_guard.observe.parameters import ParameterIndex, ids_held_by


def layer_map(host: Host, name: str, least_width: int = 1) -> LayerHistory | None:
    """Return `None` if no TensorBoard would show it."""

    def layers() -> dict[str, str | None]:
        optimized, registered = ids_held_by(host.optimizers), dict(host.module.named_parameters())
        reasons: dict[str, str | None] = {}
        for path, parameter in ParameterIndex(host).of_module().items():
            layer = layer_of(path)
            if not parameter.requires_grad:
                reasons.setdefault(layer, "frozen")
            elif id(parameter) not in optimized:
                reasons[layer] = "in no optimizer"
            elif path in registered:  # the checks have names of their own for the others
                reasons[layer] = None
        return reasons

    return LayerHistory(host.outputs, name, least_width, layers) if host.outputs.has_board else None
