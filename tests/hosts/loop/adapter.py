"""Train a case's LightningModule with no Trainer: from a plain loop, and from one with Fabric."""

import hashlib
import itertools
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler
from torchmetrics import Metric

from lightning_guard import Guard, GuardError, read_findings
from lightning_guard.compat.patching import replaced
from tests.hosts.loop.ranks import on_two_ranks
from tests.support import alarms

HOSTS = ("plain", "fabric")
HALVES = {"16": torch.float16, "bf16": torch.bfloat16}


class Unwatched:
    """Takes a watch's place in the run that is compared with."""

    def step(self, function, *args):
        return function(*args)

    evaluate = step

    def loader(self, loader, phase="train"):
        return loader


class WithoutTrainer:
    """What the cases ask of their Trainer."""

    trainer = property(lambda self: self.progress)
    current_epoch = property(lambda self: self.progress.current_epoch)
    global_step = property(lambda self: self.progress.global_step)
    global_rank = property(lambda self: self.progress.global_rank)

    def log(self, name, value, **options):
        self.progress.logged[name] = value

    def log_dict(self, values, **options):
        self.progress.logged.update(values)

    def print(self, *args):
        pass

    def all_gather(self, tensor):
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, tensor.detach())
        return torch.stack(parts)


class Steps(nn.Module):
    """DDP and Fabric wrap only `forward`."""

    def __init__(self, module):
        super().__init__()
        self.inner = module

    def forward(self, batch, batch_idx, name="training_step"):
        return getattr(self.inner, name)(batch, batch_idx)


def fabric_of(world_size=1, **options):
    """With several ranks, they are running already."""
    if world_size > 1:
        options["strategy"] = DDPStrategy(cluster_environment=LightningEnvironment())
    fabric = L.Fabric(accelerator="cpu", devices=world_size, **options)
    fabric.launch()
    return fabric


def obstacle(case):
    """Say why a case cannot be put as a loop."""
    truth, module, _, options = case.load()
    if not module.automatic_optimization:
        return "its step runs backward and the optimizers itself"
    if "short_window" in truth.get("cause", ()):
        return "only a Trainer forces an update at the end of an epoch"
    needed = options.keys() & {"profiler", "overfit_batches"}
    return f"it needs the Trainer's {needed.pop()}" if needed else None


