"""What to do about each kind of growth."""

from lightning_guard.checks.memory.verdict import MemoryVerdict

_HINTS = {
    "retained_graph": "Store `value.detach()` or `value.item()` instead of the tensor itself, or "
    "compute it under `torch.no_grad()`.",
    "retained_objects": "Empty it once it has been used (`.clear()` at the end of the epoch), keep "
    "a summary instead of the items, or bound it with `deque(maxlen=...)`.",
    "profiler": "Give the profiler a `schedule`, or profile only a few steps. If memory grows "
    "without it too, the next run will say why.",
    "registry": "It keeps each of these until you close or remove it, as with `plt.close(figure)`.",
    "metric": "Call the metric's `reset()` at the end of each epoch, or pass the metric object to "
    "`self.log`, which does.",
    "cache": "Give the cache a `maxsize` that fits in memory (each worker has its own copy), and "
    "keep random or ever-changing values out of its key.",
    "hooks": "Register the hook once, or call `.remove()` on the handle that registering returns.",
    "workers": "Drop each old DataLoader and its iterator when you make a new one, or set "
    "`persistent_workers=False`.",
    "shared": "Keep `tensor.clone()`: a tensor from a worker holds a shared-memory segment and a "
    "file descriptor for as long as it lives.",
    "garbage": "Break the cycle (`weakref`, or `del` the back reference), or call `gc.collect()` "
    "at the end of each epoch.",
    "open_files": "Close each file once it has been read (`with open(...)`), or open it once and "
    "reuse it.",
    "copy_on_write": "Store the samples in one NumPy array, tensor or Arrow table instead of as "
    "Python objects, whose reference counts every read rewrites.",
    "native": "Look for a C or C++ library whose buffers need a `free` or `close`; `memray run "
    "--native` shows the allocating call.",
    "device": "Look for an extension or a C++ graph that keeps device tensors; on CUDA, PyTorch's "
    "memory snapshot shows the allocating call.",
    "fragmentation": "Avoid keeping small allocations made between large ones (store `.item()`, or "
    "preallocate), or run with MALLOC_MMAP_THRESHOLD_=65536, jemalloc or tcmalloc.",
    "near_limit memory": "Lower `num_workers`, `prefetch_factor` or the batch size, fix any growth "
    'reported, or raise the limit; `on_finding="stop"` saves a checkpoint in time.',
    "near_limit shared": "Lower `num_workers` or `prefetch_factor`, clone the batches that you "
    "keep, or enlarge /dev/shm (`docker run --shm-size`).",
    "near_limit files": "Close files after use, clone the batches that you keep from workers, or "
    "raise `ulimit -n`.",
    "near_limit device": "Move what you keep to the CPU or drop it, or lower the batch size.",
    "not_checked": "Pass torch DataLoaders straight to the Trainer or `watch.loader`, or try "
    "`num_workers=0`, so that the holder can be named.",
}


def hint_for(verdict: MemoryVerdict) -> str:
    return _HINTS[_kind(verdict)]


def _kind(verdict: MemoryVerdict) -> str:
    holder = verdict.holder
    if verdict.cause == "near_limit":
        return f"near_limit {verdict.usages[0].resource}"
    if verdict.measure == "workers":
        return "workers"
    if verdict.garbage_bytes:
        return "garbage"
    if verdict.cause == "native" and verdict.process == "device":
        return "device"
    if holder is None or verdict.cause not in ("retained_objects", "open_files"):
        return verdict.cause
    special = {
        "profiler": verdict.blames_profiler,
        "registry": holder.in_module,
        "shared": holder.total["files"] and verdict.per_second.get("shared"),
        "open_files": verdict.cause == "open_files",
        "metric": holder.in_metric,
        "cache": holder.hit_rate is not None or (holder.keyed and "cache" in holder.path.lower()),
        "hooks": holder.path.endswith("_hooks"),
    }
    return next((name for name, applies in special.items() if applies), verdict.cause)
