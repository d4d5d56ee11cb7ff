"""Serial, multi-threaded, accumulated and two-process training end with the same weights.

    python examples/parallel_agreement.py

They agree because the batch gradient is a mean: it does not matter who computes which part. With a
class-weighted loss the parts stop counting equally, the runs drift apart, and the check says why.
"""

import logging
import sys
import tempfile
import warnings

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, GuardWarning

BATCH_SIZE = 32
DDP = "ddp_fork" if sys.platform == "linux" else "ddp_spawn"
# Threads, samples in one pass, and the Trainer's arguments. Every step sees the same 32 samples.
WAYS = {
    "serial": (1, BATCH_SIZE, {}),
    "accumulated": (1, BATCH_SIZE // 4, {"accumulate_grad_batches": 4}),
    "two processes": (1, BATCH_SIZE // 2, {"strategy": DDP, "devices": 2}),
    "two threads": (2, BATCH_SIZE, {}),
}


class Classifier(L.LightningModule):
    def __init__(self, class_weights, batch_size):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 3))
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor(class_weights))
        features = torch.randn(8 * BATCH_SIZE, 64)
        self.data = TensorDataset(features, features[:, :3].argmax(dim=1))
        self.batch_size = batch_size

    def training_step(self, batch, batch_idx):
        features, labels = batch
        return self.criterion(self.net(features), labels)

    def train_dataloader(self):
        share = range(self.global_rank, len(self.data), self.trainer.world_size)
        return DataLoader(self.data, self.batch_size, sampler=share)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(class_weights, threads, batch_size, options):
    """Return the final weights and the check's verdict."""
    model, check = Classifier(class_weights, batch_size), GradientMeanCheck()
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as root:
        L.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=[check],
            use_distributed_sampler=False,
            default_root_dir=root,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        ).fit(model)
    torch.set_num_threads(usual_threads)
    return nn.utils.parameters_to_vector(model.parameters()).detach(), check.findings[0].cause


def compare(class_weights):
    """Return each way's largest difference from the serial weights, and its verdict."""
    runs = {name: train(class_weights, *way) for name, way in WAYS.items()}
    serial = runs["serial"][0]
    return {name: (float((w - serial).abs().max()), cause) for name, (w, cause) in runs.items()}


def main():
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GuardWarning)  # the report is printed anyway
        results = {"plain mean": compare([1.0] * 3), "class weights": compare([1.0, 2.0, 9.0])}
    print(f"\n{'loss':15}{'training':15}{'distance from serial':22}verdict")
    for loss, ways in results.items():
        for name, (distance, cause) in ways.items():
            print(f"{loss:15}{name:15}{distance:<22.1e}{cause}")
    return results


if __name__ == "__main__":
    main()