class Loop:
    """Does with a case what a Trainer would."""

    def __init__(self, case, host):
        self.truth, module, self.data, self.options = case.load()
        self.module, options = module, self.options
        self.ranks = options.get("devices", 1)
        rank = dist.get_rank() if self.ranks > 1 else 0
        module.progress = self.progress = SimpleNamespace(
            current_epoch=0,
            global_step=0,
            global_rank=rank,
            is_global_zero=rank == 0,
            world_size=self.ranks,
            max_epochs=options.get("max_epochs"),
            logged={},
        )
        kind = type(module)
        module.__class__ = type(
            kind.__name__, (WithoutTrainer, kind), {"__module__": kind.__module__}
        )
        [plugin] = options.get("plugins", [None])
        precision = plugin.precision if plugin else options.get("precision", "32-true")
        bits, _, mode = precision.partition("-")
        self.fabric, self.scaler = None, plugin and plugin.scaler
        self.autocast, self.dtype = nullcontext, None
        if host == "fabric":
            mixed = {"plugins": MixedPrecision(precision, "cpu", self.scaler)} if plugin else {}
            self.fabric = fabric_of(self.ranks, **(mixed or {"precision": precision}))
            self.scaler, self.model = None, self.fabric.setup_module(Steps(module))
        else:
            if mode == "mixed":
                self.autocast = lambda: torch.autocast("cpu", HALVES[bits])
            elif bits in HALVES:
                self.dtype = HALVES[bits]
                module.to(self.dtype)
            wrap = DistributedDataParallel if self.ranks > 1 else lambda model: model
            self.model = wrap(Steps(module))
        self._configure_optimizer()

    def _configure_optimizer(self):
        made = self.module.configure_optimizers()
        if isinstance(made, tuple):
            made = {"optimizer": made[0][0], "lr_scheduler": made[1][0]}
        made = made if isinstance(made, dict) else {"optimizer": made}
        schedule = made.get("lr_scheduler")
        self.schedule = schedule if isinstance(schedule, dict) else {"scheduler": schedule}
        self.optimizer = made["optimizer"]
        if self.fabric:
            self.optimizer = self.fabric.setup_optimizers(self.optimizer)

    def fit(self, guard=None):
        options, self.watch = self.options, Unwatched()
        watching = guard and guard.watch(
            self.module,
            self.optimizer,
            fabric=self.fabric,
            scaler=self.scaler,
            planned_steps=options.get("max_steps"),
            planned_epochs=options.get("max_epochs"),
        )
        with watching or nullcontext(self.watch) as self.watch:
            self._hook("on_fit_start")
            loader = None
            for self.progress.current_epoch in itertools.islice(
                itertools.count(), options.get("max_epochs")
            ):
                if loader is None or options.get("reload_dataloaders_every_n_epochs"):
                    loader = self._training_loader()
                self._epoch(loader)
                if self.progress.global_step == options.get("max_steps"):
                    break

    def loss_of(self, batch, batch_idx, name="training_step"):
        if self.dtype:
            batch = [each.to(self.dtype) if each.is_floating_point() else each for each in batch]
        return self.model(batch, batch_idx, name)

    def _results_of(self, batch, batch_idx):
        """A loop has no `self.log`, so it returns what the Trainer's step logs."""
        logged = {}
        with replaced(self.module, "log", lambda name, value, **_: logged.update({name: value})):
            output = self.loss_of(batch, batch_idx, "validation_step")
        self.progress.logged.update(logged)
        return {k: v for k, v in logged.items() if torch.is_tensor(v)} if output is None else output

    def _training_loader(self):
        if source := self.data.get("datamodule"):
            source.trainer = self.progress
        loader = self.data.get("train_dataloaders")
        loader = (source or self.module).train_dataloader() if loader is None else loader
        if self.fabric and isinstance(loader, DataLoader):
            return self.fabric.setup_dataloaders(loader)
        if self.ranks > 1 and not isinstance(loader.sampler, DistributedSampler):
            shuffle = isinstance(loader.sampler, RandomSampler)
            sampler = DistributedSampler(loader.dataset, shuffle=shuffle)
            return DataLoader(loader.dataset, loader.batch_size, sampler=sampler)
        return loader

    def _epoch(self, loader):
        self._hook("on_train_epoch_start")
        if isinstance(sampler := getattr(loader, "sampler", None), DistributedSampler):
            sampler.set_epoch(self.progress.current_epoch)
        window = self.options.get("accumulate_grad_batches", 1)
        for batch_idx, batch in enumerate(self.watch.loader(loader)):
            if isinstance(self.optimizer, torch.optim.LBFGS):
                self._update(lambda: self._backward(batch, batch_idx, 1))  # noqa: B023
            else:
                self._backward(batch, batch_idx, window)
                if (batch_idx + 1) % window == 0:
                    self._update()
            self.module.on_train_batch_end(self.output, batch, batch_idx)
            if self.progress.global_step == self.options.get("max_steps"):
                return
        self._validate()
        self._hook("on_train_epoch_end")
        for value in self.progress.logged.values():
            if isinstance(value, Metric):
                value.reset()
        self._step_scheduler("epoch")

    def _backward(self, batch, batch_idx, window):
        if batch_idx % window == 0:
            self.optimizer.zero_grad()
        with self.autocast():
            self.output = output = self.watch.step(self.loss_of, batch, batch_idx)
        loss = output["loss"] if isinstance(output, dict) else output
        if loss is not None and self.fabric:
            self.fabric.backward(loss / window)
        elif loss is not None:
            (self.scaler.scale(loss / window) if self.scaler else loss / window).backward()
        return loss

    def _update(self, *closure):
        if limit := self.options.get("gradient_clip_val"):
            if self.fabric:
                self.fabric.clip_gradients(
                    self.model, self.optimizer, max_norm=limit, error_if_nonfinite=False
                )
            else:
                self.scaler and self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.module.parameters(), limit)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step(*closure)
        self.progress.global_step += 1
        self._step_scheduler("step")

    def _validate(self):
        if (loader := self.data.get("val_dataloaders")) is None:
            return
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        with torch.no_grad(), self.autocast():
            for batch_idx, batch in enumerate(self.watch.loader(loader, "validation")):
                self.watch.evaluate(self._results_of, batch, batch_idx)
        self.module.on_validation_epoch_end()
        for module, mode in modes.items():
            module.training = mode

    def _step_scheduler(self, interval):
        if self.schedule["scheduler"] and self.schedule.get("interval", "epoch") == interval:
            self.schedule["scheduler"].step()

    def _hook(self, name):
        for callback in self.options.get("callbacks", ()):
            getattr(callback, name)(self.progress, self.module)
        getattr(self.module, name)()


