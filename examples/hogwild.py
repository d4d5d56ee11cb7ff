"""Lock-free (Hogwild) training of one shared sparse embedding, beside the serial run.

    python examples/hogwild.py

Each process clips its own gradient and writes to the shared table without a lock. A sparse step
touches few rows, so collisions are rare and the result is close to the serial one, though never
identical. A gradient made dense for clipping would write every row in every step.
"""

import torch
import torch.multiprocessing as mp
from torch import nn

from lightning_guard import clip_grad_value_


def squared_errors(table, ids, targets):
    return (table(ids) - targets[ids]).square()


def train(rank, processes, table, batches, targets):
    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.05)
    for ids in batches[rank::processes]:
        optimizer.zero_grad()  # `.grad` is this process's own; only the weights are shared
        squared_errors(table, ids, targets).sum().backward()
        clip_grad_value_(table.parameters(), 1.0)
        optimizer.step()


def main(rows=20_000, width=16, steps=2_000, processes=2, start_method="spawn"):
    torch.manual_seed(0)
    targets = torch.randn(rows, width)
    popularity = torch.arange(1, rows + 1) ** -1.1
    batches = torch.multinomial(popularity, steps * 256, replacement=True).view(steps, 256)
    tables = {
        name: nn.Embedding.from_pretrained(torch.zeros(rows, width), freeze=False, sparse=True)
        for name in ("untrained", "serial", "hogwild")
    }

    train(0, 1, tables["serial"], batches, targets)
    arguments = (processes, tables["hogwild"].share_memory(), batches, targets)
    mp.start_processes(train, arguments, nprocs=processes, start_method=start_method)

    with torch.no_grad():
        ids = batches.flatten()
        errors = {name: squared_errors(t, ids, targets).mean().item() for name, t in tables.items()}
        serial, hogwild = tables["serial"].weight, tables["hogwild"].weight
        distance = ((hogwild - serial).norm() / serial.norm()).item()
    for name, error in errors.items():
        print(f"{name:>9}: mean squared error {error:.4f}")
    print(f"the two trained tables differ by {distance:.2%}")
    return errors, distance


if __name__ == "__main__":
    main()
