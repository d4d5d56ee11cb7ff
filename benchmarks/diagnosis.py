"""What a fault costs: locating one, and skipping a run's worth, in ordinary steps.

python benchmarks/diagnosis.py
"""

import contextlib
import io
import statistics
import tempfile
import time

import lightning as L
import torch
import torch.nn.functional as F
from workloads import WORKLOADS, Classifier, bare_trainer, be_quiet

from lightning_guard import AnomalyLocator

BAD_SAMPLE = 5


def no_fault(logits, flags):
    return 0


def forward_fault(logits, flags):
    return 1e-3 * (flags * logits.softmax(dim=1)[:, 0]).log().mean()


def backward_fault(logits, flags):
    return 1e-3 * (flags * logits.softmax(dim=1)[:, 0]).sqrt().mean()


FAULTS = {"input": no_fault, "forward": forward_fault, "backward": backward_fault}


class Faulty(Classifier):
    def __init__(self, workload, stage):
        super().__init__(workload)
        self.fault = FAULTS[stage]

    def training_step(self, batch, batch_idx):
        inputs, labels, flags = batch
        logits = self.net(inputs)
        return F.cross_entropy(logits, labels) + self.fault(logits, flags)


class Stopwatch(L.Callback):
    def __init__(self):
        self.marks = []

    def on_train_batch_end(self, *args):
        self.marks.append(time.process_time())


def batch_times(name, stage, steps, bad):
    """Return the CPU seconds of each batch from the second on, under `on_finding="skip"`."""
    workload = WORKLOADS[name]
    batches = workload.batches(10)

    def make_batch(n):
        inputs, labels = batches[n % 10]
        inputs, flags = inputs.clone(), torch.ones(len(labels))
        if n in bad and stage == "input":
            inputs[BAD_SAMPLE].view(-1)[0] = torch.nan
        elif n in bad:
            flags[BAD_SAMPLE] = 0
        return inputs, labels, flags

    locator, stopwatch = AnomalyLocator(on_finding="skip"), Stopwatch()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        trainer = bare_trainer(root, callbacks=[locator, stopwatch])
        trainer.fit(Faulty(workload, stage), map(make_batch, range(steps)))
    assert (locator.findings[0].samples, locator.skipped_batches) == ([BAD_SAMPLE], len(bad))
    return dict(enumerate(torch.tensor(stopwatch.marks, dtype=torch.float64).diff().tolist(), 1))


def main():
    be_quiet()
    print(f"{'':24}{'first fault':>14}{'a repeat':>14}{'1% bad batches':>17}")
    for name, steps in (("cnn", 24), ("transformer", 24), ("mlp", 400)):
        for stage in FAULTS:
            first, *repeats = bad = range(steps // 4, steps, steps // 6)
            times = batch_times(name, stage, steps, bad)
            step = statistics.median(seconds for n, seconds in times.items() if n not in bad)
            repeat = statistics.median(times[n] for n in repeats) / step
            figures = (
                f"{times[first] / step:8.1f} steps{repeat:8.1f} steps{(repeat - 1) / 100:+17.1%}"
            )
            print(f"{name + ', ' + stage:24}{figures}", flush=True)


if __name__ == "__main__":
    main()
