"""`GuardPrecision`, and the same clipping lent to a stock plugin."""

import copy
import math
import pickle

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.amp import GradScaler
from torch.testing import assert_close

from lightning_guard import GuardPrecision, GuardWarning
from lightning_guard.compat.tensors import stored_values
from lightning_guard.remedies.clipping import coalesce as duplicates
from tests.remedies.clipping.models import (
    Attach,
    Layers,
    Manual,
    Model,
    Recorder,
    fit,
    loader,
    weights,
)
from tests.support import assert_identical, quiet_trainer, run_state

algorithms = pytest.mark.parametrize("algorithm", ["value", "norm"])
HALF = {"rtol": 0, "atol": 2e-3}


def clipping(algorithm="value", limit=0.2):
    return {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}


def scaler(scale=256.0, **options):
    return GradScaler("cpu", init_scale=scale, **options)


def stock_float16(**options):
    return MixedPrecision("16-mixed", "cpu", scaler(**options))


@pytest.fixture(params=["plugin", "attached"])
def guarded(request):
    """Fit with our clipping, brought in either way. A `scale` asks for real float16."""

    def guarded_fit(module, *callbacks, precision="32-true", scale=None, **options):
        if request.param == "plugin" and scale:
            options["plugins"] = [GuardPrecision("16-mixed", scaler=scaler(scale))]
        elif request.param == "plugin":
            options["plugins"] = [GuardPrecision(precision)]
        else:
            callbacks += (Attach(),)
            options |= (
                {"plugins": [stock_float16(scale=scale)]} if scale else {"precision": precision}
            )
        return fit(module, *callbacks, **options)

    return guarded_fit


@algorithms
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_sparse_training_equals_stock_on_dense_tables(guarded, precision, algorithm, accelerator):
    options = clipping(algorithm) | {"precision": precision, "accelerator": accelerator}
    expected = weights(fit(Model(sparse=False), **options))
    assert_close(weights(guarded(Model(), **options)), expected)


@pytest.mark.filterwarnings("ignore:.*bf16-mixed")
@pytest.mark.parametrize(
    "precision",
    ["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", "bf16", "32", 64, 16],
)
def test_dense_runs_are_bit_identical_in_every_precision(guarded, precision):
    options = clipping("norm") | {"precision": precision, "log_every_n_steps": 2}
    stock = fit(Model(sparse=False), logger=Recorder(), **options)
    expected = run_state(stock)
    ours = guarded(Model(sparse=False), logger=Recorder(), **options)
    assert_identical(run_state(ours), expected)
    assert ours.precision == stock.precision
    assert isinstance(ours.precision_plugin, type(stock.precision_plugin))


def test_it_says_when_float16_becomes_bfloat16():
    with pytest.warns(UserWarning, match="uses 'bf16-mixed' for '16-mixed' on the CPU"):
        assert fit(Model(), plugins=[GuardPrecision("16-mixed")]).scaler is None


def test_init_module_works_before_any_run():
    with quiet_trainer(plugins=[GuardPrecision("bf16-true")]).init_module():
        assert torch.nn.Linear(1, 1).weight.dtype == torch.bfloat16
    assert isinstance(GuardPrecision("bf16-true"), HalfPrecision)


@pytest.mark.parametrize("way", ["plugin", "attached"])
def test_the_other_namespace(way):
    class Other(Layers, pl.LightningModule):
        pass

    ours = {"plugins": [GuardPrecision("bf16-mixed")]}
    if way == "attached":
        ours = {"callbacks": [Attach()], "precision": "bf16-mixed"}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True, **clipping(), **ours)
    trainer.fit(Other(), loader())
    expected = fit(Model(sparse=False), precision="bf16-mixed", **clipping())
    assert_close(weights(trainer), weights(expected))


@pytest.mark.parametrize("options", [{}, clipping("value"), clipping("norm")], ids=str)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_shared_buffer_is_unscaled_once(guarded, options, accumulate):
    options = options | {"accumulate_grad_batches": accumulate}
    expected = weights(fit(Model(sparse=False), plugins=[stock_float16()], **options))
    assert_close(weights(guarded(Model(), scale=256.0, **options)), expected, **HALF)


def sgd(fused):
    return lambda module: torch.optim.SGD(module.parameters(), lr=0.1, fused=fused)


@algorithms
@pytest.mark.parametrize("scale", [None, 256.0, 2.0**16], ids=["bf16", "float16", "overflowing"])
def test_fused_optimizers_are_clipped(guarded, scale, algorithm):
    stock = {"plugins": [stock_float16(scale=scale)]} if scale else {"precision": "bf16-mixed"}
    options = clipping(algorithm) | {"batches": 8}
    expected = fit(Model(False, sgd(fused=False)), **stock, **options)
    ours = guarded(Model(False, sgd(fused=True)), precision="bf16-mixed", scale=scale, **options)
    assert_close(weights(ours), weights(expected), **HALF)
    assert ours.precision_plugin.state_dict() == expected.precision_plugin.state_dict()


