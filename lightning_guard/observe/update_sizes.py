"""Log the size of the sampled updates, for the loggers and the tab."""

import numpy as np

from lightning_guard.board.heat_map_tiles import UPDATES
from lightning_guard.board.heat_map_writer import layer_of
from lightning_guard.engine.host import Host
from lightning_guard.engine.schedule import ROUTINE_EVERY
from lightning_guard.observe.layer_map import layer_map
from lightning_guard.observe.update_sample import UpdateSample


class UpdateSizes:
    """The size of an update over that of the weights, by layer and for the median layer."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._map = layer_map(host, UPDATES, ROUTINE_EVERY)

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
            # A sample is read one update after it was taken.
            self._map.add(max(host.logger_step - 1, 0), list(rows), relative.tolist())
        if np.isfinite(median := np.median(relative)):
            host.log({"guard/update/relative_size_median": float(median)})

    def flush(self) -> None:
        if self._map is not None:
            self._map.write()
