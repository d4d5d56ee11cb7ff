"""Two real gloo ranks. Each saves what it saw, because a forked run returns little."""

import os
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, read_findings
from tests.checks.anomaly.programs import (
    SIZE,
    Model,
    TwoOptimizers,
    log_loss,
    make_data,
    make_loader,
    plain_loss,
    root_loss,
)
from tests.support import (
    assert_identical,
    in_new_process,
    in_rerun,
    needs_fsdp2_on_cpu,
    quiet_trainer,
)

ROW = 4 * SIZE + 3  # the distributed sampler gives it to rank 1, as sample 1 of batch 2


class Weights(L.Callback):
    def __init__(self, name="weights"):
        self.name = name

    def on_train_end(self, trainer, module):
        state = {n: getattr(p, "full_tensor", p.detach)() for n, p in module.named_parameters()}
        torch.save(state, f"{self.name}{trainer.global_rank}.pt")

    def load(self):
        first, second = (torch.load(f"{self.name}{rank}.pt") for rank in (0, 1))
        assert_identical(first, second)
        assert all(weight.isfinite().all() for weight in first.values())
        return first


def fit(module, loader, *callbacks, ddp=None, **options):
    strategy = DDPStrategy(start_method="fork", **(ddp or {}))
    trainer = quiet_trainer(*callbacks, strategy=strategy, devices=2, **options)
    trainer.fit(module, loader)


def ordered(bad=(ROW,), value=0, batches=8):
    data = make_data(batches, bad, value)

    class InOrder(torch.utils.data.Sampler):
        def __len__(self):
            return len(data) // 2

        def __iter__(self):
            return iter(range(dist.get_rank(), len(data), 2))

    return DataLoader(data, SIZE, sampler=InOrder())


def fit_in_order(module, *callbacks, loader=None, **options):
    fit(module, loader or ordered(), *callbacks, use_distributed_sampler=False, **options)


def gathering(module, features, targets):
    everyone = module.all_gather(module.net(features.log()), sync_grads=True)
    module.log("mean", everyone.mean(), sync_dist=True)
    return everyone.square().mean()


def gathering_into_garbage(module, features, targets):
    torch.use_deterministic_algorithms(True)  # fills the receiving buffers with NaN
    return gathering(module, features, targets)


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Model(root_loss, norm=True), {}),
        (Model(root_loss), {"accumulate_grad_batches": 2}),
        (Model(root_loss), {"ddp": {"static_graph": True, "gradient_as_bucket_view": True}}),
        (TwoOptimizers(root_loss), {"ddp": {"find_unused_parameters": True}}),
        (Model(gathering), {"loader": ordered(value=-1)}),
        (Model(gathering_into_garbage), {"loader": ordered(value=-1)}),
    ],
)
def test_one_finding_names_the_rank_and_all_ranks_skip(module, options, tmp_path):
    locator, weights = AnomalyLocator(on_finding="skip"), Weights()
    fit_in_order(module, locator, weights, **options)
    (finding,) = read_findings(tmp_path)
    assert (finding.rank, finding.batch_idx, finding.samples) == (1, 2, [1])
    assert finding.op in ("sqrt", "log")
    assert finding.evidence["dataset_indices"] == [ROW]
    assert os.path.exists(finding.evidence["bundle"])
    assert locator.findings == [finding]
    weights.load()


def test_all_ranks_raise_and_rows_follow_the_distributed_sampler(tmp_path):
    with pytest.raises(ProcessRaisedException, match="GuardError: anomaly/bad_input"):
        fit(Model(), make_loader(bad=[ROW], shuffle=True), AnomalyLocator())
    (finding,) = read_findings(tmp_path)
    assert finding.evidence["dataset_indices"] == [ROW]


def test_all_ranks_stop(tmp_path):
    weights = Weights()
    fit_in_order(Model(root_loss), AnomalyLocator(on_finding="stop"), weights, max_epochs=-1)
    assert [finding.rank for finding in read_findings(tmp_path)] == [1]
    weights.load()


def test_sparse_gradients(tmp_path):
    def loss(module, features, targets):
        rows = module.net(torch.tensor([1, 1, 2, 3]))
        return (rows.square().sum(dim=1) * features[:, 0]).sqrt().mean()

    module, weights = Model(loss, torch.optim.SGD), Weights()
    module.net = nn.Embedding(10, 3, sparse=True)
    fit_in_order(module, AnomalyLocator(on_finding="skip"), weights)
    assert [(f.rank, f.op) for f in read_findings(tmp_path)] == [(1, "sqrt")]
    weights.load()


