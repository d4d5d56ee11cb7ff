"""Time and memory: the guard beside `detect_anomaly`, and sparse clipping beside `coalesce`."""

import gc
import statistics
from functools import partial
from time import perf_counter
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from clipping import LIMIT, ROWS, WIDTH, coalesce_then_clamp, give_gradient, id_samples, ours
from torch.utils.data import DataLoader

from lightning_guard import Guard
from trials.judging import fit, spelt
from trials.models import MODELS
from trials.workers import Outcome, Status, Trial

TARGET = 0.02
WARM_UP_STEPS, DISTINCT_BATCHES = 10, 16
LOOKUPS, CLIPPING_ROUNDS = 65_536, 21


class Cost(NamedTuple):
    """`start` is the seconds until the first step has ended. Only CUDA tells its `peak` bytes."""

    step: float
    start: float
    peak: int | None
    alarms: list


class Timed(L.LightningModule):
    """Waits for the device only around the timed steps, so that a stall in each would show."""

    def __init__(self, row, settings, untimed, timed):
        super().__init__()
        make_net, _, self.make_optimizer = MODELS[row]
        self.net, self.synchronize = make_net(settings.size), settings.synchronize
        self.marks, self.times = (1, untimed, untimed + timed), {}

    def on_train_start(self):
        self.times[0] = perf_counter()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]).flatten(0, -2), batch[1].flatten())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx + 1 in self.marks:
            self.synchronize()
            self.times[batch_idx + 1] = perf_counter()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def measure(row, precision, settings, batches, untimed, timed, guard=None, **options):
    L.seed_everything(0, verbose=False)
    module, is_cuda = Timed(row, settings, untimed, timed), settings.device == "cuda"
    loader = DataLoader([batches[n % len(batches)] for n in range(untimed + timed)], None)
    options |= {"max_epochs": 1} | settings.trainer_options(precision)
    gc.collect()  # the last run's model and optimizer
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    run = fit(lambda: (module, {"train_dataloaders": loader}, options), guard)
    if problem := run.error or run.degraded:
        raise RuntimeError(problem)
    times, peak = module.times, torch.cuda.max_memory_allocated() if is_cuda else None
    if untimed + timed not in times:
        raise RuntimeError(f"a false alarm ended the run: {spelt(run.alarms)}")
    step = (times[untimed + timed] - times[untimed]) / timed
    return Cost(step, times[1] - times[0], peak, run.alarms)


def overhead(row, precision, settings):
    """A plain run comes before the guarded one and another after it. Their gap is the noise."""
    size, torch.backends.cudnn.deterministic = settings.size, False
    made = (MODELS[row][1](size) for _ in range(DISTINCT_BATCHES))
    batches = [[part.to(settings.device) for part in batch] for batch in made]
    run, steps = partial(measure, row, precision, settings, batches), size.timed_steps
    warm_up = min(WARM_UP_STEPS, size.settling)
    before, guarded, after = (
        run(warm_up, steps),
        run(size.settling, steps, Guard()),
        run(warm_up, steps),
    )
    stock = run(warm_up, max(steps // 8, 1), detect_anomaly=True)
    plain = after._replace(step=(before.step + after.step) / 2, peak=before.peak)

    def extra(cost):
        memory = f", peak {cost.peak / plain.peak - 1:+.1%}" if plain.peak else ""
        return f"{cost.step / plain.step - 1:+.1%}{memory}"

    noise = abs(before.step - after.step) / plain.step
    peak = f", peak {plain.peak / 2**30:.1f} GiB" if plain.peak else ""
    remark = (
        f"plain {1e3 * plain.step:.1f} ms ±{noise / 2:.1%}{peak}; Guard {extra(guarded)}, "
        f"first step {guarded.start - plain.start:+.1f} s; detect_anomaly {extra(stock)}"
    )
    if guarded.alarms:
        return Outcome(Status.FAILED, f"{remark}; false alarm: {spelt(guarded.alarms)}")
    is_missed = size.shrink == 1 and guarded.step > (1 + TARGET) * plain.step
    return Outcome(Status.FAILED if is_missed else Status.PASSED, remark)


def sparse_clipping(distribution, settings):
    """Ours must give what clamping the coalesced gradient gives."""
    shrink, device = settings.size.shrink, settings.device
    ids = (id_samples(LOOKUPS // shrink)[distribution] // shrink).to(device)
    table = torch.empty(ROWS // shrink, WIDTH // shrink, device=device, requires_grad=True)
    values = torch.randn(len(ids), table.shape[1], device=device)
    times, results = {ours: [], coalesce_then_clamp: []}, {}
    for _ in range(CLIPPING_ROUNDS):
        for method, taken in times.items():
            give_gradient(table, ids, values)
            settings.synchronize()
            began = perf_counter()
            method(table)
            settings.synchronize()
            taken.append(perf_counter() - began)
            results[method] = table.grad.coalesce().values()
    # Thousands of values can share an index, and their sum depends on the order.
    torch.testing.assert_close(*results.values(), rtol=0, atol=1e-2 * LIMIT)
    own, stock = (1e3 * statistics.median(taken) for taken in times.values())
    return Outcome(Status.PASSED, f"{own:.2f} ms, coalesce and clamp {stock:.2f} ms")


def trials(settings):
    for distribution in ("uniform", "Zipf"):
        work = partial(sparse_clipping, distribution, settings)
        yield Trial("sparse clipping", "32-true", distribution, work)
    precision = "bf16-mixed" if settings.device == "cuda" else "32-true"
    is_real = settings.size.shrink == 1
    for row in MODELS:
        label = f"{row}, target {TARGET:+.0%}" if is_real else f"{row}, shrunk"
        yield Trial(label, precision, "overhead", partial(overhead, row, precision, settings))