def manual_step(algorithm, fault=None):
    def step(module, batch):
        optimizers = module.optimizers()
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        module.zero_grad()
        module.manual_backward(module.loss(batch))
        if fault:
            fault(module)
        for optimizer in optimizers:
            module.clip_gradients(optimizer, 0.2, algorithm)
        for optimizer in optimizers:
            optimizer.step()

    return step


def two_optimizers(module):
    tables = [module.first.weight, module.second.weight]
    return [torch.optim.SGD(tables, lr=0.1), torch.optim.SGD(module.head.parameters(), lr=0.1)]


@algorithms
@pytest.mark.parametrize("scale", [None, 256.0])
def test_manual_optimization_clips_true_gradients(guarded, scale, algorithm):
    step = manual_step(algorithm)
    expected = fit(Manual(step, sparse=False, optimizer=two_optimizers))
    ours = guarded(Manual(step, optimizer=two_optimizers), scale=scale)
    assert_close(weights(ours), weights(expected), **HALF)


def test_gradients_that_the_user_unscaled_are_not_unscaled_again(guarded):
    def unscale(module):
        module.trainer.scaler.unscale_(module.trainer.optimizers[0])

    expected = fit(Manual(manual_step("norm"), sparse=False))
    module = Manual(manual_step("norm", unscale), sparse=False, optimizer=sgd(fused=True))
    assert_close(weights(guarded(module, scale=256.0)), weights(expected), **HALF)


@algorithms
@pytest.mark.parametrize("sparse", [True, False])
def test_the_scaler_sees_an_inf_that_was_clipped(guarded, sparse, algorithm):
    def overflow(module):
        stored_values(module.first.weight.grad)[0, 0] = math.inf

    trainer = guarded(Manual(manual_step(algorithm, overflow), sparse=sparse), scale=256.0)
    assert_identical(weights(trainer), Model().state_dict())
    assert trainer.scaler.get_scale() == 256 / 2**4


def test_hooks_see_an_inf_before_clipping_and_may_abort_the_step(guarded):
    class Aborted(Exception):
        pass

    class Skipping(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (math.inf if batch_idx == 1 else 1)

        def on_before_optimizer_step(self, optimizer):
            if not self.head.weight.grad.isfinite().all():
                raise Aborted

        def optimizer_step(self, *args):
            try:
                super().optimizer_step(*args)
            except Aborted:
                self.trainer.scaler.update()

    log = Recorder()
    ours = guarded(Skipping(), scale=256.0, logger=log, log_every_n_steps=1, **clipping())
    expected = fit(Skipping(sparse=False), plugins=[stock_float16()], **clipping())
    assert_close(weights(ours), weights(expected), **HALF)
    assert list(log.steps) == [0, 2, 3]


def test_a_step_with_every_gradient_cleared(guarded):
    class Clearing(Model):
        def on_before_optimizer_step(self, optimizer):
            optimizer.zero_grad()

    trainer = guarded(Clearing(), logger=Recorder(), log_every_n_steps=2, **clipping())
    assert_identical(weights(trainer), Model().state_dict())


def groups(first=None, head=None):
    def make(module):
        return torch.optim.SGD(
            [
                {"params": module.first.parameters(), **(first or {})},
                {"params": module.second.parameters()},
                {"params": [module.head.weight]},
                {"params": [module.head.bias], **(head or {})},
            ],
            lr=0.1,
        )

    return make


@pytest.mark.parametrize("limit", [None, 0.3])
def test_a_group_may_carry_its_own_limit(guarded, limit):
    class Reference(Model):
        def on_before_optimizer_step(self, optimizer):
            torch.nn.utils.clip_grad_value_(self.first.weight, 0.01)
            if limit:
                torch.nn.utils.clip_grad_norm_([self.second.weight, self.head.weight], limit)

    optimizer = groups(first=clipping("value", 0.01), head={"gradient_clip_val": 0})
    options = {"gradient_clip_val": limit, "logger": Recorder(), "log_every_n_steps": 2}
    ours = guarded(Model(optimizer=optimizer), **options)
    assert_close(weights(ours), weights(fit(Reference(sparse=False))))


@pytest.mark.parametrize(
    ("make", "coalesced"),
    [
        (lambda p: torch.optim.SGD(p, lr=0.1), False),
        (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), True),
        (torch.optim.SparseAdam, True),
    ],
)
def test_optimizers_that_want_sorted_indices_get_them(make, coalesced, monkeypatch):
    monkeypatch.setattr(duplicates, "_LARGE_BYTES", 0)
    table = torch.nn.Embedding(4, 2, sparse=True)
    (0.75 * table(torch.tensor([3, 1, 3]))).sum().backward()
    GuardPrecision().clip_gradients(make(table.parameters()), 1.0, "value")
    assert table.weight.grad.is_coalesced() == coalesced
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 0.75, 0, 1]


