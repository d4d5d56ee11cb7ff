"""Time and memory of clipping the sparse gradient of a 2,000,000 x 300 table by value.

    python benchmarks/clipping.py [--threads N]

Methods take turns on fresh copies of one gradient, and the medians are compared. Needs 6 GB.
"""

import argparse
import statistics
import time
import tracemalloc
from collections import defaultdict

import numpy as np
import torch
from torch.profiler import profile

from lightning_guard import clip_grad_value_

ROWS, WIDTH, LIMIT = 2_000_000, 300, 1.0


def id_samples(lookups):
    generator = np.random.default_rng(0)
    weights = np.arange(1, ROWS + 1) ** -1.1
    samples = {
        "uniform": generator.integers(0, ROWS, lookups),
        "Zipf": generator.choice(ROWS, lookups, p=weights / weights.sum()),
        "Zipf mod": generator.zipf(1.1, lookups) % ROWS,  # the endless tail, wrapped: fewer repeats
    }
    return {name: torch.from_numpy(ids) for name, ids in samples.items()}


def ours(table):
    clip_grad_value_(table, LIMIT)


def coalesce_then_clamp(table):
    table.grad = table.grad.coalesce()
    table.grad.values().clamp_(-LIMIT, LIMIT)


def one_pass(table):
    """Wrong where an index repeats, but nothing can be faster."""
    table.grad._values().clamp_(-LIMIT, LIMIT)


def densify(table):
    table.grad = table.grad.to_dense().clamp_(-LIMIT, LIMIT)


def give_gradient(table, ids, values):
    table.grad = None
    table.grad = torch.sparse_coo_tensor(
        ids[None], values.clone(), table.shape, check_invariants=False
    )


def median_milliseconds(methods, rounds, prepare):
    """Time each of `methods` in turn. With one thread, use CPU time, which other jobs spare."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times = defaultdict(list)
    for _ in range(rounds):
        for name, method in methods.items():
            argument = prepare()
            start = clock()
            method(argument)
            times[name].append(clock() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def peak_bytes(method, table):
    """Add the peaks of torch's and NumPy's allocations, which is an upper bound."""
    original = table.grad.detach()  # kept, so that freeing it cannot offset an allocation
    tracemalloc.start()
    with profile(profile_memory=True) as recording:
        method(table)
        numpy_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del original
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return numpy_peak + np.cumsum([0, *sizes]).max()


def report(table, name, ids):
    values = torch.randn(len(ids), WIDTH)

    def prepare():
        give_gradient(table, ids, values)
        return table

    methods = {"ours": ours, "coalesce": coalesce_then_clamp, "pass": one_pass}
    ms = median_milliseconds(methods, 21 if len(ids) > 10_000 else 101, prepare)
    ms |= median_milliseconds({"dense": densify}, 1, prepare)
    in_place = peak_bytes(ours, prepare()) / values.nbytes
    held = prepare().grad._values()  # a buffer that someone else holds must be copied
    copying = peak_bytes(ours, table) / held.nbytes
    print(
        f"{len(ids):7,} {name:8} {ms['ours']:7.2f} {ms['coalesce']:9.2f} "
        f"{ms['coalesce'] / ms['ours']:6.1f}x {ms['pass']:9.2f} {ms['dense']:8.0f} "
        f"{in_place:8.2f}x {copying:8.2f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    table = torch.empty(ROWS, WIDTH, requires_grad=True)
    with profile():  # its first use imports a lot, which would count as our memory
        pass
    print("Milliseconds; peak extra memory as a multiple of the stored values")
    print("lookups ids         ours  coalesce   ratio  one pass  densify    memory  if shared")
    for lookups in (4_096, 65_536):
        for name, ids in id_samples(lookups).items():
            report(table, name, ids)


if __name__ == "__main__":
    main()
