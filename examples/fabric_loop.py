"""A Fabric loop in mixed precision that forgets `zero_grad`, and the same loop with it.

python examples/fabric_loop.py
fabric run --devices 2 --accelerator cpu examples/fabric_loop.py
"""

import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import Guard


def train(fabric, log_dir, *, clears_gradients):
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = DataLoader(TensorDataset(pixels.float() / 16, labels), 64, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
    loader = fabric.setup_dataloaders(loader)

    def loss_of(batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    guard = Guard()
    with guard.watch(model, optimizer, fabric=fabric, log_dir=log_dir) as watch:
        for _ in range(3):
            for batch in watch.loader(loader):
                loss = watch.step(loss_of, batch)
                fabric.backward(loss)
                optimizer.step()
                if clears_gradients:
                    optimizer.zero_grad()
    fabric.print(f"The last loss is {loss.item():.2f}.")
    return guard.findings, loss.item()


def main():
    fabric = L.Fabric(precision="bf16-mixed")
    with tempfile.TemporaryDirectory() as log_dir:
        return [train(fabric, log_dir, clears_gradients=each) for each in (False, True)]


if __name__ == "__main__":
    main()
