"""The check on two real processes."""

from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_guard import GuardError, UpdateCheck, read_findings
from tests.checks.update.programs import BODY, SHORT, Model, fit, kind_of, make_loader, quiet
from tests.support import ForkedModelParallel, needs_fsdp2_on_cpu

pytestmark = quiet


def on_two(model, *callbacks, check=None, strategy=None, **options):
    strategy = strategy or DDPStrategy(start_method="fork", find_unused_parameters=True)
    fit(model, check or UpdateCheck(), *callbacks, strategy=strategy, devices=2, **options)
    return read_findings(Path.cwd())


def test_ranks_without_a_distributed_sampler():
    [finding] = on_two(Model(), use_distributed_sampler=False, max_epochs=1)
    assert kind_of(finding) == ("duplicate_samples", "same_batches")
    assert finding.summary.startswith("Ranks 0, 1 deliver the same batches, so 50%")


def test_one_element_that_differs_is_found_and_ends_all_ranks():
    class Edit(L.Callback):
        def on_train_start(self, trainer, model):
            model.table.weight.data[777, 1] += trainer.global_rank

    model = Model(table=lambda: nn.Embedding(1000, 8))
    with pytest.raises(Exception, match=GuardError.__name__):
        on_two(model, Edit(), check=UpdateCheck(on_finding="raise"))
    [finding] = read_findings(Path.cwd())
    assert (finding.cause, finding.evidence["ranks"]) == ("replicas_diverged", [1])
    assert finding.evidence["parameters"] == ["table.weight"]


def test_a_fault_of_one_rank_is_reported_as_its_own():
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=0.1 * (model.global_rank == 0))

    found = on_two(Model(optimizer=optimizer), max_steps=70)
    assert [(f.cause, f.rank) for f in found] == [("replicas_diverged", 0), ("not_moving", 1)]


def test_a_fault_of_one_rank_outlasts_a_validation():
    class Forgetful(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            model.train(trainer.global_rank == 0 or trainer.global_step < 20)

    class Validated(Model):
        def val_dataloader(self):
            return make_loader()

        def validation_step(self, batch, batch_idx):
            pass

    options = {"val_check_interval": 1, "limit_val_batches": 1, "max_steps": 70}
    model = Validated(body=lambda: nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1)))
    found = on_two(model, Forgetful(), **options)
    assert [(f.cause, f.rank) for f in found] == [("wrong_mode", 1)]


def cut(model, x, y):
    return F.cross_entropy(model.head(model.body(x).detach()), y)


@pytest.mark.skipif(
    not hasattr(torch.distributed.distributed_c10d, "has_torch_function"),
    reason="this torch hides collectives from function modes",
)
def test_a_gather_that_carries_no_gradient():
    def loss(model, x, y):
        everyones = model.all_gather(model.body(x)).flatten(0, 1)
        return F.cross_entropy(model.head(everyones), model.all_gather(y).flatten())

    [finding] = on_two(Model(loss), max_steps=SHORT)
    assert (finding.op, finding.evidence["parameters"]) == ("all_gather", BODY)
    assert "sync_grads=True" in finding.hint


class Sharded(Model):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        for part in self.children():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_fit_end(self):
        del self.body, self.head, self.side


@needs_fsdp2_on_cpu
def test_ranks_that_hold_parts_of_one_model_get_one_batch():
    strategy = ForkedModelParallel(data_parallel_size=1, tensor_parallel_size=2)
    assert on_two(Sharded(), strategy=strategy, max_epochs=1) == []


@needs_fsdp2_on_cpu
@pytest.mark.parametrize("is_cut", [False, True])
def test_sharded_weights(is_cut):
    model = Sharded(cut) if is_cut else Sharded()
    strategy = ForkedModelParallel(data_parallel_size=2, tensor_parallel_size=1)
    found = on_two(model, strategy=strategy, loader=make_loader(shuffle=True), max_steps=18)
    assert [(f.op, f.evidence["parameters"]) for f in found] == [("detach", BODY)] * is_cut
