"""The replay bundle: everything that a new process needs to run one bad step again."""

import io
import os
import pickle
import platform
import zipfile
from contextlib import suppress
from random import SystemRandom
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor, nn

from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.limits import free_memory
from lightning_guard.compat.patching import do_nothing
from lightning_guard.compat.tensors import copy_on, stored_values
from lightning_guard.engine.batches.serialize import encode
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ops.code_owner import is_within
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.parts import ATOMS, SMALL_BYTES, save
from lightning_guard.engine.state.saved_native import Generator
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.state.walk import REGISTRIES, is_data
from lightning_guard.findings import store
from lightning_guard.findings.finding import Finding

FORMAT = "lightning_guard replay bundle"
FORMAT_VERSION = 1
_KEYS = {
    *("version", "finding", "arguments", "random", "device", "precision", "loss_factor"),
    *("parameters", "buffers", "frozen", "evaluating", "attributes", "generators"),
    *("watched_buffers", "weights_after_updates", "trainer", "reaches_update"),
}
_DEEPEST_GENERATOR = 6


def pack_bundle(
    record: StepRecord,
    options: RerunOptions,
    finding: Finding,
    max_bytes: float,
    initial_attributes: dict[str, Any],
) -> dict[str, Any]:
    """Collect the state from before the step.

    Raises:
        CannotRerun: There can be no bundle of this step.
    """
    module, setting = record.step.module, record.step.setting()
    if record.step.is_sharded:
        raise CannotRerun("the weights are sharded")
    later_weights = [t for weights in options.weights[1:] for t in weights.values()]
    tensors = [*module.parameters(), *module.buffers(), *tensor_leaves(record.batch).values()]
    size = sum(stored_values(tensor).nbytes for tensor in tensors + later_weights)
    if size > max_bytes:
        raise CannotRerun(f"it would take {size / 1e6:,.1f} MB, more than `max_bundle_mb`")
    if record.device.type != "cpu" and size > free_memory() / 2:
        raise CannotRerun(f"its {size / 1e6:,.1f} MB would take over half of the free memory")
    after = plain_attributes(module)
    with Rerun(record, options, Ranks(), do_nothing).opened() as rerun, rerun.at_start():
        # Only what the run has changed, or the bundle would undo a fix such as a new eps.
        before = plain_attributes(module).items()
        state = {
            "parameters": _on_cpu(dict(module.named_parameters()), record.snapshot),
            "buffers": _on_cpu(dict(module.named_buffers()), record.snapshot),
            "frozen": [plain_name(n) for n, p in module.named_parameters() if not p.requires_grad],
            "evaluating": [plain_name(n) for n, m in module.named_modules() if not m.training],
            "attributes": {
                name: encode(value)
                for name, value in before
                if isinstance(value, Tensor)
                or not value == after.get(name) == initial_attributes.get(name)
            },
            "generators": [encode(Generator(g).state) for g in own_generators(module)],
        }
    random = record.snapshot.random
    assert random is not None
    # A record leaves out Python's and NumPy's streams if the step does not draw from them.
    streams = RandomState.capture(record.device) if random.python is None else random
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        **state,
        **setting,
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "finding": store.to_record(finding),
        "arguments": encode((record.batch, *record.step.others)),
        "random": encode((streams.python, streams.numpy, random.host, random.on_device)),
        "device": record.device.type,
        "reaches_update": record.step.hooks == "before_update",
        "loss_factor": options.loss_factor,
        "watched_buffers": [plain_name(name) for name in options.results],
        "weights_after_updates": [_on_cpu(each, record.snapshot) for each in options.weights[1:]],
        "versions": versions | setting["versions"],
    }


def write_bundle(content: dict[str, Any], log_dir: str, name: str) -> str:
    """Save a bundle whole or not at all, and return its absolute path or URL."""
    fs, path = store.prepare(log_dir, name)
    partial = f"{path}.partial"
    try:
        with fs.open(partial, "wb") as file:
            torch.save(content, file)
        fs.mv(partial, path)
    except BaseException:
        with suppress(OSError):
            fs.rm(partial)
        raise
    return os.path.abspath(path) if isinstance(fs, LocalFileSystem) else fs.unstrip_protocol(path)


def read_bundle(location: store.Location) -> dict[str, Any]:
    """Open a bundle without running any code from it."""
    fs, path = url_to_fs(os.fspath(location))
    if not fs.isfile(path):
        raise FileNotFoundError(f"There is no replay bundle at {location}.")
    data = io.BytesIO(fs.cat_file(path))
    try:
        # torch does not verify the checksums that it writes.
        if damaged := zipfile.ZipFile(data).testzip():
            raise zipfile.BadZipFile(f"bad checksum in {damaged}")
        data.seek(0)
        content = torch.load(data, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        message = f"{location} is not a replay bundle: it holds objects that could run code."
        raise ValueError(message) from error
    except Exception as error:
        raise ValueError(f"{location} is damaged or is not a replay bundle: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{location} is not a replay bundle.")
    if content.get("version", 0) > FORMAT_VERSION:
        raise store.NewerFormatError(str(location), content["version"], FORMAT_VERSION)
    if missing := _KEYS - content.keys():
        raise ValueError(f"{location} is damaged: it lacks {', '.join(sorted(missing))}.")
    return content


def plain_name(name: str) -> str:
    """Drop the level that `torch.compile` adds, so that compiled and eager models match."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def own_generators(module: nn.Module) -> list[Any]:
    """Return the generators in the model's attributes. Their order is part of the format."""
    seen: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> None:
        if id(value) in seen or depth > _DEEPEST_GENERATOR:
            return
        seen[id(value)] = value
        is_module = isinstance(value, nn.Module)
        is_leaf = isinstance(value, Generator.KINDS) or (callable(value) and not is_module)
        if is_own(type(value)) and not is_leaf:
            for part in save(value, whole=False):
                for key, member in part.members():
                    if type(member) not in ATOMS and not (is_module and key in REGISTRIES):
                        visit(member, depth + 1)
        for child in value.children() if is_module else ():
            visit(child, depth)

    def is_own(kind: type) -> bool:
        if issubclass(kind, nn.Module):
            return not is_within(kind.__module__, ("torch",))
        return is_data(kind) and not issubclass(kind, Tensor)

    visit(module, 0)
    found = (value for value in seen.values() if isinstance(value, Generator.KINDS))
    return [each for each in found if not isinstance(each, SystemRandom)]


def _on_cpu(tensors: dict[str, Any], start: Snapshot) -> dict[str, Tensor]:
    """Copy no more than needed: a second set of weights may not fit."""
    rewound = set(map(id, start.tensors))

    def on_cpu(tensor: Tensor) -> Tensor:
        is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        is_whole = is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()
        stays_as_it_is = is_whole and tensor.nbytes > SMALL_BYTES and id(tensor) not in rewound
        return tensor.detach().cpu() if stays_as_it_is else copy_on(tensor, "cpu")

    return {plain_name(name): on_cpu(tensor) for name, tensor in tensors.items()}


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        plain_name(f"{prefix}.{name}".lstrip(".")): value
        for prefix, child in module.named_modules()
        for name, value in vars(child).items()
        if not name.startswith("_")
        and (type(value) in (bool, int, float) or (type(value) is Tensor and value.is_leaf))
    }