@pytest.mark.parametrize("towards_stock", [True, False])
def test_checkpoints_keep_the_scaler_both_ways(towards_stock):
    ours = GuardPrecision("16-mixed", scaler=scaler(4.0, growth_interval=3))
    stock = stock_float16(scale=4.0, growth_interval=3)
    writer, reader = (ours, stock) if towards_stock else (stock, ours)
    fit(Model(sparse=False), plugins=[writer]).save_checkpoint("last.ckpt")
    assert writer.state_dict()["scale"] == 8
    quiet_trainer(plugins=[reader]).fit(Model(sparse=False), loader(), ckpt_path="last.ckpt")
    assert reader.state_dict() == writer.state_dict()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_it_can_be_copied_before_and_after_a_run(duplicate):
    plugin = duplicate(GuardPrecision("16-mixed", scaler=scaler(4.0, growth_interval=3)))
    assert type(plugin) is GuardPrecision
    fit(Model(), plugins=[plugin], logger=Recorder(), **clipping())
    assert fit(Model(), plugins=[duplicate(plugin)], **clipping()).scaler.get_scale() == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "fp16"}, "`precision` must be one of '32-true', .* got 'fp16'"),
        ({"precision": "bf16-mixed", "scaler": scaler()}, "Only precision '16-mixed'"),
        ({"precision": "16-mixed", "scaler": 1024}, "must be a `torch.amp.GradScaler`"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        GuardPrecision(**arguments)


class NeverStarts(L.Callback):
    def on_train_start(self, trainer, pl_module):
        pytest.fail("training started")


@pytest.mark.parametrize(
    ("limit", "group", "message"),
    [
        (math.nan, {}, "`gradient_clip_val` must be a number of at least 0; got nan"),
        (1, {"gradient_clip_val": -1}, r"param_groups\[0\]\['gradient_clip_val'\]` must be"),
        (1, {"gradient_clip_algorithm": "max"}, "must be one of 'norm', 'value'; got 'max'"),
    ],
)
def test_wrong_limits_stop_the_run_before_it_starts(guarded, limit, group, message):
    with pytest.raises(ValueError, match=message):
        guarded(Model(optimizer=groups(first=group)), NeverStarts(), gradient_clip_val=limit)


def test_a_negative_limit_is_refused_by_the_plugin_and_reported_by_the_callback():
    with pytest.raises(ValueError, match="at least 0; got -1"):
        fit(Model(), NeverStarts(), plugins=[GuardPrecision()], gradient_clip_val=-1)
    with pytest.warns(GuardWarning, match="turns clipping off") as caught:
        trainer = fit(Model(), Attach(), gradient_clip_val=-1)
    assert len(caught.list) == len({str(w.message) for w in caught})
    assert_identical(weights(trainer), weights(fit(Model())))


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy"])
def test_strategies_that_clip_themselves(name):
    kind = type(name, (SingleDeviceStrategy,), {})  # the real ones need other hardware
    with pytest.raises(ValueError, match="which clips gradients itself"):
        fit(Model(), NeverStarts(), plugins=[GuardPrecision()], strategy=kind())
    with pytest.warns(GuardWarning, match="clipping is off"):
        assert fit(Model(sparse=False), Attach(), strategy=kind(), **clipping()).global_step == 4


def test_fabric_is_pointed_to_the_functions():
    fabric = L.Fabric(accelerator="cpu", plugins=[GuardPrecision()])
    with pytest.raises(TypeError, match="needs a Trainer"):
        fabric.backward(torch.ones((), requires_grad=True))


@pytest.mark.parametrize("base", [Precision, GuardPrecision])
@pytest.mark.parametrize("method", ["clip_gradients", "clip_grad_by_value"])
def test_a_subclass_keeps_its_own_clipping(base, method):
    def drop_gradients(self, optimizer, *args):
        optimizer.zero_grad()

    plugin, log = type("Own", (base,), {method: drop_gradients})(), Recorder()
    trainer = fit(Model(), Attach(), plugins=[plugin], logger=log, **clipping())
    assert_identical(weights(trainer), Model().state_dict())
    assert list(log.steps[0]) == ["norm_before"]


@pytest.mark.parametrize("make", [Precision, stock_float16])
def test_nothing_stays_attached(make):
    class Failing(Model):
        def on_train_batch_end(self, *args):
            raise KeyError

    plugin = make()
    before = dict(vars(plugin))
    fit(Model(), Attach(), plugins=[plugin], **clipping())
    assert vars(plugin) == before
    with pytest.raises(KeyError):
        fit(Failing(), Attach(), plugins=[plugin], **clipping())
    assert vars(plugin) == before