def test_a_spike_on_one_rank_is_located_and_changes_nothing(tmp_path):
    runs = [Weights("guarded"), Weights("plain")]
    for callbacks in ([AnomalyLocator(), runs[0]], [runs[1]]):
        module = Model(plain_loss, torch.optim.SGD, lr=1e-6)
        module.net[2] = nn.Identity()
        loader = ordered([120 * SIZE + 3], 1e3, batches=128)
        fit_in_order(module, *callbacks, loader=loader, ddp={"static_graph": True})
    assert [(f.cause, f.rank, f.samples) for f in read_findings(tmp_path)] == [("spike", 1, [1])]
    assert_identical(runs[0].load(), runs[1].load())


def test_a_healthy_step_adds_one_small_collective():
    class Counter(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 0:
                self.sizes, all_reduce = [], dist.all_reduce
                dist.all_reduce = lambda t, *args: self.sizes.append(len(t)) or all_reduce(t, *args)
                dist.all_gather_object, self.gather = None, dist.all_gather_object

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if trainer.is_last_batch:
                assert self.sizes == [5] * 4
                dist.all_gather_object = self.gather

    locator = AnomalyLocator()
    fit(Model(norm=True), make_loader(), locator, Counter())
    assert locator.findings == []


def test_validation_on_one_rank_is_located_alone(tmp_path):
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", log_loss(self, *batch), sync_dist=True)

    options = {"strategy": "ddp_fork", "devices": 2, "use_distributed_sampler": False}
    quiet_trainer(AnomalyLocator(), **options).validate(Validating(), ordered(value=-1))
    assert [(f.phase, f.rank, f.op) for f in read_findings(tmp_path)] == [("validation", 1, "log")]


@pytest.mark.filterwarnings("ignore:lightning_guard could not rerun")
def test_a_rerun_that_fails_between_collectives_costs_only_the_line(tmp_path):
    def loss(module, features, targets):
        if module.global_rank == 1 and in_rerun():
            raise OSError("only this rank's rerun fails")
        return gathering(module, features, targets)

    locator, weights = AnomalyLocator(on_finding="skip"), Weights()
    fit_in_order(Model(loss), locator, weights, loader=ordered(value=-1))
    assert [finding.cause for finding in read_findings(tmp_path)] == ["unknown"]
    weights.load()


def test_a_rerun_that_is_stuck_ends_the_run_in_time(tmp_path):
    def loss(module, features, targets):
        if module.global_rank == 1 and in_rerun():
            time.sleep(200)
        return gathering(module, features, targets)

    began = time.monotonic()
    with pytest.raises(ProcessExitedException):
        fit_in_order(Model(loss), AnomalyLocator(timeout_seconds=3), loader=ordered(value=-1))
    assert time.monotonic() - began < 120  # gloo's own limit is 30 minutes
    assert "did not finish in 3 s" in read_findings(tmp_path)[0].summary


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in (self.net[0], self.net[3], self.net):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def sharded_runs():
    strategy = {"data_parallel_size": 2, "tensor_parallel_size": 1}
    for name, callbacks, loader in (
        ("guarded", [AnomalyLocator(on_finding="skip")], ordered([6 * SIZE + 3])),
        ("plain", [], ordered((), batches=6)),
    ):
        options = {"devices": 2, "use_distributed_sampler": False}
        trainer = quiet_trainer(
            *callbacks, Weights(name), strategy=ModelParallelStrategy(**strategy), **options
        )
        trainer.fit(Sharded(root_loss), loader)


def script_run():
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    trainer = quiet_trainer(AnomalyLocator(on_finding="skip"), Weights(), **options)
    trainer.fit(Model(root_loss), ordered())


@needs_fsdp2_on_cpu
def test_fsdp2(tmp_path):
    in_new_process(sharded_runs)
    assert [(f.rank, f.op, f.samples) for f in read_findings(tmp_path)] == [(1, "sqrt", [1])]
    assert_identical(Weights("guarded").load(), Weights("plain").load())


def test_script_launch(tmp_path):
    in_new_process(script_run)
    assert [(f.rank, f.op) for f in read_findings(tmp_path)] == [(1, "sqrt")]
    Weights().load()
