"""Whole training steps on a 2,000,000 x 300 sparse table, so that no cost hides in the optimizer.

    python benchmarks/clipping_steps.py [--threads N]

A step is forward, backward, clipping by value and the update. Needs 9 GB.
"""

import argparse

import torch
from clipping import LIMIT, ROWS, WIDTH, coalesce_then_clamp, id_samples, median_milliseconds
from torch import nn

from lightning_guard import GuardPrecision, clip_grad_value_


def report(table, optimizer, name, ids):
    weights, plugin = torch.randn(len(ids), WIDTH), GuardPrecision()

    def step_with(clip):
        def step(_):
            (table(ids) * weights).sum().backward()
            clip()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps = {
        "plugin": step_with(lambda: plugin.clip_gradients(optimizer, LIMIT, "value")),
        "function": step_with(lambda: clip_grad_value_(table.weight, LIMIT)),
        "coalesce": step_with(lambda: coalesce_then_clamp(table.weight)),
        "none": step_with(lambda: None),
    }
    steps["none"](None)  # makes the optimizer's state
    times = median_milliseconds(steps, 7 if len(ids) > 10_000 else 31, lambda: None)
    figures = " ".join(f"{taken:9.1f}" for taken in times.values())
    print(f"{type(optimizer).__name__:10} {len(ids):7,} {name:8} {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    torch.set_num_threads(parser.parse_args().threads)
    table = nn.Embedding.from_pretrained(torch.zeros(ROWS, WIDTH), freeze=False, sparse=True)
    print("Milliseconds per step")
    print("optimizer  lookups ids         plugin  function  coalesce unclipped")
    for kind in (torch.optim.SGD, torch.optim.SparseAdam):
        optimizer = kind(table.parameters(), lr=0.01)
        for lookups in (4_096, 65_536):
            for name in ("uniform", "Zipf"):
                report(table, optimizer, name, id_samples(lookups)[name])


if __name__ == "__main__":
    main()
