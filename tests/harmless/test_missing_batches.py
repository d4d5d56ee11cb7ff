"""Not every batch runs the step, and not every call of `step` is an update."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_guard import AnomalyLocator, ExactAccumulation, Guard, UpdateCheck
from tests.checks.anomaly.programs import Model, make_loader, plain_loss
from tests.harmless.test_ranks import on_two_ranks
from tests.support import alarms, assert_identical, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*yielded None")


def with_a_gap(gap, batches=12):
    own = [None if n == gap else batch for n, batch in enumerate(make_loader(batches))]
    return DataLoader(own, None, collate_fn=lambda batch: batch)


@pytest.mark.parametrize("action", ["raise", "skip"])
@pytest.mark.parametrize("is_exact", [False, True])
def test_a_rank_may_lack_any_batch_that_only_accumulates(action, is_exact):
    def weights(rank, gap, *callbacks):
        options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        callbacks += (ExactAccumulation(),) * is_exact
        trainer = quiet_trainer(*callbacks, accumulate_grad_batches=3, **options)
        trainer.fit(module := Model(), with_a_gap(gap if rank else None))
        return module.state_dict()

    def run(rank):
        for gap in 0, 1, 4, 7:
            guard = Guard(
                anomaly=AnomalyLocator(on_finding=action),
                update=UpdateCheck(ignore=["duplicate_samples"]),
            )
            assert_identical(weights(rank, gap, guard), weights(rank, gap))
            assert not alarms(guard.findings)

    on_two_ranks(run)


@pytest.mark.parametrize("gap", [4, 5])
def test_exact_accumulation_gives_the_mean_of_the_batches_that_came(gap):
    class Recording(Model):
        def on_before_optimizer_step(self, optimizer):
            gradients.append(self.net[0].weight.grad.clone())

    gradients, module = [], Recording(optimizer=torch.optim.SGD, lr=0)
    quiet_trainer(ExactAccumulation(), accumulate_grad_batches=4).fit(module, with_a_gap(gap))
    module.zero_grad()
    batches = filter(None, list(with_a_gap(gap))[4:8])
    plain_loss(module, *map(torch.cat, zip(*batches, strict=True))).backward()
    torch.testing.assert_close(gradients[1], module.net[0].weight.grad)
