"""The check on two real processes."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import GradientMeanCheck, GuardError, read_findings
from lightning_guard.engine.dispatcher import Dispatcher
from tests.checks.gradient.models import blamed_code
from tests.support import (
    Case,
    ForkedModelParallel,
    assert_identical,
    needs_fsdp2_on_cpu,
    quiet_trainer,
)

pytestmark = pytest.mark.filterwarnings("ignore:lightning_guard (warning|error)")


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def train_dataloader(self):
        features = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(model, check, ddp=None, **options):
    strategy = DDPStrategy(start_method="fork", **ddp or {})
    callbacks = [check] if check else []
    quiet_trainer(*callbacks, strategy=strategy, devices=2, **options).fit(model)
    return model


def only_finding(model, ddp=None, **options):
    fit(model, check := GradientMeanCheck(), ddp, **options)
    assert check.findings == read_findings(Path.cwd())
    [finding] = check.findings
    return finding


class SparseAndUnused(Model):
    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(9, 6, sparse=True), nn.Linear(2, 2)

    def forward(self, x):
        return super().forward(x + self.table(x.argmax(dim=1)))


class GlobalCount(Model):
    def training_step(self, batch, batch_idx):
        mask = batch[1] > 0
        count = mask.sum().float()
        dist.all_reduce(count)
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return (losses * mask).sum() * self.trainer.world_size / count.clamp(min=1)


class GatheredContrastive(Model):
    def training_step(self, batch, batch_idx):
        ours, theirs = (self.gather(self(batch[0] + shift)) for shift in (0, 0.3))
        return F.cross_entropy(ours @ theirs.T, torch.arange(len(ours)))

    def gather(self, local):
        return self.all_gather(local, sync_grads=True).flatten(0, 1)


class DetachedGather(GatheredContrastive):
    def gather(self, local):
        shards = [torch.empty_like(local) for _ in range(2)]
        dist.all_gather(shards, local.detach())  # culprit
        shards[self.global_rank] = local
        return torch.cat(shards)


class CompensatedGather(DetachedGather):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.trainer.world_size


class SmallPartsFailOnOneRank(GlobalCount):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and len(batch[1]) == 1:
            raise ValueError("too few samples")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("model", "ddp", "options"),
    [
        (Model, {"static_graph": True}, {}),
        (Model, {"gradient_as_bucket_view": True}, {"accumulate_grad_batches": 2}),
        (SparseAndUnused, {"find_unused_parameters": True}, {"accumulate_grad_batches": 2}),
        (GlobalCount, {}, {}),
        (GatheredContrastive, {}, {}),
    ],
    ids=["static-graph", "bucket-views", "sparse-unused", "all-reduce", "all-gather"],
)
def test_a_healthy_run_passes_and_is_unchanged(model, ddp, options):
    finding = only_finding(guarded := model(), ddp, **options)
    assert finding.cause in ("verified", "batch_coupled"), finding
    assert_identical(guarded.state_dict(), fit(model(), None, ddp, **options).state_dict())


@pytest.mark.parametrize("model", [CompensatedGather, SmallPartsFailOnOneRank])
def test_an_awkward_step_passes_and_nothing_hangs(model):
    finding = only_finding(model(), max_steps=1)
    assert finding.cause in ("verified", "batch_coupled"), finding


class ClassWeighted(Model):
    def training_step(self, batch, batch_idx):
        weight = torch.tensor([1.0, 2.5, 7.0])
        return F.cross_entropy(self(batch[0]), batch[1], weight=weight)  # culprit


class DividesByTheWorld(Model):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss / self.trainer.world_size  # culprit


class DividesByTheGlobalCount(Model):
    def training_step(self, batch, batch_idx):
        total = F.cross_entropy(self(batch[0]), batch[1], ignore_index=0, reduction="sum")
        count = (batch[1] > 0).sum()
        dist.all_reduce(count)
        return total / count.clamp(min=1)  # culprit


class ReducesTheLoss(Model):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx).clone()
        dist.all_reduce(loss)  # culprit
        return loss / self.trainer.world_size


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (ClassWeighted, "uneven_weighting"),
        (DividesByTheWorld, "wrong_scale"),
        (DetachedGather, "wrong_scale"),
        (DividesByTheGlobalCount, "wrong_scale"),
        (ReducesTheLoss, "wrong_scale"),
    ],
)
def test_a_loss_that_is_right_only_in_one_process(model, cause):
    finding = only_finding(model())
    assert finding.cause == cause
    assert blamed_code(finding).endswith("# culprit")


def test_a_communication_hook_that_sums():
    def summing(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first_value)

    def first_value(future):
        return future.value()[0]

    class Hooked(Model):
        def on_fit_start(self):
            self.trainer.strategy.model.register_comm_hook(None, summing)

    finding = only_finding(Hooked(), max_steps=1)
    assert (finding.cause, "is 2 times" in finding.summary) == ("wrong_scale", True)


def test_ranks_are_compared_again_after_unfreezing_and_only_then():
    class Unfreezing(Model):
        def setup(self, stage):
            self.backbone.requires_grad_(False)

        def on_train_batch_start(self, batch, batch_idx):
            self.backbone.requires_grad_(self.global_step >= 6)

        def on_train_batch_end(self, *args):
            if self.global_rank == 0:
                with open("messages.txt", "a") as file:
                    print(check._runner.ranks._exchange.rounds, file=file)

    fit(Unfreezing(), check := GradientMeanCheck(), max_epochs=2)
    assert [(f.cause, f.module, f.global_step) for f in check.findings] == [
        ("verified", None, 0),
        ("rank_mismatch", "backbone", 6),
    ]
    counts = torch.tensor([int(line) for line in Path("messages.txt").read_text().split()])
    assert counts.diff().nonzero().flatten().add(1).tolist() == [6]


class SumsOnRankOne(Model):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(
            self(batch[0]), batch[1], reduction=["mean", "sum"][self.global_rank]
        )

    def on_train_end(self):
        Path(f"{self.global_rank}.json").write_text(json.dumps(self.global_step))


def start_batch_and_wait(*args, start=Dispatcher.start_batch):
    """Hold each rank's exception until both have one: torch ends the other rank at the first."""
    try:
        start(*args)
    except GuardError as error:
        Path(f"{dist.get_rank()}.json").write_text(json.dumps(error.finding.rank))
        dist.barrier()
        raise


