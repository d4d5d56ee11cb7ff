"""A plain PyTorch loop, with accumulation and clipping, that survives two corrupt rows.

python examples/plain_loop.py
"""

import tempfile

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import AnomalyLocator, Guard, replay

WINDOW = 2


def main():
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float()
    pixels[[77, 512], 0] = -999  # a sensor's code for "no reading"
    training = DataLoader(TensorDataset(pixels[:1500], labels[:1500]), 50, shuffle=True)
    validation = DataLoader(TensorDataset(pixels[1500:], labels[1500:]), 300)

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def loss_of(batch):
        return F.cross_entropy(model(batch[0].log1p()), batch[1])

    def accuracy_of(batch):
        return (model(batch[0].log1p()).argmax(dim=1) == batch[1]).float().mean()

    guard = Guard(anomaly=AnomalyLocator(on_finding="skip"))
    with tempfile.TemporaryDirectory() as log_dir:
        with guard.watch(model, optimizer, log_dir=log_dir) as watch:
            for _ in range(5):
                for count, batch in enumerate(watch.loader(training), 1):
                    (watch.step(loss_of, batch) / WINDOW).backward()
                    if count % WINDOW == 0:
                        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                        optimizer.step()
                        optimizer.zero_grad()
                with torch.no_grad():
                    for batch in watch.loader(validation, "validation"):
                        accuracy = watch.evaluate(accuracy_of, batch).item()

        def mended(batch):
            return loss_of((batch[0].clamp_min(0), batch[1]))

        bundle = guard.anomaly.findings[0].evidence["bundle"]
        replays = [replay(bundle, model, each).cause for each in (loss_of, mended)]
    print(f"Accuracy {accuracy:.1%}. Replayed: {replays[0]}; with a clamp: {replays[1]}.")
    return guard, accuracy, replays


if __name__ == "__main__":
    main()
