"""Log the size of the sampled updates, for the loggers and the tab."""

import numpy as np

from lightning_guard.board.heat_map_tiles import UPDATES
from lightning_guard.board.heat_map_writer import LayerHistory, layer_of
from lightning_guard.engine.host import Host
from lightning_guard.engine.schedule import ROUTINE_EVERY
from lightning_guard.observe.update_sample import UpdateSample


class UpdateSizes:
    """The size of an update over that of the weights, by layer and for the median layer."""

    def __init__(self, host: Host) -> None:
        self._host = host
        has_board = host.outputs.has_board
        self._map = LayerHistory(host.outputs, UPDATES, ROUTINE_EVERY) if has_board else None

    def add(self, sample: UpdateSample) -> None:
        host = self._host
        if not (host.has_loggers and host.rank == 0 and sample.parameters):
            return
        rows: dict[str, int] = {}
        layers = [rows.setdefault(layer_of(name), len(rows)) for name in sample.parameters]
        sizes = np.array([parameter.numel() for parameter in sample.parameters.values()])
        with np.errstate(all="ignore"):
            # Weights that begin at 0 have a size only after the update.
            parts = sample.after - sample.before, np.maximum(abs(sample.before), abs(sample.after))
            change, weight = (np.bincount(layers, sizes * np.square(p).sum(1)) for p in parts)
            relative = np.where(change == 0, 0, np.sqrt(change / weight))
        if self._map is not None:
            self._map.add(host.logger_step, list(rows), relative.tolist())
        if np.isfinite(median := np.median(relative)):
            host.log({"guard/update/relative_size_median": float(median)})

    def flush(self) -> None:
        if self._map is not None:
            self._map.write()