@pytest.mark.parametrize("policy", ["stop", "raise"])
def test_a_fault_on_one_rank_is_one_finding_and_all_react(policy, monkeypatch):
    monkeypatch.setattr(Dispatcher, "start_batch", start_batch_and_wait)
    trainer = quiet_trainer(GradientMeanCheck(on_finding=policy), strategy="ddp_fork", devices=2)
    if policy == "raise":
        with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="sum_reduction"):
            trainer.fit(SumsOnRankOne())
    else:
        trainer.fit(SumsOnRankOne())
    assert [(f.cause, f.rank) for f in read_findings(Path.cwd())] == [("sum_reduction", 1)]
    assert [json.loads(Path(f"{rank}.json").read_text()) for rank in range(2)] == [1, 1]


@needs_fsdp2_on_cpu
def test_sharded_parameters_are_not_checked():
    from torch.distributed.fsdp import fully_shard

    class Sharded(Model):
        def configure_model(self):
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])

        def on_fit_end(self):
            del self.backbone, self.head

    strategy = ForkedModelParallel(data_parallel_size=2, tensor_parallel_size=1)
    quiet_trainer(GradientMeanCheck(), strategy=strategy, devices=2).fit(Sharded())
    [note] = read_findings(Path.cwd())
    assert (note.cause, "ModelParallelStrategy" in note.summary) == ("not_checked", True)


def test_manual_optimization_with_two_optimizers():
    _, module, data, _ = Case.named("anomaly/gan_gradient_penalty").load()
    check, strategy = GradientMeanCheck(), "ddp_fork_find_unused_parameters_true"
    quiet_trainer(check, strategy=strategy, devices=2, max_steps=4).fit(module, **data)
    assert [finding.cause for finding in check.findings] == ["verified"]


def test_ranks_are_compared_once_a_loss_scaler_stops_overflowing():
    class Unfrozen(Model):
        def setup(self, stage):
            self.backbone.requires_grad_(False)

        def on_train_start(self):
            self.backbone.requires_grad_(True)

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    finding = only_finding(Unfrozen(), plugins=[plugin], max_epochs=2)
    assert finding.cause == "rank_mismatch"
    assert finding.global_step > 0


def test_a_contrastive_loss_that_gathers_nothing_is_told_so():
    class Contrastive(Model):
        def training_step(self, batch):
            first, second = self(batch[0]), self(batch[0] + 0.1)
            return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    finding = only_finding(Contrastive())
    assert (finding.cause, "its own negatives" in finding.summary) == ("batch_coupled", True)
