"""A CNN that goes NaN by itself, the report that says why, and the same run with the fix.

Nothing is planted: a softmax followed by a log is a common way to write this loss, and it breaks
as soon as the network is confident enough for a probability to underflow to 0.

    python examples/find_a_nan.py
    python examples/find_a_nan.py --model vgg16 --data cifar10    # needs torchvision
"""

import argparse
import logging
import tempfile
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_guard import Guard, GuardError

CLASSES = 10


def small_vgg(channels):
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    def dense(inputs, outputs):
        return [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(0.2)]

    return nn.Sequential(
        *(*block(channels, 16), *block(16, 16), nn.MaxPool2d(2)),
        *(*block(16, 32), *block(32, 32), nn.AdaptiveAvgPool2d(4), nn.Flatten()),
        *(*dense(32 * 4 * 4, 256), *dense(256, 256), *dense(256, 256)),
        nn.Linear(256, CLASSES),
    )


def make_network(model, channels):
    if model == "small":
        return small_vgg(channels)
    import torchvision

    network = torchvision.models.get_model(f"{model}_bn", num_classes=CLASSES)
    # Five poolings need 32 pixels, and the first convolution needs three channels.
    return nn.Sequential(nn.Upsample(size=32), nn.Conv2d(channels, 3, 1), network)


def load_data(data, folder):
    """Return the training and the validation set."""
    if data == "cifar10":
        import torchvision

        options = {"download": True, "transform": torchvision.transforms.ToTensor()}
        return [torchvision.datasets.CIFAR10(folder, train=t, **options) for t in (True, False)]
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    return random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])


def log_loss(logits, labels):
    probabilities = logits.softmax(dim=1)
    log_probabilities = torch.log(probabilities)
    return -(F.one_hot(labels, CLASSES) * log_probabilities).sum(dim=1).mean()


def fixed_log_loss(logits, labels):
    log_probabilities = logits.log_softmax(dim=1)
    return -(F.one_hot(labels, CLASSES) * log_probabilities).sum(dim=1).mean()


class Classifier(L.LightningModule):
    def __init__(self, network, loss):
        super().__init__()
        self.network = network
        self.loss = loss
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return self.loss(self.network(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self.network(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return [optimizer], [cosine]


def train(loss, options, log_dir):
    """Train from the same seed each time, and return the validation accuracy."""
    L.seed_everything(options.seed, verbose=False)
    training_set, validation_set = load_data(options.data, options.data_dir)
    module = Classifier(make_network(options.model, len(training_set[0][0])), loss)
    trainer = L.Trainer(
        callbacks=[Guard()],
        max_epochs=options.epochs,
        devices=1,
        default_root_dir=log_dir,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=options.model != "small",
    )
    training = DataLoader(training_set, batch_size=32, shuffle=True)
    trainer.fit(module, training, DataLoader(validation_set, batch_size=256))
    return trainer.callback_metrics["accuracy"].item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["small", "vgg16", "vgg19"], default="small")
    parser.add_argument("--data", choices=["digits", "cifar10"], default="digits")
    parser.add_argument("--data-dir", default="data", help="where CIFAR-10 is downloaded to")
    parser.add_argument("--log-dir", help="where logs and findings are kept (default: nowhere)")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    finding = None
    with tempfile.TemporaryDirectory() as scratch:
        print("Training with log(softmax(logits)) ...\n", flush=True)
        try:
            train(log_loss, options, options.log_dir or scratch)
            print("This run stayed finite; try another --seed.")
        except GuardError as error:
            finding = error.finding
        print("\nTraining again with the suggested log_softmax(logits) ...\n", flush=True)
        accuracy = train(fixed_log_loss, options, options.log_dir or scratch)
    print(f"\nValidation accuracy: {accuracy:.1%}")
    return finding, accuracy


if __name__ == "__main__":
    main()
