"""Small programs with one habit each, faulty or healthy, beyond those in `tests/cases`."""

import ctypes
import functools
import gc
import itertools
import json
import mmap
import os
import random
import sys
from collections import OrderedDict, deque

import lightning as L
import numpy as np
import torch
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import CatMetric

from lightning_guard import MemoryTracker
from lightning_guard.checks.memory.sample.process_tree import CpuBudget
from tests.checks.memory.plain_data import Hoard
from tests.support import quiet_trainer

MB = 1_000_000
REGISTRY = []

libc = ctypes.CDLL(None)
libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p


def block(size=MB):
    return torch.ones(size // 4)


def lose(size):
    ctypes.memset(libc.malloc(size), 1, size)


def nothing(*args):
    """The default habit."""


class Model(L.LightningModule):
    """Calls `train(self)` or `evaluate(self)` in each step."""

    def __init__(self, train=nothing, evaluate=nothing, **attributes):
        super().__init__()
        self.head = nn.Linear(2, 1)
        self.habits = train, evaluate
        self.kept = []
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        self.habits[0](self)
        return self.head(torch.rand(2)).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.habits[1](self)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ClearingModel(Model):
    def on_train_epoch_end(self):
        self.kept.clear()


class Samples(Dataset):
    """Calls `habit(self, index)` for each sample."""

    def __init__(self, size, habit=nothing, **attributes):
        self.size, self.habit = size, habit
        self.kept, self.cache = [], {}
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.habit(self, index)
        return index


class Stream(IterableDataset):
    def __init__(self, generator, **attributes):
        self.generator = generator
        vars(self).update(attributes)

    def __iter__(self):
        return self.generator(self)


def endless(habit=nothing, **options):
    def generate(self):
        for index in itertools.count():
            habit(self, index)
            yield index

    return DataLoader(Stream(generate, kept=[]), batch_size=None, **options)


def loader(size=10, habit=nothing, batch_size=1, workers=0, attributes=(), **options):
    options.setdefault("persistent_workers", workers > 0)
    samples = Samples(size, habit, **dict(attributes))
    return DataLoader(samples, batch_size=batch_size, num_workers=workers, **options)


def fit(model=None, train=None, val=None, *callbacks, tracker=None, **options):
    """Return the findings of a run, by default of four epochs."""
    tracker = tracker or MemoryTracker()
    options = options if "max_steps" in options else {"max_epochs": 4} | options
    trainer = quiet_trainer(tracker, *callbacks, **options)
    trainer.fit(
        model or Model(), loader() if train is None else train, loader(2) if val is None else val
    )
    return tracker.findings


def unhurried(program, *args, **kwargs):
    """Read every epoch, as in a real run. These are so short that the budget would skip some."""
    CpuBudget.affords = lambda *args: True
    return program(*args, **kwargs)


def tab_records(logger):
    (file,) = (entry.path for entry in os.scandir(logger.log_dir) if "tfevents" in entry.name)
    values = (value for event in EventFileLoader(file).Load() for value in event.summary.value)
    return [json.loads(v.tensor.string_val[0]) for v in values if v.tag == "lightning_guard/memory"]


def keep(owner, *args, size=MB):
    owner.kept.append(block(size))


keep_a_little = functools.partial(keep, size=50_000)


# Leaks


def global_list():
    return fit(Model(lambda self: REGISTRY.append(block())))


def closure():
    def remembering():
        history = []
        return lambda self: history.append(block())

    return fit(Model(evaluate=remembering()), val=loader(10))


def class_attribute():
    class Recorder(L.Callback):
        everything = {}  # noqa: RUF012

        def on_train_batch_end(self, trainer, *args):
            self.everything[trainer.global_step] = np.ones(MB, np.uint8)

    return fit(None, None, None, Recorder())


def callback_attribute():
    class Gallery(L.Callback):
        def __init__(self):
            self.images = {"validation": []}

        def on_validation_end(self, *args):
            self.images["validation"].append(bytes(range(100)) * 100_000)

    return fit(None, None, None, Gallery())


def metric_never_reset():
    model = Model(evaluate=lambda self: self.scores.update(block()), scores=CatMetric())
    return fit(model, val=loader(10))


def hook_added_every_step():
    def add_hook(self):
        mask = block()
        self.head.register_forward_hook(lambda module, inputs, output: output * mask[0])

    return fit(Model(add_hook))


def growing_tensor():
    def extend(self):
        self.bank = torch.cat([self.bank, block()])

    return fit(Model(extend, bank=torch.zeros(0)))


def running_total_with_graph():
    def add(self):
        self.total = self.total + self.head(torch.rand(MB // 8, 2)).sum()

    return fit(Model(add, total=0.0))


def slices_that_pin_their_storage():
    return fit(Model(lambda self: self.kept.append(block()[:2])))


def rows_of_one_batch():
    return fit(Model(lambda self: self.kept.extend(block().view(100, -1))))


def small_python_objects():
    return fit(Model(lambda self: self.kept.extend(np.random.rand(31_250).tolist())))


def cycling_iterator():
    frames = itertools.cycle(block() for _ in itertools.count())
    return fit(Model(lambda self: next(self.frames), frames=frames))


def generator_local():
    def generate(self):
        backlog = []
        while True:
            backlog.append(block(50_000))
            yield 0

    return fit(train=DataLoader(Stream(generate), batch_size=None), max_steps=800)


def leak_beside_a_bounded_buffer():
    def store(self):
        self.replay.append(block(3 * MB))
        keep(self)

    return fit(Model(store, replay=deque(maxlen=60)))


def leak_beside_a_sawtooth():
    def store(self):
        self.history.append(block())

    model = ClearingModel(store, functools.partial(keep, size=20 * MB), history=[])
    return fit(model)


def leak_beside_a_buffer_made_once():
    def store(self):
        keep(self)
        if self.global_step == 35:
            self.scratch = block(40 * MB)

    return fit(Model(store))


def bound_beyond_memory():
    return fit(Model(keep, kept=deque(maxlen=10**9)))


def validation_iterator_allocates():
    def generate(self):
        self.kept.append(block(10 * MB))
        return iter(range(2))

    return fit(val=DataLoader(Stream(generate, kept=[])))


def cache_with_random_keys():
    def decode(self, index):
        self.cache[index, random.random()] = block(100_000)

    return fit(train=loader(100, decode, batch_size=10))


def one_long_epoch():
    return fit(Model(keep_a_little), loader(5000), max_steps=800)


def late_leak():
    return fit(
        Model(lambda self: self.global_step < 250 or keep_a_little(self)), endless(), max_steps=1050
    )


def native_beside_an_innocent_list():
    def decode(self):
        lose(MB)
        self.kept.append(torch.rand(()))

    return fit(Model(decode))


def images_of_unseen_size():
    from PIL import Image

    return fit(Model(lambda self: self.kept.append(Image.new("L", (1000, 1000), 1))))


def few_fat_records_among_many():
    def decode(self, index):
        self.records[index]["image"] = np.ones(MB, np.uint8)

    records = [{"id": index} for index in range(250_000)]
    train = loader(len(records), decode, attributes={"records": records}, shuffle=True)
    return fit(train=train, limit_train_batches=10, max_epochs=5)


def fat_records_at_the_front_in_a_worker():
    def decode(self, index):
        self.records[index]["tokens"] = list(range(1000, 2000))

    records = [{"id": index} for index in range(250_000)]
    train = loader(len(records), decode, workers=1, attributes={"records": records})
    return fit(train=train, max_steps=800)


def native_beside_fat_records_that_rest():
    records = [{"id": index} for index in range(50_000)]
    for record in random.sample(records, 50):
        record["image"] = np.ones(MB, np.uint8)
    return fit(Model(lambda self: lose(MB), records=records), max_epochs=5)


def items_of_many_objects():
    class Node:
        def __init__(self, tree):
            self.tree, self.text = tree, os.urandom(500)

    def parse(self):
        tree = {}
        tree.update({n: Node(tree) for n in range(1500)})
        self.kept.append(tree)

    return fit(Model(parse))


def unclosed_figures():
    class Plotter(L.Callback):
        def on_validation_end(self, *args):
            from matplotlib import pyplot

            pyplot.switch_backend("agg")
            figure, axes = pyplot.subplots(figsize=(16, 16))
            axes.plot([1, 2])
            figure.canvas.draw()

    return fit(None, None, None, Plotter())


def registry_beside_an_innocent_list():
    def register(self):
        vars(sys.modules[Hoard.__module__])["OPEN"].append(block())

    return fit(Model(register, bank=[block() for _ in range(30)]), max_epochs=5)


def unreachable_cycles():
    def litter(self):
        cycle = [torch.empty(2 * MB)]  # never written, so this takes no RAM from the machine
        cycle.append(cycle)

    gc.disable()
    return fit(Model(litter))


def native_mappings():
    libc.mmap.restype = ctypes.c_void_p

    def decode(self):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        ctypes.memset(libc.mmap(None, 2 * MB, 3, flags, -1, 0), 1, 2 * MB)

    return fit(Model(decode))


def fragmentation():
    sizes = itertools.count(60_000, 512)

    libc.realloc.argtypes, libc.realloc.restype = (
        [ctypes.c_void_p, ctypes.c_size_t],
        ctypes.c_void_p,
    )

    def decode(self):
        # Shrunk in place, the buffers leave holes that are too small for the next, larger ones.
        size = next(sizes)
        buffers = [libc.malloc(size) for _ in range(50)]
        for buffer in buffers:
            ctypes.memset(buffer, 1, size)
        self.kept.append([libc.realloc(buffer, 64) for buffer in buffers])

    return fit(Model(decode))


def files_kept_open():
    return fit(train=loader(10, lambda self, index: self.kept.append(open(os.devnull))))


def descriptors_lost_in_a_worker():
    return fit(train=loader(10, lambda self, index: os.open(os.devnull, os.O_RDONLY), workers=1))


def worker_list(**options):
    return fit(train=DataLoader(Hoard(), num_workers=1, persistent_workers=True, **options))


def spawned_worker():
    return worker_list(multiprocessing_context="spawn")


def forkserver_worker():
    return worker_list(multiprocessing_context="forkserver")


def second_validation_loader_in_workers():
    return fit(train=loader(workers=1), val=[loader(2), loader(10, keep, workers=2)])


def combined_loaders():
    return fit(train={"a": loader(workers=1), "b": loader(10, keep, workers=1)})


def endless_worker():
    return fit(train=endless(keep_a_little, num_workers=1), max_steps=800)


def native_in_a_worker():
    return fit(train=loader(10, lambda self, index: lose(2 * MB), workers=1))


def copied_anew_each_epoch():
    def read(self, index):
        return [len(record) for record in self.records[index * 20_000 : (index + 1) * 20_000]]

    records = [f"{n:0450}" for n in range(200_000)]
    options = {"attributes": {"records": records}, "persistent_workers": False}
    return fit(train=loader(20, lambda self, n: read(self, n // 2), workers=2, **options))


def own_loop(fresh=False, evaluate=keep):
    model, tracker = Model(evaluate=evaluate), MemoryTracker()
    for _ in range(4):
        tracker = MemoryTracker() if fresh else tracker
        trainer = quiet_trainer(tracker, limit_val_batches=0)
        trainer.fit(model, loader())
        quiet_trainer(tracker).validate(model, loader(), verbose=False)
    return tracker.findings


def own_loop_with_new_trackers():
    return own_loop(fresh=True)


def repeated_calls(method):
    model, tracker = Model(evaluate=keep), MemoryTracker()
    trainer = quiet_trainer(tracker)
    for _ in range(4):
        getattr(trainer, method)(model, loader())
    return tracker.findings


def one_trainer_resumed_with_workers():
    tracker, model = MemoryTracker(), Model()
    trainer, stages = quiet_trainer(tracker), [loader(10, keep, workers=1) for _ in range(2)]
    trainer.fit(model, stages[0], loader(2))
    trainer.fit_loop.max_epochs = 6
    trainer.fit(model, stages[1], loader(2))
    return tracker.findings


def repeated_test():
    return repeated_calls("test")


def repeated_predict():
    return repeated_calls("predict")


# Healthy look-alikes


def warm_up_of_three_epochs():
    return fit(Model(lambda self: self.current_epoch > 2 or keep(self)), max_epochs=8)


def one_off_jumps():
    def jump(self):
        return self.global_step in (12, 25, 61) and keep(self, size=60 * MB)

    return fit(Model(jump), max_epochs=8)


def floats_for_a_plot():
    return fit(Model(lambda self: self.kept.append(random.random())), max_epochs=8)


def buffer_that_fills_over_epochs():
    return fit(Model(keep, kept=deque(maxlen=70)), max_epochs=9)


def long_fill_of_a_deque():
    return fit(Model(keep_a_little, kept=deque(maxlen=5000)), endless(), max_steps=900)


def ring_with_a_capacity():
    return fit(Model(keep_a_little, capacity=5000), endless(), max_steps=900)


def list_capped_by_hand():
    class Replaying(Model):
        def on_train_batch_end(self, *args):
            self.kept.append(block())
            if len(self.kept) > 300:
                self.kept.pop(0)

    return fit(Replaying(), max_epochs=5)


def preallocated_array():
    def store(self):
        self.ring[self.global_step] = 1

    return fit(Model(store, ring=np.zeros((80, 4 * MB), np.uint8)), max_epochs=7)


def preallocated_slots():
    def decode(self, index):
        self.kept[index] = block(50_000)

    return fit(train=loader(5000, decode, attributes={"kept": [None] * 5000}), max_steps=900)


def cache_sample(self, index, size=50_000):
    if index not in self.cache:
        self.cache[index] = block(size)


def cache_fills_in_a_long_epoch():
    return fit(train=loader(2000, cache_sample, batch_size=2), max_steps=900)


def cache_fills_over_short_epochs():
    train = loader(4000, cache_sample, batch_size=20, shuffle=True)
    return fit(train=train, limit_train_batches=10, max_epochs=6)


def each_worker_caches_the_dataset():
    cache = functools.partial(cache_sample, size=200_000)
    return fit(train=loader(200, cache, batch_size=10, workers=4, shuffle=True), max_epochs=6)


def small_lru_cache():
    decode = functools.lru_cache(maxsize=70)(lambda key: block())
    return fit(train=loader(10, lambda self, index: decode(random.random())), max_epochs=9)


def handmade_lru_cache():
    def decode(self, index):
        self.cache[random.random()] = block()

    attributes = {"cache": OrderedDict(), "max_size": 100}
    return fit(train=loader(10, decode, attributes=attributes), max_epochs=6)


def shuffle_buffer():
    def generate(self):
        waiting = []
        while True:
            if len(waiting) < self.buffer_size:
                waiting.append(block(50_000))
            yield 0

    stream = Stream(generate, buffer_size=4000)
    return fit(train=DataLoader(stream, batch_size=None), max_steps=900)


def outputs_cleared_after_a_long_epoch():
    return fit(ClearingModel(keep_a_little), loader(900), max_epochs=1)


def sawtooth_in_step_with_the_readings():
    def store(self):
        if len(self.kept) == 96:
            self.kept.clear()
        keep(self)

    return fit(Model(store), endless(), max_steps=900)


def predictions_that_lightning_returns():
    model, tracker = Model(), MemoryTracker()
    model.predict_step = lambda batch: block(50_000)
    quiet_trainer(tracker).predict(model, loader(900))
    return tracker.findings


def cycles_that_python_collects():
    def litter(self):
        cycle = [block()]
        cycle.append(cycle)

    return fit(Model(litter), max_epochs=6)


def batches_of_any_size():
    def work(self):
        self.kept = [block(random.randrange(100, 8000) * 1000) for _ in range(6)]

    return fit(Model(work, work), max_epochs=12)


def workers_that_start_afresh():
    return fit(train=loader(10, keep, workers=2, persistent_workers=False), max_epochs=5)


def reloaded_loaders():
    class Stages(L.LightningDataModule):
        def train_dataloader(self):
            return loader(4, keep, workers=1)

    tracker = MemoryTracker()
    trainer = quiet_trainer(
        tracker, max_epochs=6, reload_dataloaders_every_n_epochs=1, limit_val_batches=0
    )
    trainer.fit(Model(), Stages())
    return tracker.findings


def healthy_own_loop():
    return own_loop(evaluate=nothing)
