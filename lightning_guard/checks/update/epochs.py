"""Tell a run that goes through its data from one that draws on it for ever."""

from lightning_guard.engine.host import Host


def has_finite_epochs(host: Host) -> bool:
    return bool(host.epoch_length("train")) or host.expects_an_end("train")
