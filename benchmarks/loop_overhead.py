"""Extra CPU time per step of a plain loop under `Guard().watch`, beside the Trainer's (Linux).

    python benchmarks/loop_overhead.py [WORKLOAD ...] [--runs 3]

The method is that of `overhead.py`. A watch always writes the tab, so the Trainer's figure is
`Guard()` beside a `TensorBoardLogger`. Its own steps are longer, so microseconds are given too.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time

import overhead
import torch
import torch.nn.functional as F
from workloads import WORKLOADS, be_quiet

from lightning_guard import Guard

PEERS = {"watch": "loop", "watch+clip": "loop+clip", "guard+board": "board", "loop+noise": "loop"}


def train(workload, monitor, accelerator, referee):
    if monitor in overhead.MONITORS:
        return overhead.train(workload, monitor, accelerator, referee)
    torch.manual_seed(0)
    model, batches, began = workload.net(), workload.batches(overhead.TURNS), 0.0
    optimizer = workload.optimizer(model.parameters())

    def loss_of(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    with contextlib.ExitStack() as stack, open(os.devnull, "w") as sys.stderr:
        root, watch = stack.enter_context(tempfile.TemporaryDirectory()), None
        if monitor.startswith("watch"):
            watch = stack.enter_context(Guard().watch(model, optimizer, log_dir=root))
        for step in range(overhead.TURNS * workload.steps_per_turn):
            batch = batches[step % overhead.TURNS]
            (watch.step(loss_of, batch) if watch else loss_of(batch)).backward()
            if monitor.endswith("clip"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step % workload.steps_per_turn == 0:
                referee.send(time.process_time() - began)
                referee.recv()
                began = time.process_time()
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    be_quiet()
    overhead.steady_the_process("cpu")
    everyone = list(dict.fromkeys([*PEERS.values(), *PEERS]))
    print(f"{'workload':14}{'step':>9}" + "".join(f"{monitor:>20}" for monitor in PEERS))
    for name in options.workloads:
        runs = [overhead.race(WORKLOADS[name], everyone, "cpu", train) for _ in range(options.runs)]
        row = f"{name:14}{statistics.median(run['loop'] for run in runs) * 1e3:6.1f} ms"
        for monitor, peer in PEERS.items():
            share = statistics.median(run[monitor] / run[peer] - 1 for run in runs)
            extra = statistics.median(run[monitor] - run[peer] for run in runs)
            row += f"{share:+11.1%}{extra * 1e6:+6.0f} us"
        print(row, flush=True)


if __name__ == "__main__":
    main()