def _fit(rank, case, host, guard):
    loop, ending = Loop(case, host), "finishes"
    try:
        loop.fit(guard)
    except GuardError:
        ending = "guard"
    except Exception:
        if loop.truth.get("ends") != "exception":
            raise
        ending = "exception"
    tensors = [*loop.module.state_dict().values(), torch.get_rng_state()]
    state = b"".join(each.to_dense().double().numpy().tobytes() for each in tensors)
    is_finite = all(each.isfinite().all() for each in loop.module.parameters())
    return ending, hashlib.sha256(state).hexdigest(), is_finite


def fit(case, host, guard=None):
    """Return how the run ended, a digest of its state, and whether its weights are finite."""
    if case.load()[3].get("devices", 1) > 1:
        return on_two_ranks(_fit, case, host, guard)[0]
    return _fit(0, case, host, guard)


def mistakes(case, host):
    """List what `Guard().watch` gets wrong about a case. Findings go to the working directory."""
    truth = case.load()[0]
    check = truth["check"]
    ending, state, is_finite = fit(case, host, Guard())
    findings = read_findings(Path.cwd())
    if truth["healthy"]:
        wrong = [f"false alarm: {each.check}/{each.cause}" for each in alarms(findings)]
        if truth.get("withdrawn") and findings[-1].cause == "resolved":
            wrong = []
        verdicts = {each.cause for each in findings if each.check == "gradient"}
        passes = set(truth.get("verdicts", ["verified", "batch_coupled"]))
        wrong += [f"no pass: {verdicts}"] * (check == "gradient" and not verdicts & passes)
        return wrong + ["the result differs"] * (state != fit(case, host)[1])
    own = (each for each in alarms(findings) if each.check == check)
    finding = next((f for f in own if f.cause != "spike" or "spike" in truth["cause"]), None)
    if finding is None:
        return ["missed"]
    evidence = finding.evidence
    found = vars(finding) | {"batch": finding.total_batch_idx, "samples": finding.samples or []}
    found |= {key: evidence.get(key) for key in ("first_bad_size", "process")}
    wanted = {key: truth.get(key) for key in ("batch", "stage", "module", "samples")}
    wanted |= {key: truth.get(key) for key in ("first_bad_size", "process")}
    wanted["line"] = None if check == "memory" else case.culprit_line()
    wrong = [
        f"{key} is {found[key]!r} and not {value!r}"
        for key, value in wanted.items()
        if value not in (None, found[key])
    ]
    named = str(evidence.get("holder") or evidence.get("parameters"))
    texts = [truth.get("holder") or "", *truth.get("parameters", ())]
    wrong += [f"{text} is not named in {named}" for text in texts if text not in named]
    wrong += [f"the cause is {finding.cause}"] * (finding.cause not in truth["cause"])
    if check == "anomaly":
        wrong += [f"it ends with {ending}"] * (ending != truth.get("ends", "guard"))
        may_be_harmed = ending != "guard" or finding.stage in ("optimizer", "state")
        wrong += ["the weights were harmed"] * (not (is_finite or may_be_harmed))
    return wrong
