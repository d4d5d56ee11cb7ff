"""`ExactAccumulation` beside the plain reference: one backward pass over each whole window."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_guard import ExactAccumulation, GradientMeanCheck, Guard
from tests.checks.anomaly.programs import half_precision
from tests.checks.anomaly.test_distributed import Weights
from tests.simulated_device import on_simulated_device
from tests.support import ForkedModelParallel, needs_fsdp2_on_cpu, quiet_trainer
from tests.test_devices import Meter

pytestmark = pytest.mark.filterwarnings(
    "ignore:lightning_guard warning", "ignore:.*returned `None`"
)

SIZE, LENGTH, WORDS, ROWS, WINDOW = 2, 9, 11, 28, 3


def text(empty=()):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(WORDS, (ROWS, LENGTH), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (ROWS, 1), generator=generator)
    lengths[list(empty)] = 0
    return TensorDataset(
        tokens, (tokens + 1).remainder(WORDS).where(torch.arange(LENGTH) < lengths, -100)
    )


def ignoring(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def masking(logits, labels):
    each = F.cross_entropy(logits.mT, labels.clamp_min(0), reduction="none")
    return (each * (labels >= 0)).sum() / (labels >= 0).sum()


def by_many_terms(logits, labels):
    each = F.cross_entropy(logits.mT, labels.clamp_min(0), reduction="none") * (labels >= 0)
    return sum(each.sum() / (labels >= 0).sum() for _ in range(40)) / 40


class Tagger(L.LightningModule):
    def __init__(self, loss=ignoring, count=lambda n: n, sparse=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(WORDS, 6, sparse=sparse), nn.Linear(6, WORDS))
        self.loss, self.count, self.options = loss, count, options

    def training_step(self, batch):
        tokens, labels = batch
        loss = self.loss(self.net(tokens).float(), labels)
        return {"loss": loss, "count": self.count((labels >= 0).sum())} if self.count else loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, **self.options)


def reference(module, data, rows, clip=None):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.5)
    for tokens, labels in DataLoader(data, rows):
        if (labels >= 0).any():
            optimizer.zero_grad()
            module.loss(module.net(tokens), labels).backward()
            nn.utils.clip_grad_norm_(module.parameters(), clip or torch.inf)
            optimizer.step()
    return dict(module.named_parameters())


def fit(module, data, *callbacks, **options):
    trainer = quiet_trainer(*callbacks, accumulate_grad_batches=WINDOW, **options)
    trainer.fit(module, DataLoader(data, SIZE))
    return dict(module.named_parameters())


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize(
    ("options", "clip"),
    [
        ({}, None),
        ({"count": int}, None),
        ({"sparse": True}, None),
        ({"fused": True}, None),
        ({}, 0.2),
    ],
)
def test_each_update_is_that_of_its_whole_window(options, clip, accelerator):
    if options.get("sparse") and accelerator == "mps":
        pytest.skip("MPS has no sparse gradients")
    expected = reference(Tagger(), text(), SIZE * WINDOW, clip)
    settings = {"gradient_clip_val": clip, "accelerator": accelerator}
    assert_close(fit(Tagger(**options), text(), ExactAccumulation(), **settings), expected)
    with pytest.raises(AssertionError):
        assert_close(fit(Tagger(**options), text(), **settings), expected, 1e-3)


def test_under_a_scaler():
    options = {"plugins": half_precision(1024), "gradient_clip_val": 0.2}
    actual = fit(Tagger(), text(), ExactAccumulation(), **options)
    assert_close(actual, reference(Tagger(), text(), SIZE * WINDOW, 0.2), 1e-3)


def test_without_a_count_the_samples_weigh_alike():
    def by_sample(logits, labels):
        return logits.square().mean()

    data = TensorDataset(*text()[:27])
    actual = fit(Tagger(by_sample, count=None), data, ExactAccumulation())
    assert_close(actual, reference(Tagger(by_sample), data, SIZE * WINDOW))


@pytest.mark.parametrize("loss", [ignoring, masking, by_many_terms])
def test_batches_and_windows_with_nothing_to_count(loss):
    data, guard = text(empty=[0, 1, 10, 11, *range(12, 18)]), Guard(exact_accumulation=True)
    assert_close(fit(Tagger(loss), data, guard), reference(Tagger(loss), data, SIZE * WINDOW))
    assert [finding.cause for finding in guard.findings] == ["verified"]


def test_the_size_of_a_short_batch_whose_first_axis_is_time():
    def by_sample(logits, labels):
        return logits.square().mean()

    def time_first(samples):
        return [torch.stack(each, dim=1) for each in zip(*samples, strict=True)]

    module, data = Tagger(by_sample, count=None), TensorDataset(*text()[:27])
    trainer = quiet_trainer(ExactAccumulation(), accumulate_grad_batches=4)
    trainer.fit(module, DataLoader(data, 4, collate_fn=time_first))
    assert_close(dict(module.named_parameters()), reference(Tagger(by_sample), data, 16))


def test_a_window_that_ends_with_a_skipped_batch():
    class Skipping(Tagger):
        def training_step(self, batch):
            return super().training_step(batch) if (batch[1] >= 0).any() else None

    data = text(empty=[4, 5, 6, 7])
    actual = fit(Skipping(), data, ExactAccumulation())
    assert_close(actual, reference(Tagger(), data, SIZE * WINDOW))


def test_the_losses_that_hooks_get_stay_the_same():
    class Noting(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *args):
            losses.append(outputs["loss"].item())

    losses = []
    for callbacks in ([ExactAccumulation()], []):
        fit(Tagger(), text(), Noting(), *callbacks, max_steps=1)
    assert losses[:WINDOW] == losses[WINDOW:]


class Sharded(Tagger):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_fit_end(self):
        del self.net


def in_order(data):
    class Dealt(torch.utils.data.Sampler):
        def __len__(self):
            return len(data) // 2

        def __iter__(self):
            return iter(range(torch.distributed.get_rank(), len(data), 2))

    return DataLoader(data, SIZE, sampler=Dealt())


def on_two_ranks(module, strategy, *callbacks):
    data, weights = text(empty=[1, 3]), Weights()
    options = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    trainer = quiet_trainer(weights, *callbacks, accumulate_grad_batches=WINDOW, **options)
    trainer.fit(module, in_order(data))
    assert_close(weights.load(), reference(Tagger(), data, 2 * SIZE * WINDOW))


def test_two_ranks():
    check = GradientMeanCheck()
    on_two_ranks(Tagger(masking), DDPStrategy(start_method="fork"), check, ExactAccumulation())
    assert [finding.cause for finding in check.findings] == ["verified"]


@needs_fsdp2_on_cpu
def test_fsdp2():
    strategy = ForkedModelParallel(data_parallel_size=2, tensor_parallel_size=1)
    on_two_ranks(Sharded(masking), strategy, ExactAccumulation())


def syncs_and_weights(simulated, is_exact, sign=1):
    module, callbacks = Tagger(masking, lambda n: sign * n), [ExactAccumulation()] * is_exact
    meter = Meter(simulated)
    weights = fit(module, text(empty=[2, 3]), meter, *callbacks, **simulated.trainer_options())
    syncs = meter.readings[-1][0] - meter.readings[0][0]
    return syncs, {name: weight.detach().cpu().tolist() for name, weight in weights.items()}


def test_on_a_device_it_adds_no_sync():
    syncs, weights = on_simulated_device(syncs_and_weights, True)
    weights = {name: torch.tensor(values) for name, values in weights.items()}
    assert_close(weights, reference(Tagger(), text(empty=[2, 3]), SIZE * WINDOW))
    assert syncs == on_simulated_device(syncs_and_weights, False)[0]
    with pytest.raises(Exception, match="not negative"):
        on_simulated_device(syncs_and_weights, True, -1)


@pytest.mark.parametrize(
    ("count", "message"),
    [(lambda n: -n, "not negative"), (lambda n: n.repeat(2), "one number"), (str, "one number")],
)
def test_a_count_that_is_none(count, message):
    with pytest.raises(ValueError, match=message):
        fit(Tagger(count=count), text(), ExactAccumulation())


def test_an_exception_keeps_its_traceback():
    class Failing(BoringModel):
        def training_step(self, batch, batch_idx):
            raise KeyError("the user's")

    with pytest.raises(KeyError) as caught:
        quiet_trainer(ExactAccumulation()).fit(Failing())
    assert caught.traceback[-1].name == "training_step"


def test_what_it_cannot_do_is_refused_at_once():
    with pytest.raises(ValueError, match="twice"):
        fit(Tagger(), text(), ExactAccumulation(), Guard(exact_accumulation=True))
    module = Tagger()
    module.configure_optimizers = lambda: torch.optim.LBFGS(module.parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        fit(module, text(), ExactAccumulation())
    module = Tagger()
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="automatic optimization"):
        quiet_trainer(ExactAccumulation()).fit(module, DataLoader(text()))


def test_the_check_points_to_it_and_then_to_a_missing_count():
    hints = []
    for callbacks in ([], [ExactAccumulation()]):
        fit(Tagger(count=None), text(), check := GradientMeanCheck(), *callbacks)
        hints.append({finding.cause: finding.hint for finding in check.findings})
    assert all("ExactAccumulation" in hints[0][c] for c in ("uneven_weighting", "short_window"))
    assert list(hints[1]) == ["uneven_weighting"]
    assert hints[1]["uneven_weighting"].startswith('Return `{"loss": loss, "count": n}`')
